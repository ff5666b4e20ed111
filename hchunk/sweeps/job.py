"""One piece of a sweep's work: train one arm of a point, and finish the point if that was its last."""

import os
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from hchunk.boundaries.history import history_file
from hchunk.data.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.evaluation.cached_scores import cache_scores, cached_scores
from hchunk.evaluation.scoring import tally
from hchunk.model.checksums import TOKENIZER, WEIGHTS
from hchunk.model.devices import pick_device
from hchunk.model.folder import check_files, is_model, load_model, read_origin, save_beside_weights
from hchunk.parallel import Advance
from hchunk.runs.claim import claimed
from hchunk.runs.folder import is_finished
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.results import finished_results, write_results
from hchunk.runs.run import settle_setup
from hchunk.sweeps.points import Point
from hchunk.tokenizers import load_tokenizer
from hchunk.training.checkpoint import prune
from hchunk.training.loop import train_arms
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.world import World, joined

# The run of a sweep that was killed may still be saving its last step.
SECONDS_FOR_A_LOCK = 120


@dataclass(frozen=True)
class Job:
    point: Point
    arm: str | None  # None where no arm is left to train, as when a run has only lost its results
    lenders: dict[str, Path]  # for each arm that another point has trained, its model

    def __str__(self) -> str:
        return self.point.folder.name + (f"/{self.arm}" if self.arm else "")


def work(job: Job, device: str, _: Advance) -> None:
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
