"""The models that the arguments of `hchunk eval` stand for, and their names."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from hchunk.errors import HchunkError
from hchunk.evaluation.pools import find_pools
from hchunk.integrations.hub import hub_models
from hchunk.integrations.pretrained import is_pretrained
from hchunk.loading import Model
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import ModelConfig, ModelFolder, Origin, arms_in
from hchunk.runs.folder import RunFolder, about_missing_runs
from hchunk.support.local_paths import shortest_ends


@dataclass(frozen=True)
class Models:
    """The models to score, each under the name that the results give it."""

    local: dict[str, Path]
    hub: dict[str, Path]  # Their configs name a stranger's paths and addresses, which are never read.
    converted: dict[str, Path]  # on this machine, but not trained by hchunk
    pretrained: list[str]
    loaded: dict[str, LanguageModel]  # those of the folders' models that the caller holds
    warnings: list[str]  # of the arms and runs that an argument should have stood for too

    @property
    def folders(self) -> dict[str, Path]:
        """The models in hchunk's own format."""
        return self.local | self.hub | self.converted

    @cached_property
    def configs(self) -> dict[str, ModelConfig]:
        return {name: ModelFolder(folder).config() for name, folder in self.folders.items()}

    @cached_property
    def origins(self) -> dict[str, Origin]:
        return {name: config.origin for name, config in self.configs.items() if config.origin}


def find_models(arguments: Sequence[str | Model]) -> Models:
    """Each argument is a loaded model, a model, run or sweep folder, a name on the Hub, or "hf:NAME_OR_FOLDER"."""
    if not arguments:
        raise HchunkError("Name at least one run or model folder.")
    warnings, hub, pretrained, loaded = list[str](), dict[str, Path](), [], dict[str, LanguageModel]()
    local: list[tuple[Path, LanguageModel | None]] = []
    for argument in dict.fromkeys(arguments):
        if isinstance(argument, Model):
            if argument._hub_name:
                name = _free(argument._hub_name, hub)
                hub[name], loaded[name] = argument._folder, argument._inner
            else:
                local.append((argument._folder, argument._inner))
        elif is_pretrained(argument):
            pretrained.append(argument)
        elif found := hub_models(argument):
            hub |= {_free(name, loaded): folder for name, folder in found.items()}
            if argument not in found:
                warnings += RunFolder(next(iter(found.values())).parent).about_missing_arms(argument)
        else:
            warnings += _about_missing(Path(argument))
            local += [(folder, None) for folder in _model_folders(Path(argument))]
    names = _names([folder for folder, _ in local], [*hub, *pretrained])
    folders, converted = dict[str, Path](), dict[str, Path]()
    # A folder counts once, however often it is named. Each model that was loaded from it counts too.
    for folder, model in {(folder.resolve(), id(model)): (folder, model) for folder, model in local}.values():
        name = _free(names[folder.resolve()], folders | converted)
        (folders if ModelFolder(folder).config().origin else converted)[name] = folder
        loaded |= {name: model} if model else {}
    return Models(folders, hub, converted, pretrained, loaded, warnings)


def _about_missing(path: Path) -> Iterator[str]:
    if ModelFolder(path).exists:
        return
    for run in [RunFolder(path)] if (is_run := RunFolder(path).exists) else RunFolder.all_in(path):
        yield from run.about_missing_arms(str(run.path))
    if not is_run:
        yield from about_missing_runs(path)


def _model_folders(path: Path) -> list[Path]:
    if path.is_file():
        raise HchunkError(f"{path}: is a file, not a run or model folder. Each text to score needs its own --data.")
    if ModelFolder(path).exists:
        return [path]
    found = arms_in(path)
    if not found and (runs := RunFolder.all_in(path)):
        inside = {
            str(folder): folder for run in runs for folder in _model_folders(run.path) if ModelFolder(folder).exists
        }
        # The points of a sweep share the arms that their keys do not touch.
        copies = {copy for pool in find_pools(inside).values() for copy in pool.copies}
        return [folder for name, folder in inside.items() if name not in copies] or [path]
    return found or [path]  # Reading `path` itself says what is wrong.


def _free(name: str, taken: Collection[str]) -> str:
    return next(free for free in chain([name], (f"{name} ({number})" for number in count(2))) if free not in taken)


def _names(folders: list[Path], taken: Collection[str]) -> dict[Path, str]:
    """Name each folder by the shortest end of its path that tells it from the others, and from the names `taken`."""
    ends = shortest_ends((folder.resolve().parts for folder in folders), [tuple(name.split("/")) for name in taken])
    return {Path(*parts): Path(*end).as_posix() for parts, end in ends.items()}
