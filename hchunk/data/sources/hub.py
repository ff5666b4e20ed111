"""List the files of a data set that is named `hub:NAME[@REVISION][:CONFIG[:SPLIT]]`.

`datasets` is asked only which files belong to each split. hchunk reads them itself, since that library's loaders change
text.
"""

import glob
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hchunk.data.cache import Cache
from hchunk.errors import HchunkError
from hchunk.support.hub import MissingFile, Repository

log = logging.getLogger("hchunk")

PREFIX = "hub:"

# Takes a file's path in a data set, and returns its local copy, or None if the data set has no such file.
Fetch = Callable[[str], Path | None]


@dataclass(frozen=True)
class HubName:
    """The parts of a `hub:` source."""

    name: str  # on the Hub, or a local folder laid out like a data set there
    config: str = ""
    split: str = ""

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}:{self.config}:{self.split}".rstrip(":")

    @cached_property
    def is_local(self) -> bool:
        return not Repository.named(self.name)

    def absolute(self) -> "HubName":
        """Make a local folder's path absolute. A name on the Hub is returned unchanged."""
        return replace(self, name=os.path.abspath(self.name)) if os.path.isdir(self.name) else self


class NotOpened(HchunkError):
    """`datasets` could not tell which files a data set has."""


class DataSet(NamedTuple):
    """The files and settings of one config of a data set."""

    splits: dict[str, list[str]]  # each file's path, or on the Hub its URL, which names the commit
    settings: dict[str, Any]  # those that the data set's card gives for the config
    defaults: dict[str, Any]  # the default of every setting that `datasets` has for files of this format
    script: str  # the name of the data set's loading script, if it has one
    contents: Mapping[str, tuple[str, int]] = {}  # on the Hub, each URL's checksum and size


def parse(source: str) -> HubName | None:
    """Split a `hub:` source into its parts. Return None for any other source, and for a path that starts so."""
    if not source.startswith(PREFIX) or os.path.exists(source) or glob.glob(source):
        return None
    name, *rest = source.removeprefix(PREFIX).split(":")
    if not name or len(rest) > 2:
        raise HchunkError(f"{source}: write hub:NAME, hub:NAME:CONFIG, hub:NAME:CONFIG:SPLIT or hub:NAME::SPLIT.")
    return HubName(os.path.expanduser(name), *rest)


def relative(file: str, name: HubName) -> str:
    """Return a file's path inside its data set, given its full path or its URL."""
    if name.is_local:
        return os.path.relpath(file, os.path.realpath(name.name))
    return re.sub(r"^.*?@[^/]+/", "", file)


def resolve(name: HubName) -> DataSet:
    """List the files of the named config. If the Hub cannot be asked, warn and return the config's last listing."""
    if not (repository := Repository.named(name.name)):
        return _list_folder(name)
    repository = replace(repository, source=f"{PREFIX}{name.name}", kind="dataset")
    cache, inputs = Cache.shared(), ["last listing", name.name, name.config]
    last = cache.find("hub", inputs)
    try:
        listing = _current_listing(name, repository, cache)
    except HchunkError as error:
        if not last:
            raise
        log.warning("%s Using the files that it had last time.", error)
        return DataSet(**last.facts)
    if not last or last.facts != listing:
        with suppress(HchunkError):  # A cache may be read-only.
            cache.forget("hub", inputs)
            cache.get("hub", inputs, lambda folder: listing, str(name))
    return DataSet(**listing)


def _current_listing(name: HubName, repository: Repository, cache: Cache) -> dict[str, Any]:
    """Return the fields of the `DataSet` at the revision's present commit. Each commit is listed only once."""
    repository.commit = repository.current_commit()

    def build(folder: Path) -> dict[str, Any]:
        return json.loads(json.dumps(_list_repository(name, repository)._asdict(), default=str))

    return cache.get("hub", [repository.name, repository.commit, name.config], build, str(name)).facts


def _list_repository(name: HubName, repository: Repository) -> DataSet:
    def fetch(file: str) -> Path | None:
        # A failed request must not pass for a missing card, as it does in `datasets`: the splits would be others.
        with suppress(MissingFile):
            return repository.fetch_file(file)
        return None

    script, base = f"{os.path.basename(repository.name)}.py", f"hf://datasets/{repository.name}@{repository.commit}"
    with repository.requests():
        found = _list_config(name, base, script if repository.has_file(script) else "", fetch)
    urls = [file for files in found.splits.values() for file in files if file.startswith(base)]
    return found._replace(contents=repository.checksums_and_sizes(urls))


def _list_folder(name: HubName) -> DataSet:
    if not os.path.isdir(name.name):
        on_hub = replace(name, name=f"{name.name}@main")
        hint = "" if on_hub.is_local else f" If it is on the Hub, write {on_hub}."
        raise HchunkError(f"{name}: no such folder.{hint}")
    name = name.absolute()
    folder = Path(name.name)
    script = f"{folder.name}.py"

    def fetch(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    try:
        return _list_config(name, str(folder.resolve()), script if (folder / script).exists() else "", fetch)
    except HchunkError:
        raise
    except Exception as error:  # `datasets` and the libraries below it raise many kinds.
        raise NotOpened(f"{name}: cannot be found or opened ({' '.join(str(error).split())}).") from error


def _list_config(name: HubName, base: str, script: str, fetch: Fetch) -> DataSet:
    """List one config of the data set at the path or URL `base`.

    `datasets.load_dataset_builder` cannot do this: it refuses a data set with a script, and lists other configs too.
    """
    configs, default, are_scripted = _read_configs(fetch, script)
    if (chosen := name.config or default) not in configs:
        lacks = f'has no config "{chosen}"' if chosen else "has several configs"
        raise HchunkError(f"{name}: {lacks}. Write {PREFIX}{name.name}:CONFIG, with one of: {', '.join(configs)}.")
    try:
        files, defaults = _files_and_defaults(base, configs[chosen], may_be_partial=bool(name.config))
    except FileNotFoundError as error:
        if not script:
            raise
        copy = "The Hub may have a copy: add @refs/convert/parquet to its name"
        raise NotOpened(
            f"{name}: has a loading script, {script}, which hchunk does not run, and no data files that `datasets` "
            f"knows. {'Name its files' if name.is_local else copy}."
        ) from error
    if are_scripted:  # The script is not run, so a config is the files whose paths hold its name as a word.
        word = re.compile(rf"(?<![^\W_]){re.escape(chosen)}(?![^\W_])")
        files = {split: [file for file in own if word.search(relative(file, name))] for split, own in files.items()}
        if not any(files.values()):
            raise HchunkError(f'{name}: only its script, {script}, knows the files of "{chosen}". Name them yourself.')
    return DataSet(files, configs[chosen] or {}, defaults, script)


def _read_configs(fetch: Fetch, script: str) -> tuple[Mapping[str, Any], str, bool]:
    """Read a data set's card.

    Returns each config's settings, the default config's name, and whether only the script tells the configs apart. A
    config's settings are None if the card gives none.
    """
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    keys = DatasetCard.load(readme).data.to_dict() if (readme := fetch("README.md")) else {}
    if standalone := fetch(".huggingface.yaml"):
        keys |= yaml.safe_load(standalone.read_bytes()) or {}
    card = DatasetCardData(**keys)
    described = list(DatasetInfosDict.from_dataset_card_data(card))
    if configs := MetadataConfigs.from_dataset_card_data(card):
        return configs, configs.get_default_config_name() or (described[0] if len(described) == 1 else ""), False
    if script and (file := fetch("dataset_infos.json")) and len(older := list(json.loads(file.read_bytes()))) > 1:
        described = older + described
    names = dict.fromkeys(described if script and described else ["default"])
    return names, next(iter(names)) if len(names) == 1 else "", len(names) > 1


def _files_and_defaults(
    base: str, settings: Mapping[str, Any] | None, *, may_be_partial: bool
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Return the files of each split of one config, and the default settings of the loader for their format.

    `datasets` has no public way to ask which suffixes it reads, or with which loader, so this reads its private tables.
    """
    from datasets import data_files, load, packaged_modules

    if folder := (settings or {}).get("data_dir"):
        base = f"{base}/{folder}"
    given = (settings or {}).get("data_files")
    patterns = data_files.get_data_patterns(base) if given is None else data_files.sanitize_patterns(given)
    files = data_files.DataFilesDict.from_patterns(patterns, base, [*packaged_modules._EXTENSION_TO_MODULE, ".zip"])
    # Inferring the loader fails for a split with no files. A partial clone has such splits, so they are merged first.
    checked = {"": [file for own in files.values() for file in own]} if settings and may_be_partial else files
    loader, _ = load.infer_module_for_data_files(checked)
    if settings is None:
        extensions, names = packaged_modules._MODULE_TO_EXTENSIONS, packaged_modules._MODULE_TO_METADATA_FILE_NAMES
        files = files.filter(extensions=extensions[loader], file_names=names[loader])
    config = load.import_main_class(packaged_modules._PACKAGED_DATASETS_MODULES[loader][0]).BUILDER_CONFIG_CLASS
    defaults = {key.name: getattr(config, key.name, None) for key in fields(config)}
    return {str(split): list(map(str, own)) for split, own in files.items()}, defaults
