"""Lets a run or a sweep that began from a preset's name resume by the same command, after the preset has changed.

Its folder keeps a copy of the preset. Folders from before there were copies fall back on configs/earlier.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hchunk.config.loading import ConfigSource, Template
from hchunk.config.migrations import is_earlier
from hchunk.errors import HchunkError
from hchunk.runs.folder import differences, holds_run, identity, runs_in, stored_identity
from hchunk.support.files import write_text

log = logging.getLogger("hchunk")

SUFFIX = ".preset.yaml"
BEFORE_FORMAT_6 = {"paper": "plain"}


def template_for(source: ConfigSource, overrides: Sequence[str], out: Path) -> Template:
    """The config `source`. A preset, the recipes and the defaults are as they were when the work in `out` began."""
    current = Template.read(source)
    versions = [Template.read(path, current.name) for path in _versions(current, out)] or [current]
    if not (runs := [out] if holds_run(out) else runs_in(out)):
        return versions[-1]
    stored = stored_identity(runs[0])
    if is_earlier(stored["data"]):
        versions = [version._replace(begun=stored) for version in versions]

    def distance(template: Template) -> float:
        try:
            config = template.config(overrides)
        except HchunkError:
            return math.inf
        return len(list(differences(stored, identity(config, stored["corpus"]))))

    # What a plan filled in differs from every version alike. A tie goes to an earlier one, since there is no copy.
    begun = min([*versions, *(version._replace(recipes=BEFORE_FORMAT_6) for version in versions)], key=distance)
    if begun.tree != current.tree:
        log.info("The preset %s has changed since %s began, so it goes on with the earlier one.", current.name, out)
    return begun


def keep_preset(template: Template, out: Path) -> None:
    """If `template_for` gave a preset, put a copy of that very version into a folder that has been claimed."""
    copy = out / f"{template.name}{SUFFIX}"
    if template.path and not (Path(template.name).is_file() or copy.exists()):
        write_text(copy, template.path.read_text(encoding="utf-8"))


def _versions(template: Template, out: Path) -> list[Path]:
    """The files of a preset that the work in `out` may have begun with. There are none for any other config."""
    if not template.path or Path(template.name).is_file():
        return []
    if (copy := out / f"{template.name}{SUFFIX}").is_file():
        with suppress(HchunkError):  # A damaged copy is as good as none.
            Template.read(copy)
            return [copy]
    return [*sorted(template.path.parent.glob(f"earlier/{template.name}.*.yaml"), reverse=True), template.path]
