"""One piece of a sweep's work: train one arm of a point, and finish the point if that was its last.

Decides which job of a sweep comes next.
"""

import os
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from hchunk.boundaries.history import history_file
from hchunk.data.corpus.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.evaluation.scored_models import cache_scores, cached_scores
from hchunk.evaluation.scoring import tally
from hchunk.model.devices import pick_device
from hchunk.model.storage.checksums import TOKENIZER, WEIGHTS
from hchunk.model.storage.folder import (
    check_files,
    is_model,
    load_model,
    read_model_config,
    read_origin,
    save_beside_weights,
)
from hchunk.runs.claim import claimed
from hchunk.runs.damage import needs_rebuilding
from hchunk.runs.folder import identity, is_finished
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.results import finished_results, write_results
from hchunk.runs.train import settle_setup
from hchunk.support.workers import Advance
from hchunk.sweeps.points import Point, model_keys
from hchunk.tokenizers import load_tokenizer
from hchunk.training.checkpoint import checkpoints, prune
from hchunk.training.loop import train_arms
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.world import World, joined

# The run of a sweep that was killed may still be saving its last step.
SECONDS_FOR_A_LOCK = 120


@dataclass(frozen=True)
class ArmJob:
    point: Point
    arm: str | None  # None where no arm is left to train, as when a run has only lost its results
    lenders: dict[str, Path]  # for each arm that another point has trained, its model

    def __str__(self) -> str:
        return self.point.folder.name + (f"/{self.arm}" if self.arm else "")


def work(job: ArmJob, device: str, _: Advance) -> None:
    point, world = job.point, World(pick_device(device))
    config, out = point.config, point.folder
    point.plugins.install()
    plan = make_plan(config, out.parent)
    if plan.corpus.hash != point.texts.whole:
        raise HchunkError("The corpus has changed since the sweep began.")
    with joined(world, None), claimed(out, plan, SECONDS_FOR_A_LOCK):
        if is_finished(out):
            finished_results(plan, out, world.device)
            return
        setup = settle_setup(plan, out, world, point.begun)
        for name, lender in job.lenders.items():
            _borrow(plan, name, lender, out / name)
        with setup.applied():
            if job.arm and not is_model(out / job.arm):
                train_arms([plan.arms[job.arm]], out, world, setup)
            trained = [out / name for name in plan.arms if is_model(out / name)]
            for folder in trained:
                _score(plan, folder, world.device)
            if len(trained) == len(plan.arms):
                write_results(_without_test(plan), out, world.device, setup)


def _score(plan: Plan, folder: Path, device: torch.device) -> None:
    if not cached_scores(folder, windows := plan.corpus.unseen["validation"].windows):
        cache_scores(folder, windows, tally(load_model(folder, device), windows))


def _borrow(plan: Plan, name: str, lender: Path, folder: Path) -> None:
    """Copy another point's model. Its weights can be a hard link, since no model's file is ever changed in place."""
    model = plan.arms[name].model
    check_files(lender)  # The copy gets checksums of its own.
    if model.arm.tokenizer and load_tokenizer(lender / TOKENIZER).pieces != model.bpe.pieces:
        raise HchunkError(f"{lender}: its tokenizer's source has changed since. Restore it, or choose another --out.")
    folder.mkdir(exist_ok=True)
    for file, copy in ((lender / METRICS, folder / METRICS), (history_file(lender), history_file(folder))):
        if file.exists():
            shutil.copyfile(file, copy)
    (folder / WEIGHTS).unlink(missing_ok=True)
    try:
        os.link(lender / WEIGHTS, folder / WEIGHTS)
    except OSError:
        shutil.copyfile(lender / WEIGHTS, folder / WEIGHTS)
    # The copy has this run's own arm, whose `training` lies on top of the run's, and a byte model this run's reference.
    save_beside_weights(folder, model, read_origin(lender), in_run=True)
    prune(folder)
    if score := cached_scores(lender, windows := plan.corpus.unseen["validation"].windows):
        cache_scores(folder, windows, score)


@dataclass(frozen=True)
class _Untested(Corpus):
    """A corpus without its test split, but with the hash of the whole, by which the run knows it."""

    whole_hash: str

    @property
    def hash(self) -> str:
        return self.whole_hash


def _without_test(plan: Plan) -> Plan:
    parts: dict[str, Any] = {field.name: getattr(plan.corpus, field.name) for field in fields(Corpus)} | {"test": None}
    parts["unseen"] = {"validation": plan.corpus.unseen["validation"]}
    return replace(plan, corpus=_Untested(**parts, whole_hash=plan.corpus.hash))


def _may_lend(folder: Path) -> bool:
    return is_model(folder) and not read_model_config(folder).accepted


class Schedule:
    """A model that several points share is trained by one of them. A point has one job at a time."""

    def __init__(self, points: list[Point], runs: dict[Path, dict[str, Any]]) -> None:
        """`runs` has the `identity` of each run that the sweep's folder holds."""
        self._keys = {point: model_keys(identity(point.config, point.texts.whole)) for point in points}
        self._waiting = [
            point
            for point in points
            if not is_finished(point.folder) or self._missing(point) or needs_rebuilding(point.folder)
        ]
        stored = {run / arm: key for run, known in runs.items() for arm, key in model_keys(known).items()}
        self._trained = {key: folder for folder, key in stored.items() if _may_lend(folder)}
        # A model that was begun goes on in the folder that has its checkpoints.
        self._begun = {
            key: point
            for point in self._waiting
            for arm, key in self._keys[point].items()
            if checkpoints(point.folder / arm)
        }
        self._running: dict[Point, str | None] = {}  # with the model that each is training
        self._failed: dict[Point | str, str] = {}  # the error of a model, or of a point's finishing

    @property
    def finished(self) -> int:
        return len(self._keys) - len(self._waiting)

    @property
    def total(self) -> int:
        return len(self._keys)

    def next(self) -> ArmJob | None:
        """None while all that is left waits for a running job, or cannot be done."""
        for point in self._waiting:
            if point in self._running or point in self._failed:
                continue
            keys = {arm: self._keys[point][arm] for arm in self._missing(point)}
            lenders = {arm: self._trained[key] for arm, key in keys.items() if key in self._trained}
            trainable = (arm for arm, key in keys.items() if arm not in lenders and self._may_train(point, key))
            if (arm := next(trainable, None)) or len(lenders) == len(keys):
                return ArmJob(point, arm, lenders)
        return None

    def begin(self, job: ArmJob) -> None:
        self._running[job.point] = job.arm and self._keys[job.point][job.arm]

    def end(self, job: ArmJob, error: str | None) -> None:
        key = self._running.pop(job.point)
        if trained := job.arm and is_model(job.point.folder / job.arm):
            self._trained[str(key)] = job.point.folder / str(job.arm)
        if error and key and not trained:
            self._failed[key] = f"{job.arm}: {error.removeprefix(f'{job.arm}: ')}"
        elif error:
            self._failed[job.point] = error
        elif is_finished(job.point.folder):
            self._waiting.remove(job.point)

    def is_waiting(self, point: Point) -> bool:
        return point in self._waiting

    def errors(self, point: Point) -> list[str]:
        return [self._failed[key] for key in (point, *self._keys[point].values()) if key in self._failed]

    def _missing(self, point: Point) -> list[str]:
        return [arm for arm in point.config.arms if not is_model(point.folder / arm)]

    def _may_train(self, point: Point, key: str) -> bool:
        home = self._begun.get(key, point)
        return key not in self._failed and key not in self._running.values() and (home is point or home in self._failed)
