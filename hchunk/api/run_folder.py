"""Decides whether a run may write to a folder, and keeps other runs out while it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hchunk.config_file import to_yaml
from hchunk.errors import HchunkError
from hchunk.files import read_json, write_json, write_text
from hchunk.models.folder import is_model
from hchunk.training.checkpoint import CHECKPOINT
from hchunk.training.planning import Plan

RESULTS = "results.json"
UNFINISHED = "unfinished.json"
MAY_CHANGE = {"device", "compile", "checkpoint_every"}


def check_free(out: Path) -> None:
    if (out / RESULTS).exists():
        raise HchunkError(f"{out}: holds a finished run, which is never overwritten. Choose another --out.")
    if out.exists() and not out.is_dir():
        raise HchunkError(f"{out}: is a file, and --out must be a folder.")
    if (
        out.exists()
        and not (out / UNFINISHED).exists()
        and any(not each.name.startswith(".") for each in out.iterdir())
    ):
        raise HchunkError(f"{out}: is not empty, and holds no run to resume. Choose another --out.")


@contextmanager
def claimed(out: Path, plan: Plan) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise HchunkError(f"{out}: another run is training in this folder.") from None
    with lock:
        check_free(out)
        identity = {"corpus": plan.corpus.hash} | plan.config.model_dump(exclude=MAY_CHANGE)
        has_work = any(is_model(arm) or (arm / CHECKPOINT).exists() for arm in out.iterdir())
        if has_work and (changed := list(_differences(read_json(out / UNFINISHED), identity))):
            raise HchunkError(
                f"{out}: holds an unfinished run that differs in: {', '.join(changed)}. "
                "Repeat its command to resume it, or choose another --out."
            )
        write_json(out / UNFINISHED, identity)
        write_text(out / "config.yaml", to_yaml(plan.config))
        yield
        (out / UNFINISHED).unlink()
    (out / ".lock").unlink(missing_ok=True)


def _differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield key.removeprefix(".")
