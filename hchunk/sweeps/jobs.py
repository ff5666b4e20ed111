"""A sweep's jobs, and the schedule that decides which comes next.

A job trains one arm of a point, and finishes the point if that was its last. Points that agree on an arm share its
model: one of them trains it, and the others copy it.
"""

import os
import shutil
from dataclasses import dataclass, fields, replace
from typing import Any

from hchunk.boundaries.history import history_file
from hchunk.data.corpus.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.evaluation.scored_models import validation_tally
from hchunk.model.devices import pick_device
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import TOKENIZER, WEIGHTS, ModelFolder
from hchunk.runs.claim import claimed
from hchunk.runs.folder import RunFolder
from hchunk.runs.identity import Identity
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.results import finished_results, write_results
from hchunk.runs.train import settle_setup
from hchunk.support.progress import Advance
from hchunk.sweeps.points import SweepPoint, model_keys
from hchunk.tokenizers import load_tokenizer
from hchunk.training.checkpoint import checkpoints, prune
from hchunk.training.loop import train_arms
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.world import World, joined

# After a sweep is killed, its workers may hold their runs' locks while they save their last step.
LOCK_WAIT_SECONDS = 120


@dataclass(frozen=True)
class ArmJob:
    point: SweepPoint
    arm: str | None  # None where no arm is left to train, as when a run has only lost its results
    shared: dict[str, ModelFolder]  # for each arm that another point has trained, its model

    def __str__(self) -> str:
        return self.point.folder.name + (f"/{self.arm}" if self.arm else "")


def work(job: ArmJob, device: str, _: Advance) -> None:
    """Do a job, in a worker."""
    point, world, run = job.point, World(pick_device(device)), job.point.run
    point.plugins.install()
    plan = make_plan(point.config, run.path.parent)
    if plan.corpus.hash != point.texts.whole:
        raise HchunkError("The corpus has changed since the sweep began.")
    with joined(world, None), claimed(run, plan, LOCK_WAIT_SECONDS):
        if run.is_finished:
            finished_results(plan, run, world.device)
            return
        setup = settle_setup(plan, run, world, point.begun)
        for name, original in job.shared.items():
            _copy_model(original, run.model(name), plan.arms[name].model)
        with setup.applied():
            if job.arm and not run.model(job.arm).exists:
                train_arms([plan.arms[job.arm]], run.path, world, setup)
            for model in run.models():  # The ranking then needs no GPU.
                validation_tally(model, plan.corpus.unseen["validation"].windows, world.device)
            if len(run.models()) == len(plan.arms):
                write_results(_without_test(plan), run, world.device, setup)


def _copy_model(original: ModelFolder, copy: ModelFolder, model: LanguageModel) -> None:
    """Copy another point's model. Its weights can be a hard link, since no model's file is ever changed in place."""
    source, target = original.path, copy.path
    original.check()  # The copy gets new checksums, which would hide any damage to the original.
    if model.arm.tokenizer and load_tokenizer(source / TOKENIZER).pieces != model.bpe.pieces:
        raise HchunkError(f"{source}: its tokenizer's source has changed since. Restore it, or choose another --out.")
    target.mkdir(exist_ok=True)
    for file, new in ((source / METRICS, target / METRICS), (history_file(source), history_file(target))):
        if file.exists():
            shutil.copyfile(file, new)
    (target / WEIGHTS).unlink(missing_ok=True)
    try:
        os.link(source / WEIGHTS, target / WEIGHTS)
    except OSError:
        shutil.copyfile(source / WEIGHTS, target / WEIGHTS)
    # The other files are this run's own: the arm's `training` overrides, and a byte model's reference tokenizer.
    copy.save_all_but_weights(model, original.origin(), in_run=True)
    prune(target)


@dataclass(frozen=True)
class _CorpusWithoutTest(Corpus):
    """A corpus without its test split. It keeps the whole corpus's hash, which is part of the run's identity."""

    whole_hash: str

    @property
    def hash(self) -> str:
        return self.whole_hash


def _without_test(plan: Plan) -> Plan:
    parts: dict[str, Any] = {field.name: getattr(plan.corpus, field.name) for field in fields(Corpus)} | {"test": None}
    parts["unseen"] = {"validation": plan.corpus.unseen["validation"]}
    return replace(plan, corpus=_CorpusWithoutTest(**parts, whole_hash=plan.corpus.hash))


class Schedule:
    """Hands out the jobs of a sweep. A point has one job at a time."""

    def __init__(self, points: list[SweepPoint], runs: dict[RunFolder, Identity]) -> None:
        """`runs` has the identity of each run that the sweep's folder holds."""
        self._keys = {point: model_keys(point.identity) for point in points}
        self._waiting = [
            point
            for point in points
            if not point.run.is_finished or self._missing(point) or point.run.needs_rebuilding()
        ]
        stored = {run.model(arm): key for run, known in runs.items() for arm, key in model_keys(known).items()}
        self._trained = {key: model for model, key in stored.items() if model.exists and not model.config().accepted}
        # A model that has checkpoints must resume in the point that holds them.
        self._begun = {
            key: point
            for point in self._waiting
            for arm, key in self._keys[point].items()
            if checkpoints(point.folder / arm)
        }
        self._running: dict[SweepPoint, str | None] = {}  # the key of the model that each point is training
        self._failed: dict[
            SweepPoint | str, str
        ] = {}  # errors, by the model's key, or by the point if it failed after training

    @property
    def finished(self) -> int:
        return len(self._keys) - len(self._waiting)

    @property
    def total(self) -> int:
        return len(self._keys)

    def next(self) -> ArmJob | None:
        """Return the next job, or None if every remaining point has failed or is waiting for a running job."""
        for point in self._waiting:
            if point in self._running or point in self._failed:
                continue
            keys = {arm: self._keys[point][arm] for arm in self._missing(point)}
            shared = {arm: self._trained[key] for arm, key in keys.items() if key in self._trained}
            trainable = (arm for arm, key in keys.items() if arm not in shared and self._may_train(point, key))
            if (arm := next(trainable, None)) or len(shared) == len(keys):
                return ArmJob(point, arm, shared)
        return None

    def begin(self, job: ArmJob) -> None:
        self._running[job.point] = job.arm and self._keys[job.point][job.arm]

    def end(self, job: ArmJob, error: str | None) -> None:
        key = self._running.pop(job.point)
        if trained := job.arm and job.point.run.model(job.arm).exists:
            self._trained[str(key)] = job.point.run.model(str(job.arm))
        if error and key and not trained:
            self._failed[key] = f"{job.arm}: {error.removeprefix(f'{job.arm}: ')}"
        elif error:
            self._failed[job.point] = error
        elif job.point.run.is_finished:
            self._waiting.remove(job.point)

    def is_waiting(self, point: SweepPoint) -> bool:
        return point in self._waiting

    def errors(self, point: SweepPoint) -> list[str]:
        return [self._failed[key] for key in (point, *self._keys[point].values()) if key in self._failed]

    def _missing(self, point: SweepPoint) -> list[str]:
        return [arm for arm in point.config.arms if not point.run.model(arm).exists]

    def _may_train(self, point: SweepPoint, key: str) -> bool:
        home = self._begun.get(key, point)
        return key not in self._failed and key not in self._running.values() and (home is point or home in self._failed)
