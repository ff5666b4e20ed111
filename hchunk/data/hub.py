"""`hub:NAME[@REVISION][:CONFIG[:SPLIT]]`. `datasets` only says which files those are: its loaders change text."""

import glob
import json
import logging
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from hchunk.data.cache import Cache, fingerprint
from hchunk.errors import HchunkError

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


def parse(source: str) -> HubName | None:
    if not source.startswith(PREFIX) or os.path.exists(source) or glob.glob(source):
        return None
    name, *rest = source.removeprefix(PREFIX).split(":")
    if not name or len(rest) > 2:
        raise HchunkError(f"{source}: write hub:NAME, hub:NAME:CONFIG, hub:NAME:CONFIG:SPLIT or hub:NAME::SPLIT.")
    return HubName(os.path.expanduser(name), *rest)


def resolve(name: HubName) -> list[tuple[str, str]]:
    """Each file's address, which on the Hub names its commit, and its path in the data set."""
    if name.is_local:
        if not os.path.isdir(name.name):
            raise HchunkError(f"{name}: no such folder.")
        return [(path, os.path.relpath(path, os.path.realpath(name.name))) for path in _ask(name.absolute())]
    # Machines with GPUs often have no network, so the last answer is kept for them.
    remembered = Cache.shared().root / f"hub-{fingerprint(str(name))}.json"
    try:
        addresses = _ask(name)
        with suppress(OSError):  # Ranks write this at once, and a cache may be read-only.
            scratch = remembered.with_suffix(f".{uuid.uuid4().hex}.partial")
            scratch.write_text(json.dumps(addresses))
            scratch.replace(remembered)
    except HchunkError as error:
        if not remembered.exists():
            raise
        log.warning("%s Using the files that it had last time.", error)
        addresses = json.loads(remembered.read_bytes())
    return [(address, re.sub(r"^.*?@[^/]+/", "", address)) for address in addresses]


def _ask(name: HubName) -> list[str]:
    import datasets

    path, _, revision = (name.name, "", "") if name.is_local else name.name.partition("@")
    scratch = Cache.shared().root / f"hub-{fingerprint('datasets')}"
    try:
        builder = datasets.load_dataset_builder(
            path, name.config or None, revision=revision or None, cache_dir=str(scratch)
        )
    except Exception as error:  # The library and those below it raise many kinds.
        raise HchunkError(f"{name}: cannot be found or opened ({' '.join(str(error).split())}).") from error
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    if (split := name.split or "train") not in splits:
        raise HchunkError(
            f'{name}: has no split "{split}" (it has: {", ".join(splits) or "none"}). Write hub:NAME:CONFIG:SPLIT.'
        )
    return list(map(str, splits[split]))
