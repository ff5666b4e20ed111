"""commands.jsonl, in which a run records each command that trained in it, and the code that this command ran."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hchunk.config import Config
from hchunk.config.resolve import ConfigSource, presets
from hchunk.config.trees import Override, as_text
from hchunk.model.plugins import registry
from hchunk.model.plugins.parts import plugins_of
from hchunk.runs.folder import RUN_CONFIG, RunFolder
from hchunk.support.commit import commit
from hchunk.support.files import versioned, write_text
from hchunk.version import __version__

COMMANDS = "commands.jsonl"


def train_command(config: ConfigSource, overrides: Iterable[Override], out: Path) -> str:
    """Write a call of `train` as a command. A config that was given as a dict is named by its copy in `out`."""
    if isinstance(config, Mapping):
        config, overrides = out / RUN_CONFIG, ()
    name = os.fspath(config)
    if isinstance(config, Path) and config.is_dir() and name in presets():
        name = f"./{name}"  # The bare name would mean the preset.
    keys = [one if isinstance(one, str) else f"{one[0]}={as_text(one[1], one[0])}" for one in overrides]
    files = [word for file in registry.loaded_files() for word in ("--plugin", str(file))]
    return shlex.join(["hchunk", "train", name, *keys, *files, "--out", str(out)])


def record_command(run: RunFolder, config: Config, request: Mapping[str, Any]) -> None:
    """Add a line with the `request` and the code's versions, unless the last line says all of that already."""
    plugins = registry.hashes(plugins_of(*config.arms.values()))
    entry = versioned({**request, "hchunk": __version__, "commit": commit(), "plugins": plugins})
    path = run.path / COMMANDS
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    with suppress(IndexError, ValueError, AttributeError):  # There is no last line, or it is damaged.
        if entry.items() <= json.loads(lines[-1]).items():
            return
    write_text(path, "\n".join([*lines, json.dumps(entry), ""]))
