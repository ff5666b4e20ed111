"""Trains one arm until it has spent its FLOPs."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hchunk.data.windows import batched
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import tally
from hchunk.models.folder import save_model
from hchunk.training.checkpoint import CHECKPOINT, Progress, load_checkpoint, save_checkpoint
from hchunk.training.learner import Learner, explaining_failures
from hchunk.training.metrics import Row, recording
from hchunk.training.optimizer import schedule
from hchunk.training.planning import Plan

log = logging.getLogger("hchunk")


def train_arm(plan: Plan, name: str, folder: Path) -> None:
    """Leaves a model folder. It carries on from the folder's checkpoint, if there is one."""
    config, checkpoint = plan.config, folder / CHECKPOINT
    folder.mkdir(exist_ok=True)
    with explaining_failures(name):
        learner = Learner(config, config.arms[name], plan.arms[name].reader.bpe)
        progress = Progress(plan.arms[name].flops_per_byte)
        if checkpoint.exists():
            progress = load_checkpoint(checkpoint, learner.reader.network, learner.optimizers)
            log.info("Resuming %s after step %d", name, progress.steps)
        with recording(folder, progress.steps) as record:
            for row in _steps(plan, name, learner, progress):
                record(row)
                if row.step % config.checkpoint_every == 0:
                    save_checkpoint(checkpoint, learner.reader.network, learner.optimizers, progress)
                state = (
                    f"step {row.step}, {row.train_bits_per_byte:.3f} bits a byte, {row.bytes_per_unit:.2f} bytes a unit"
                )
                log.info(state, extra={"task": f"training {name}", "done": row.flops / config.flops})
    origin = plan.origin(progress.flops, progress.steps, progress.bytes, progress.seconds)
    save_model(folder, learner.reader, origin)
    checkpoint.unlink(missing_ok=True)


def _steps(plan: Plan, name: str, learner: Learner, progress: Progress) -> Iterator[Row]:
    config, points = plan.config, plan.config.curve.points
    batches = _batches(plan, name, progress)
    if windows := next(batches, []):
        learner.rehearse(learner.encode(windows))
    while windows:
        size, batch, before = sum(map(len, windows)), learner.encode(windows), progress.flops
        scale = schedule((before + size * progress.flops_per_byte / 2) / config.flops, learner.settings)
        started = time.perf_counter()
        bits, levels = learner.step(batch, scale)
        seconds = time.perf_counter() - started
        if not math.isfinite(bits):
            raise HchunkError(
                f"{name}: the loss is not finite at step {progress.steps + 1}. "
                "Lower training.muon_lr and training.adamw_lr."
            )
        progress.add(len(windows), size, learner.reader.network.training_flops(levels), seconds)

        windows, validation = next(batches, []), None
        if not windows or before * points // config.flops < min(progress.flops * points // config.flops, points - 1):
            with torch.compiler.set_stance("force_eager"):
                validation = tally(learner.reader, plan.curve).bits_per_byte
        rate = size / int(levels[-1].sum())
        yield Row(
            progress.steps, progress.flops, progress.bytes, progress.seconds, scale, bits / size, rate, validation
        )


def _batches(plan: Plan, name: str, progress: Progress) -> Iterator[list[bytes]]:
    """Whole batches while `progress` allows, then as many windows as end nearest the budget."""
    while True:
        for windows in batched(plan.corpus.train.shuffled(plan.config.seed, progress.windows), plan.batch_bytes(name)):
            sizes = np.array([len(window) for window in windows])
            middles = (sizes.cumsum() - sizes / 2) * progress.flops_per_byte
            affordable = np.searchsorted(middles, plan.config.flops - progress.flops)
            if not affordable:
                return
            yield windows[:affordable]
            if affordable < len(windows):  # Should the budget allow more after all, no window may be skipped.
                break
