"""Decides whether a run may write to a folder, and keeps other runs out while it does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hchunk.config.loading import to_yaml
from hchunk.errors import HchunkError
from hchunk.model.storage.checksums import CONFIG, WEIGHTS
from hchunk.model.storage.folder import is_model, read_model_config
from hchunk.model.storage.origin import without_paths
from hchunk.runs.damage import check_models, replaced_arms, restore_tokenizers
from hchunk.runs.folder import (
    RESULTS,
    RUN_CONFIG,
    UNFINISHED,
    TextHashes,
    arm_identity,
    check_usable,
    differences,
    has_begun,
    has_work,
    holds_run,
    identity,
    is_finished,
    locked,
    stored_identity,
    stored_results,
    stored_setup,
)
from hchunk.runs.places import paths, placeless, record_move
from hchunk.runs.planning import Plan
from hchunk.support.files import write_json, write_text
from hchunk.training.checkpoint import checkpoints, prune

log = logging.getLogger("hchunk")


@contextmanager
def claimed(out: Path, plan: Plan, patience: float = 0) -> Iterator[None]:
    """Lock the folder, and mark its run as unfinished. A run with every arm and its results stays finished."""
    with locked(out, "another run is training in this folder.", patience):
        try:
            begin(out, plan)
            yield
            if all(is_model(out / name) for name in plan.arms):
                (out / UNFINISHED).unlink(missing_ok=True)
        finally:
            (out / ".lock").unlink(missing_ok=True)


def begin(out: Path, plan: Plan) -> None:
    """Record the plan in a folder that is locked. The run in it must be the same, but may gain arms."""
    check_usable(out)
    wanted = identity(plan.config, plan.corpus.hash)
    stored = stored_identity(out, [TextHashes.of(plan.corpus)]) if holds_run(out) else wanted | {"arms": {}}
    check_models(out)
    if has_begun(out):
        _check_same(out, placeless(stored), placeless(wanted))
        for name in plan.arms:
            _check_own(out / name, plan)
        restore_tokenizers(plan, out)
        record_move(out, wanted)
        if paths(stored) != paths(wanted):
            log.info("The corpus has moved, and its hash is the same. %s now looks for it at its new place.", out)
    results = None if replaced_arms(out) else stored_results(out)
    scored = list(results.arms) if results else []
    if is_finished(out) and all(name in scored and is_model(out / name) for name in [*plan.arms, *scored]):
        return
    for warning in _about_lost_work(out, plan, scored):
        log.warning("%s", warning)
    begun = stored_setup(out)
    for name in plan.arms:
        if is_model(out / name) or _changes(placeless(stored), placeless(wanted), [name]):
            prune(out / name)
    write_json(out / UNFINISHED, wanted | {"hardware": begun and begun.model_dump()})
    write_text(out / RUN_CONFIG, to_yaml(plan.config))


def _about_lost_work(out: Path, plan: Plan, scored: list[str]) -> Iterator[str]:
    """`scored` has the arms of the stored results."""
    if not scored and holds_run(out) and not (out / UNFINISHED).exists():
        yield f"{out / RESULTS}: is missing, damaged or of other models, so the arms are scored again."
    for name in dict.fromkeys([*scored, *plan.arms]):
        if not has_work(out / name) and (name in scored or (out / name / WEIGHTS).exists()):
            fate = "it is trained again" if name in plan.arms else "the results are written without it"
            yield f"{out / name}: has no whole model, so {fate}."


def _check_own(folder: Path, plan: Plan) -> None:
    """A whole model from elsewhere passes its own checksums."""
    if not is_model(folder) or CONFIG in (config := read_model_config(folder)).accepted:
        return
    run, texts = plan.config, TextHashes.of(plan.corpus)
    ours = run.seed, run.flops, texts.train, texts.held_out
    origin = config.origin
    theirs = origin and (origin.seed, origin.budget, origin.train_hash, origin.held_out_hash)
    # A model that an early release's sweep copied from another point has that point's `training`.
    arms = config.arm, run.arms[folder.name]
    stored, wanted = (without_paths({"arm": arm_identity(arm) | {"training": None}}) for arm in arms)
    if (theirs, stored, config.context) != (ours, wanted, run.context):
        raise HchunkError(f"{folder}: holds a model that is not of this run. Move it away to train the arm again.")


def _binds(folder: Path, still_wanted: bool) -> bool:
    """Whether an arm must stay as it was. One with no work may be dropped, and changed too once it has diverged."""
    return has_work(folder) or (still_wanted and not checkpoints(folder))


def _check_same(out: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name in wanted["arms"]:
        if name not in stored["arms"] and has_work(out / name):
            raise HchunkError(f"{out / name}: holds a model that is not of this run. Move it, or rename the arm.")
    if changed := _changes(
        stored, wanted, [name for name in stored["arms"] if _binds(out / name, name in wanted["arms"])]
    ):
        goes_on = (out / UNFINISHED).exists()
        state = "an unfinished run that" if goes_on else "a finished run, which is never overwritten. It"
        raise HchunkError(
            f"{out}: holds {state} differs in: {', '.join(changed)}. "
            f"To resume it or to add an arm, train {out / RUN_CONFIG}. Else choose another --out."
        )


def _changes(stored: dict[str, Any], wanted: dict[str, Any], arms: list[str]) -> list[str]:
    old, new = (run | {"arms": {name: run["arms"].get(name) for name in arms}} for run in (stored, wanted))
    return list(differences(old, new))
