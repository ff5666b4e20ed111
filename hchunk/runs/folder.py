"""Decides whether a run may write to a folder, and keeps other runs out while it does."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from hchunk.config import Config
from hchunk.config.data import as_stored
from hchunk.config.loading import Template, to_yaml, validate
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import EFFORT
from hchunk.files import check_output_folder, is_ours, read_json, write_json, write_text
from hchunk.locks import Lock
from hchunk.model.folder import is_model
from hchunk.model.parts import literals
from hchunk.runs.planning import Plan
from hchunk.training.checkpoint import DIVERGED, checkpoints, prune
from hchunk.training.paths import Setup

RESULTS = "results.json"
REPORT = "report.html"
UNFINISHED = "unfinished.json"
SWEEP = "sweep.json"
MAY_CHANGE: dict[str, Any] = {
    **dict.fromkeys(["device", "strategy", "compile", "checkpoint_every", "loggers"], True),
    "curve": {"points"},
    "training": EFFORT,
}
# What `compile` and `precision` came to by default on a CPU. On a GPU, they come to what they did.
BEFORE_FORMAT_4 = Setup(device_type="cpu", path="reference", precision="float32")


def check_usable(out: Path) -> None:
    check_output_folder(out, "--out", reusable=holds_run(out), holding="run to resume")


def identity(config: Config, corpus_hash: str) -> dict[str, Any]:
    """All that must stay the same for the work in a folder to count."""
    content = config.model_dump(exclude=MAY_CHANGE)
    for arm in content["arms"].values():
        arm["training"] = {key: value for key, value in arm["training"].items() if key not in EFFORT}
        arm["options"] = literals(arm["options"])  # In a stored config.yaml, they are text.
    return {"corpus": corpus_hash} | content


def holds_run(out: Path) -> bool:
    return (out / UNFINISHED).exists() or ((out / RESULTS).exists() and (out / "config.yaml").exists())


def runs_in(folder: Path) -> list[Path]:
    """The runs in a folder. Numbers sort by value, so that seed=2 comes before seed=10."""
    runs = (run for run in folder.glob("*/") if holds_run(run))
    return sorted(runs, key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(20), run.name))


def run_of(model: Path) -> Path | None:
    """The folder to leave out of a model's corpus: its run's, or the whole sweep's."""
    run = model.resolve().parent
    return None if not holds_run(run) else run.parent if is_ours(run.parent / SWEEP) else run


def is_finished(out: Path) -> bool:
    return (out / RESULTS).exists() and not (out / UNFINISHED).exists()


def locked(out: Path, otherwise: str, patience: float = 0) -> AbstractContextManager[object]:
    """Make the folder, and lock it. `patience` is the seconds to wait for whoever has the lock."""
    out.mkdir(parents=True, exist_ok=True)
    if not (lock := Lock.take(out / ".lock", patience)):
        raise HchunkError(f"{out}: {otherwise}")
    return lock


@contextmanager
def claimed(out: Path, plan: Plan, patience: float = 0) -> Iterator[None]:
    """Lock the folder, and mark its run as unfinished. A finished run that has every arm is left as it is."""
    with locked(out, "another run is training in this folder.", patience):
        try:
            _begin(out, plan)
            yield
            if all(is_model(out / name) for name in plan.arms):
                (out / UNFINISHED).unlink(missing_ok=True)
        finally:
            (out / ".lock").unlink(missing_ok=True)


def _begin(out: Path, plan: Plan) -> None:
    check_usable(out)
    wanted = identity(plan.config, plan.corpus.hash)
    stored = stored_identity(out) if holds_run(out) else wanted | {"arms": {}}
    if _has_begun(out):
        _check_same(out, stored, wanted)
    if is_finished(out) and all(name in stored["arms"] and is_model(out / name) for name in plan.arms):
        return
    begun = stored_setup(out)
    for name in plan.arms:
        if is_model(out / name) or _changes(stored, wanted, [name]):
            prune(out / name)
    write_json(out / UNFINISHED, wanted | {"hardware": begun and begun.model_dump()})
    write_text(out / "config.yaml", to_yaml(plan.config))


def _has_begun(out: Path) -> bool:
    return is_finished(out) or any(_has_work(arm) for arm in out.iterdir() if arm.is_dir())


def stored_setup(out: Path) -> Setup | None:
    """The setup that the folder's run began with. None if it has not begun."""
    if not (holds_run(out) and _has_begun(out)):
        return None
    path = out / (RESULTS if is_finished(out) else UNFINISHED)
    hardware = read_json(path).get("hardware")
    if not (isinstance(hardware, dict) and "path" in hardware):
        return BEFORE_FORMAT_4
    return validate(Setup, {key: hardware.get(key) for key in Setup.model_fields}, f"{path}, hardware")


def record_setup(out: Path, setup: Setup) -> None:
    write_json(out / UNFINISHED, read_json(out / UNFINISHED) | {"hardware": setup.model_dump()})


def _has_work(folder: Path) -> bool:
    """An arm that diverged before its first regular checkpoint makes way for other settings."""
    return is_model(folder) or any(DIVERGED not in path.name for path in checkpoints(folder))


def _binds(folder: Path, still_wanted: bool) -> bool:
    """Whether an arm must stay as it was. One with no work may be dropped, and changed too once it has diverged."""
    return _has_work(folder) or (still_wanted and not checkpoints(folder))


def stored_identity(out: Path) -> dict[str, Any]:
    """The stored run's `identity`. Keys that an earlier release lacked take their defaults."""
    if is_finished(out):
        corpus = read_json(out / RESULTS).get("corpus")
        stored = Template.read(out / "config.yaml")
        config = stored._replace(tree=stored.tree | {"data": as_stored(stored.tree.get("data"))}).config()
        return identity(config, corpus.get("hash", "") if isinstance(corpus, dict) else "")
    content = read_json(out / UNFINISHED)
    corpus_hash, _ = content.pop("corpus", ""), content.pop("hardware", None)
    content["data"] = as_stored(content.get("data"))
    return identity(validate(Config, content, str(out / UNFINISHED)), corpus_hash)


def _check_same(out: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name in wanted["arms"]:
        if name not in stored["arms"] and _has_work(out / name):
            raise HchunkError(f"{out / name}: holds a model that is not of this run. Move it, or rename the arm.")
    if changed := _changes(
        stored, wanted, [name for name in stored["arms"] if _binds(out / name, name in wanted["arms"])]
    ):
        state = "a finished run, which is never overwritten. It" if is_finished(out) else "an unfinished run that"
        raise HchunkError(
            f"{out}: holds {state} differs in: {', '.join(changed)}. "
            f"To resume it or to add an arm, train {out / 'config.yaml'}. Else choose another --out."
        )


def _changes(stored: dict[str, Any], wanted: dict[str, Any], arms: list[str]) -> list[str]:
    old, new = (run | {"arms": {name: run["arms"].get(name) for name in arms}} for run in (stored, wanted))
    return list(differences(old, new))


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """The dotted keys at which two trees differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        plain = key != ".corpus" and not any(isinstance(value, dict) for value in (old, new))
        yield key.removeprefix(".") + (f" (was {old}, now {new})" if plain else "")
