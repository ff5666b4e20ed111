"""Decides whether a plan may train in a folder, and keeps other runs out while it does."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hchunk.errors import HchunkError, naming
from hchunk.evaluation.pools import written
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.plugins.registry import hashes, require_unchanged
from hchunk.model.storage.folder import CONFIG, WEIGHTS, ModelFolder
from hchunk.model.storage.private_paths import without_paths
from hchunk.runs.commands import record_command, train_command
from hchunk.runs.folder import LOCK, RESULTS, RUN_CONFIG, UNFINISHED, RunFolder, arm_lock, locked, require_repairable
from hchunk.runs.identity import Identity, TextHashes, arm_keys
from hchunk.runs.planning import Plan
from hchunk.support.warnings import warn
from hchunk.training.checkpoint import checkpoints, plugins_in, prune

log = logging.getLogger("hchunk")

REBUILT = "%s: was missing or damaged, and has been written again."
RECORDS = ""  # the part of a run that belongs to no arm: its config, its marks and its results


@contextmanager
def claimed(run: RunFolder, plan: Plan, request: Mapping[str, Any]) -> Iterator[None]:
    """Lock the folder, and mark its run as unfinished. A run with every arm and its results stays finished."""
    with holding(run, [RECORDS, *plan.arms]):
        begin(run, plan, request)
        yield
        if all(run.model(name).exists for name in plan.arms):
            (run.path / UNFINISHED).unlink(missing_ok=True)


@contextmanager
def holding(run: RunFolder, parts: Iterable[str], patience: float = 0) -> Iterator[None]:
    """Lock some parts of a run: arms by their names, or its RECORDS. A sweep trains a run's arms at the same time."""
    with ExitStack() as stack:
        for name in (arm_lock(part) if part else LOCK for part in parts):
            stack.enter_context(locked(run.path, "another run is training in this folder.", patience, name))
            stack.callback((run.path / name).unlink, missing_ok=True)
        yield


def begin(run: RunFolder, plan: Plan, request: Mapping[str, Any] = {}) -> None:
    """Record the plan in a locked folder. A run that has begun there must be the same, but may gain arms.

    `request` says how the user asked for the training, for commands.jsonl.
    """
    run.require_usable()
    wanted = plan.identity
    stored = run.identity([TextHashes.of(plan.corpus)]) if run.exists else wanted
    require_repairable(run)
    if run.has_begun:
        _require_same(run, stored, wanted)
        for name, arm in plan.arms.items():
            if (model := run.model(name)).exists:
                require_own(model, plan)
                model.buildable_config()  # A plug-in that has changed is refused here.
                for path in model.restore_tokenizers(arm.model):
                    log.warning(REBUILT, path)
            elif run.has_work(name):
                with naming(f"{model.path} cannot be resumed, though you can remove it to train the arm again"):
                    require_unchanged(plugins_in(model.path))
        run.record_paths(wanted)
        if stored.config.data.paths != wanted.config.data.paths:
            log.info("The corpus has moved, and its hash is the same. %s now looks for it at its new place.", run.path)
    results = None if run.replaced_arms() else run.results()
    scored = list(results.arms) if results else []
    if run.is_finished and all(name in scored and run.model(name).exists for name in [*plan.arms, *scored]):
        return
    warn(*_about_lost_work(run, plan, scored))
    setup, code = run.recorded_setup(), hashes(plugins_of(*plan.config.arms.values()))
    for name in plan.arms:
        # An arm with no work may still have the checkpoint at which it diverged. Any remedy makes that one stale.
        has_new_code = not run.has_work(name) and not plugins_in(run.path / name).items() <= code.items()
        if run.model(name).exists or stored.changes(wanted, [name]) or has_new_code:
            prune(run.path / name)
    run.mark_unfinished(wanted, setup)
    run.write_config(plan.config)
    if not all(run.model(name).exists for name in plan.arms):
        record_command(run, plan.config, request)


def _about_lost_work(run: RunFolder, plan: Plan, scored: list[str]) -> Iterator[str]:
    """Warn of the work that has to be done again. `scored` has the arms of the stored results."""
    if not scored and run.exists and not run.is_unfinished:
        yield f"{run.path / RESULTS}: is missing, damaged or of other models, so the arms are scored again."
    for name in dict.fromkeys([*scored, *plan.arms]):
        if not run.has_work(name) and (name in scored or (run.path / name / WEIGHTS).exists()):
            fate = "it is trained again" if name in plan.arms else "the results are written without it"
            yield f"{run.path / name}: has no whole model, so {fate}."


def require_own(model: ModelFolder, plan: Plan) -> None:
    """Raise `HchunkError` if the model came from another run, which its own checksums cannot show."""
    if CONFIG in (config := model.config()).accepted:
        return
    run, texts, origin = plan.config, TextHashes.of(plan.corpus), config.origin
    ours = run.seed, run.flops, texts.train, texts.held_out
    theirs = origin and (origin.seed, origin.budget, origin.train_hash, origin.held_out_hash)
    # Points of a sweep share a model if their training agrees, whether the arm or the run states it.
    arms = config.arm, run.arms[model.path.name]
    stored, wanted = (without_paths({"arm": arm_keys(arm) | {"training": None}}) for arm in arms)
    if (theirs, stored, config.context) != (ours, wanted, run.context):
        raise HchunkError(f"{model.path}: holds a model that is not of this run. Move it away to train the arm again.")


def _require_same(run: RunFolder, stored: Identity, wanted: Identity) -> None:
    """Raise if the config or the corpus has changed. An arm with no work may be dropped, or changed if it diverged."""
    known = stored.config.arms
    for name in wanted.config.arms:
        if name not in known and run.has_work(name):
            raise HchunkError(f"{run.path / name}: holds a model that is not of this run. Move it, or rename the arm.")
    fixed = (
        name
        for name in known
        if run.has_work(name) or (name in wanted.config.arms and not checkpoints(run.path / name))
    )
    if changed := stored.changes(wanted, fixed):
        state = "an unfinished run that" if run.is_unfinished else "a finished run, which is never overwritten. It"
        advice = f"To resume it or to add an arm, train {run.path / RUN_CONFIG}"
        if changed == ["corpus"]:
            advice = "Its text has changed, or is now read otherwise. Restore the text"
        further = _how_to_raise(run, wanted.config.flops) if wanted.config.flops > stored.config.flops else ""
        raise HchunkError(
            f"{run.path}: holds {state} differs in: {', '.join(changed)}. {advice}. Else choose another --out.{further}"
        )


def _how_to_raise(run: RunFolder, flops: float) -> str:
    """Give the command that trains a run's arms for a larger budget."""
    source = run.path
    if run.is_unfinished:
        how = "To go on from it at the same sizes once it is finished"
    elif run.can_continue:
        how = "To go on from it at the same sizes"
    else:
        source = run.path / RUN_CONFIG
        how = "It has no checkpoint to go on from. To train the same sizes from the start"
    named = run.path.resolve() if run.path.name in ("", "..") else run.path
    new = named.with_name(f"{named.name}-{written(flops)}")
    return f"\n{how}, run: {train_command(source, [f'flops={written(flops)}'], new)}"
