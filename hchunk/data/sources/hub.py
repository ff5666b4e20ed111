"""`hub:NAME[@REVISION][:CONFIG[:SPLIT]]`. `datasets` only says which files those are: its loaders change text."""

import glob
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hchunk.data.cache import LAYOUT, Cache, fingerprint
from hchunk.errors import HchunkError
from hchunk.support.hub import address, cause, patiently

log = logging.getLogger("hchunk")

PREFIX = "hub:"


@dataclass(frozen=True)
class HubName:
    name: str  # on the Hub, or a local folder laid out like a data set there
    config: str = ""
    split: str = ""

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}:{self.config}:{self.split}".rstrip(":")

    @cached_property
    def is_local(self) -> bool:
        return not address(self.name)

    def absolute(self) -> "HubName":
        return replace(self, name=os.path.abspath(self.name)) if os.path.isdir(self.name) else self


class NotOpened(HchunkError):
    """`datasets` could not tell which files a data set has."""


class DataSet(NamedTuple):
    """One config of a data set."""

    splits: dict[str, list[str]]  # each file's address, which on the Hub names its commit
    settings: dict[str, Any]  # what the card says of the config
    defaults: dict[str, Any]  # of every setting that the loader of such files knows
    script: str  # the name of its loading script, if it has one
    contents: Mapping[str, tuple[str, int]] = {}  # each address's checksum and size, on the Hub


def parse(source: str) -> HubName | None:
    if not source.startswith(PREFIX) or os.path.exists(source) or glob.glob(source):
        return None
    name, *rest = source.removeprefix(PREFIX).split(":")
    if not name or len(rest) > 2:
        raise HchunkError(f"{source}: write hub:NAME, hub:NAME:CONFIG, hub:NAME:CONFIG:SPLIT or hub:NAME::SPLIT.")
    return HubName(os.path.expanduser(name), *rest)


def relative(file: str, name: HubName) -> str:
    """A file's path in its data set."""
    if name.is_local:
        return os.path.relpath(file, os.path.realpath(name.name))
    return re.sub(r"^.*?@[^/]+/", "", file)


def resolve(name: HubName) -> DataSet:
    if name.is_local:
        if not os.path.isdir(name.name):
            meant = f"{name.name}@main"
            hint = f" If it is on the Hub, write {replace(name, name=meant)}." * bool(address(meant))
            raise HchunkError(f"{name}: no such folder.{hint}")
        return _ask(name.absolute())
    # Machines with GPUs often have no network, so the last answer is kept for them.
    remembered = Cache.shared().claim(f"hub-{fingerprint([LAYOUT, name.name, name.config])}.json")
    try:
        found = _ask(name)
    except HchunkError as error:
        try:
            found = DataSet(*json.loads(remembered.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise error from error.__cause__
        log.warning("%s Using the files that it had last time.", error)
    with suppress(OSError):  # Ranks write this at once, and a cache may be read-only.
        scratch = remembered.with_suffix(f".{uuid.uuid4().hex}.partial")
        scratch.write_text(json.dumps(found, default=str))
        scratch.replace(remembered)
    return found


def _ask(name: HubName) -> DataSet:
    if name.is_local:
        return _explained(name, partial(_in_folder, name))
    from huggingface_hub import dataset_info

    path, _, revision = name.name.partition("@")
    commit = _explained(name, partial(dataset_info, path, revision=revision or None, expand=["sha"])).sha

    def build(folder: Path) -> dict[str, Any]:
        return json.loads(json.dumps(_explained(name, partial(_on_hub, name, path, commit))._asdict(), default=str))

    return DataSet(**Cache.shared().get("hub", [path, commit, name.config], build, str(name)).facts)


def _explained(name: HubName, call: Callable[[], Any]) -> Any:
    try:
        return call() if name.is_local else patiently(call, f"{PREFIX}{name.name}")
    except HchunkError:
        raise
    except Exception as error:  # The library and those below it raise many kinds.
        why = " ".join(str(error).split()) if name.is_local else cause(error)
        raise NotOpened(f"{name}: cannot be found or opened ({why}).") from error


def _in_folder(name: HubName) -> DataSet:
    folder = Path(name.name)
    script = f"{folder.name}.py" * (folder / f"{folder.name}.py").exists()
    return _look(name, str(folder.resolve()), script, lambda file: folder / file if (folder / file).is_file() else None)


def _on_hub(name: HubName, path: str, commit: str) -> DataSet:
    from datasets.config import HF_ENDPOINT
    from huggingface_hub import HfFileSystem, file_exists, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str) -> Path | None:
        # Only the Hub's word that there is no such file counts. `datasets` also takes a failed request for that.
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(path, file, repo_type="dataset", revision=commit))
        return None

    script, base = f"{os.path.basename(path)}.py", f"hf://datasets/{path}@{commit}"
    found = _look(name, base, script * file_exists(path, script, repo_type="dataset", revision=commit), fetch)
    system = HfFileSystem(endpoint=HF_ENDPOINT, token=None)  # This is the one that `datasets` has listed them with.
    listed = {file: system.info(file) for files in found.splits.values() for file in files if file.startswith(base)}
    return found._replace(contents={file: (about["blob_id"], about["size"]) for file, about in listed.items()})


def _look(name: HubName, base: str, script: str, fetch: Callable[[str], Path | None]) -> DataSet:
    """`load_dataset_builder` refuses a data set that has a script, and lists the files of configs that nobody wants."""
    configs, default, are_scripted = _configs(fetch, script)
    if (chosen := name.config or default) not in configs:
        lacks = f'has no config "{chosen}"' if chosen else "has several configs"
        raise HchunkError(f"{name}: {lacks}. Write {PREFIX}{name.name}:CONFIG, with one of: {', '.join(configs)}.")
    try:
        files, defaults = _files(base, configs[chosen], may_be_partial=bool(name.config))
    except FileNotFoundError as error:
        if not script:
            raise
        way = "Name its files" if name.is_local else "The Hub may have a copy: add @refs/convert/parquet to its name"
        raise NotOpened(
            f"{name}: has a loading script, {script}, which hchunk does not run, and no data files that `datasets` "
            f"knows. {way}."
        ) from error
    if are_scripted:  # Each of a script's configs is taken to be the files that are named for it.
        word = re.compile(rf"(?<![^\W_]){re.escape(chosen)}(?![^\W_])")
        files = {split: [file for file in own if word.search(relative(file, name))] for split, own in files.items()}
        if not any(files.values()):
            raise HchunkError(f'{name}: only its script, {script}, knows the files of "{chosen}". Name them yourself.')
    return DataSet(files, configs[chosen] or {}, defaults, script)


def _configs(fetch: Callable[[str], Path | None], script: str) -> tuple[Mapping[str, Any], str, bool]:
    """Each config's settings, the default's name, and whether only a script tells them apart.

    The settings are None if the card lists no configs.
    """
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    keys = DatasetCard.load(readme).data.to_dict() if (readme := fetch("README.md")) else {}
    if apart := fetch(".huggingface.yaml"):
        keys |= yaml.safe_load(apart.read_bytes()) or {}
    card = DatasetCardData(**keys)
    described = list(DatasetInfosDict.from_dataset_card_data(card))
    if configs := MetadataConfigs.from_dataset_card_data(card):
        return configs, configs.get_default_config_name() or (described[0] if len(described) == 1 else ""), False
    if script and (file := fetch("dataset_infos.json")) and len(older := list(json.loads(file.read_bytes()))) > 1:
        described = older + described
    names = dict.fromkeys(described if script and described else ["default"])
    return names, next(iter(names)) if len(names) == 1 else "", len(names) > 1


def _files(
    base: str, settings: Mapping[str, Any] | None, *, may_be_partial: bool
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """The files of each split of one config, and the default settings of their loader."""
    from datasets import data_files, load, packaged_modules

    if folder := (settings or {}).get("data_dir"):
        base = f"{base}/{folder}"
    given = (settings or {}).get("data_files")
    patterns = data_files.get_data_patterns(base) if given is None else data_files.sanitize_patterns(given)
    files = data_files.DataFilesDict.from_patterns(patterns, base, [*packaged_modules._EXTENSION_TO_MODULE, ".zip"])
    # This raises if a split has no files, as in a clone of which only some were fetched.
    checked = {"": [file for own in files.values() for file in own]} if settings and may_be_partial else files
    loader, _ = load.infer_module_for_data_files(checked)
    if settings is None:
        extensions, names = packaged_modules._MODULE_TO_EXTENSIONS, packaged_modules._MODULE_TO_METADATA_FILE_NAMES
        files = files.filter(extensions=extensions[loader], file_names=names[loader])
    config = load.import_main_class(packaged_modules._PACKAGED_DATASETS_MODULES[loader][0]).BUILDER_CONFIG_CLASS
    defaults = {key.name: getattr(config, key.name, None) for key in fields(config)}
    return {str(split): list(map(str, own)) for split, own in files.items()}, defaults
