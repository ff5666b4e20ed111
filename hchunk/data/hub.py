"""`hub:NAME[@REVISION][:CONFIG[:SPLIT]]`. `datasets` only says which files those are: its loaders change text."""

import glob
import json
import logging
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

from hchunk.data.cache import LAYOUT, Cache, fingerprint
from hchunk.errors import HchunkError
from hchunk.hub import patiently

log = logging.getLogger("hchunk")

PREFIX = "hub:"


@dataclass(frozen=True)
class HubName:
    name: str  # on the Hub, or a local folder laid out like a data set there
    config: str = ""
    split: str = ""

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}:{self.config}:{self.split}".rstrip(":")

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name) or self.name.startswith(("/", "."))

    def absolute(self) -> "HubName":
        return replace(self, name=os.path.abspath(self.name)) if self.is_local else self


class NotOpened(HchunkError):
    """`datasets` could not tell which files a data set has."""


class DataSet(NamedTuple):
    """One config of a data set."""

    splits: dict[str, list[str]]  # each file's address, which on the Hub names its commit
    settings: dict[str, Any]  # what the card says of the config
    defaults: dict[str, Any]  # of every setting that the loader of such files knows
    script: str  # the name of its loading script, if it has one


def parse(source: str) -> HubName | None:
    if not source.startswith(PREFIX) or os.path.exists(source) or glob.glob(source):
        return None
    name, *rest = source.removeprefix(PREFIX).split(":")
    if not name or len(rest) > 2:
        raise HchunkError(f"{source}: write hub:NAME, hub:NAME:CONFIG, hub:NAME:CONFIG:SPLIT or hub:NAME::SPLIT.")
    return HubName(os.path.expanduser(name), *rest)


def relative(address: str, name: HubName) -> str:
    """A file's path in its data set."""
    if name.is_local:
        return os.path.relpath(address, os.path.realpath(name.name))
    return re.sub(r"^.*?@[^/]+/", "", address)


def resolve(name: HubName) -> DataSet:
    if name.is_local:
        if not os.path.isdir(name.name):
            raise HchunkError(f"{name}: no such folder.")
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
    try:
        return patiently(partial(_look, name), str(name))
    except HchunkError:
        raise
    except Exception as error:  # The library and those below it raise many kinds.
        raise NotOpened(f"{name}: cannot be found or opened ({' '.join(str(error).split())}).") from error


def _look(name: HubName) -> DataSet:
    """`load_dataset_builder` refuses any data set that has a script. The factories below it pass over one."""
    from datasets.data_files import DataFilesPatternsDict

    factory, base, script = _factory(name)
    try:
        module = factory.get_module()
    except FileNotFoundError as error:
        if not script:
            raise
        way = "Name its files" if name.is_local else "The Hub may have a copy: add @refs/convert/parquet to its name"
        raise NotOpened(
            f"{name}: has a loading script, {script}, which hchunk does not run, and no data files that `datasets` "
            f"knows. {way}."
        ) from error
    known = module.builder_configs_parameters
    configs = {config.name: config for config in known.builder_configs}
    # A script's own configs are only listed in the card. Each is taken to be the files that are named for it.
    scripted = list(module.dataset_infos or ()) if script and not known.metadata_configs else []
    configs = dict.fromkeys(scripted, known.builder_configs[0]) or configs
    chosen = name.config or (known.default_config_name if len(configs) > 1 else next(iter(configs)))
    if chosen not in configs:
        lacks = f'has no config "{chosen}"' if chosen else "has several configs"
        raise HchunkError(f"{name}: {lacks}. Write {PREFIX}{name.name}:CONFIG, with one of: {', '.join(configs)}.")
    config = configs[chosen]
    files = config.data_files
    if isinstance(files, DataFilesPatternsDict):
        files = files.resolve(f"{base}/{config.data_dir}" if config.data_dir else base)
    if len(scripted) > 1:
        word = re.compile(rf"(?<![^\W_]){re.escape(chosen)}(?![^\W_])")
        files = {split: [file for file in own if word.search(relative(file, name))] for split, own in files.items()}
        if not any(files.values()):
            raise HchunkError(f'{name}: only its script, {script}, knows the files of "{chosen}". Name them yourself.')
    return DataSet(
        {str(split): list(map(str, addresses)) for split, addresses in files.items()},
        dict(known.metadata_configs.get(chosen, {})),
        {key.name: getattr(type(config), key.name, None) for key in fields(config)},
        script,
    )


def _factory(name: HubName) -> tuple[Any, str, str]:
    """What reads the data set's layout, the address of its folder, and its script's name if it has one."""
    from datasets.load import HubDatasetModuleFactory, LocalDatasetModuleFactory
    from huggingface_hub import constants, dataset_info

    if name.is_local:
        path, files = name.name, os.listdir(name.name)
        factory, base = LocalDatasetModuleFactory(path), os.path.realpath(path)
    else:
        path, _, revision = name.name.partition("@")
        info = dataset_info(path, revision=revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        files = [file.rfilename for file in info.siblings or ()]
        factory, base = HubDatasetModuleFactory(path, commit_hash=info.sha), f"hf://datasets/{path}@{info.sha}"
    script = f"{os.path.basename(path)}.py"
    return factory, base, script if script in files else ""
