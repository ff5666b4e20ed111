"""A sweep's jobs, and the schedule that decides which comes next.

A job trains one arm of a point, beside the jobs of its other arms, and the last of them finishes the point. Points that
agree on an arm share its model: one of them trains it, and the others copy it.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from hchunk.boundaries.history import history_file
from hchunk.data.corpus.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.evaluation.scored_models import validation_tally
from hchunk.model.devices import pick_device
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import TOKENIZER, WEIGHTS, ModelFolder
from hchunk.runs.claim import RECORDS, begin, holding
from hchunk.runs.folder import UNFINISHED, RunFolder
from hchunk.runs.identity import Identity
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.results import finished_results, write_results
from hchunk.support.progress import Advance, only_news
from hchunk.sweeps.points import SweepPoint, model_keys
from hchunk.tokenizers import load_tokenizer
from hchunk.training.checkpoint import checkpoints, prune
from hchunk.training.loop import train_arms
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.paths.choice import choose_setup
from hchunk.training.paths.setup import Setup
from hchunk.training.world import World, joined

# A job waits while another writes their point's results, or while a killed sweep's worker saves its last step.
LOCK_WAIT_SECONDS = 300


@dataclass(frozen=True)
class ArmJob:
    point: SweepPoint
    arm: str | None  # None where no arm is left to train, as when a run has only lost its results
    shared: dict[str, ModelFolder]  # for each arm that another point has trained, its model
    seconds: float = 0  # an estimate, or any figure in proportion to one

    def __str__(self) -> str:
        return self.point.folder.name + (f"/{self.arm}" if self.arm else "")


class Training(NamedTuple):
    """One model of a sweep, whether it is trained already or not."""

    budget: float
    arm: str
    weight: float  # as `ArmJob.seconds`
    folder: Path | None = None  # None if its round is not planned yet
    is_over: bool = False  # It is trained, or it has failed.
    is_compiled: bool = False  # An earlier round will have had its shapes.


def work(job: ArmJob, device: str, _: Advance) -> None:
    """Do a job, in a worker."""
    point, world, run = job.point, World(pick_device(device)), job.point.run
    point.plugins.install()
    with only_news():
        plan = make_plan(point.config, run.path.parent)
    if plan.corpus.hash != point.texts.whole:
        raise HchunkError("The corpus has changed since the sweep began.")
    with joined(world, None), holding(run, [job.arm] if job.arm else plan.arms, LOCK_WAIT_SECONDS):
        with holding(run, [RECORDS], LOCK_WAIT_SECONDS):
            begin(run, plan)
            if run.is_finished:
                finished_results(plan, run, world.device)
                return
            for name, original in job.shared.items():
                if not run.model(name).exists:
                    _copy_model(original, run.model(name), plan.arms[name].model)
            begun = run.setup() or point.begun
        setup = _shared_setup(job, plan, world, begun)
        with setup.applied():
            if job.arm and not run.model(job.arm).exists:
                train_arms([plan.arms[job.arm]], run.path, world, setup)
            for model in run.models():  # The ranking then needs no GPU.
                validation_tally(model, plan.corpus.unseen["validation"].windows, world.device)
            with holding(run, [RECORDS], LOCK_WAIT_SECONDS):
                if run.is_unfinished and len(run.models()) == len(plan.arms):
                    write_results(_without_test(plan), run, world.device, setup)
                    (run.path / UNFINISHED).unlink()


def _shared_setup(job: ArmJob, plan: Plan, world: World, begun: Setup | None) -> Setup:
    """Choose a setup that works for all of the point's arms, in the precision that the first of its jobs chose."""
    # Each job checks its own arm first. The arms then compile side by side, and each finds the others' checks cached.
    run, arms = job.point.run, sorted(plan.arms.values(), key=lambda arm: arm.name != job.arm)
    setup = choose_setup(arms, world, begun)
    with holding(run, [RECORDS], LOCK_WAIT_SECONDS):
        if not ((first := run.recorded_setup()) and first.device_type == setup.device_type):
            run.mark_unfinished(plan.identity, first := setup)
        elif first.precision == setup.precision and not run.has_begun:  # The record may be a failed attempt's.
            run.mark_unfinished(plan.identity, setup)
    return setup if setup.precision == first.precision else choose_setup(arms, world, first)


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
    """Hands out the jobs of a sweep, longest first."""

    def __init__(
        self,
        points: list[SweepPoint],
        runs: dict[RunFolder, Identity],
        seconds: Callable[[SweepPoint, str], float] = lambda point, _: point.config.flops,
    ) -> None:
        """`runs` has the identity of each run that the sweep's folder holds. `seconds` estimates an arm's time."""
        self.points, self._seconds = points, seconds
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
        arms = [(point, arm, seconds(point, arm)) for point in self._waiting for arm in point.config.arms]
        self._queue = sorted(arms, key=lambda entry: -entry[2])
        self._running: dict[tuple[SweepPoint, str | None], str | None] = {}  # the key of each job's model
        # Errors are kept by the model's key, or by the point if it failed after training.
        self._failed: dict[SweepPoint | str, str] = {}

    @property
    def finished(self) -> int:
        return len(self._keys) - len(self._waiting)

    @property
    def total(self) -> int:
        return len(self._keys)

    @property
    def failed(self) -> int:
        return sum(bool(self.errors(point)) for point in self._waiting)

    def trainings(self) -> list[list[list[Training]]]:
        """Give the models as the only round of the only search. See `Rounds.trainings`."""
        return [[self.models()]]

    def models(self) -> list[Training]:
        """List every model once, though several points may share it."""
        found, active = dict[str, Training](), set(self._waiting) - self._failed.keys()
        for point, keys in self._keys.items():
            for arm, key in keys.items():
                if key not in found or (point, arm) in self._running:
                    is_over = key in self._trained or key in self._failed or point not in active
                    weight = self._seconds(point, arm)
                    found[key] = Training(point.config.flops, arm, weight, point.folder / arm, is_over)
        return list(found.values())

    @property
    def is_over(self) -> bool:
        """Whether every point has finished or failed."""
        return not (self._running or self.next())

    def next(self) -> ArmJob | None:
        """Return the next job, or None if every remaining point has failed or is waiting for a running job."""
        for point, arm, seconds in self._queue:
            if point in self._failed:
                continue
            keys = {name: self._keys[point][name] for name in self._missing(point)}
            shared = {name: self._trained[key] for name, key in keys.items() if key in self._trained}
            if arm in keys and arm not in shared and self._may_train(point, keys[arm]):
                return ArmJob(point, arm, shared, seconds)
            if len(shared) == len(keys) and not self._is_running(point):
                return ArmJob(point, None, shared, seconds)
        return None

    def begin(self, job: ArmJob) -> None:
        self._running[job.point, job.arm] = job.arm and self._keys[job.point][job.arm]

    def end(self, job: ArmJob, error: str | None) -> None:
        point, key = job.point, self._running.pop((job.point, job.arm))
        if trained := job.arm and point.run.model(job.arm).exists:
            self._trained[str(key)] = point.run.model(str(job.arm))
        if error and key and not trained:
            self._failed[key] = f"{job.arm}: {error.removeprefix(f'{job.arm}: ')}"
        elif error:
            self._failed[point] = error
        elif point.run.is_finished and not self._is_running(point) and point not in self._failed:
            self._waiting.remove(point)
            self._queue = [entry for entry in self._queue if entry[0] is not point]

    def is_waiting(self, point: SweepPoint) -> bool:
        return point in self._waiting

    def errors(self, point: SweepPoint) -> list[str]:
        return [self._failed[key] for key in (point, *self._keys[point].values()) if key in self._failed]

    def _is_running(self, point: SweepPoint) -> bool:
        return any(point is other for other, _ in self._running)

    def _missing(self, point: SweepPoint) -> list[str]:
        return [arm for arm in point.config.arms if not point.run.model(arm).exists]

    def _may_train(self, point: SweepPoint, key: str) -> bool:
        home = self._begun.get(key, point)
        return key not in self._failed and key not in self._running.values() and (home is point or home in self._failed)
