"""Measures how fast an arm would train and score here, and how much memory it would take, in about a second."""

import logging
import resource
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

from hchunk.config import ArmConfig
from hchunk.config.layout import Layout, blocks
from hchunk.data.cache import Metadata
from hchunk.data.corpus.token_ids import Encoded
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import tally
from hchunk.model.devices import explaining_failures
from hchunk.model.sequences import pack
from hchunk.model.storage.folder import LanguageModel
from hchunk.support.workers import batched
from hchunk.training.arm import ArmPlan
from hchunk.training.loop import LESS_MEMORY, REFERENCE_PATH
from hchunk.training.memory import PEAK_OVER_SAVED, for_weights, saved_bytes
from hchunk.training.paths.selection import conditions_of
from hchunk.training.paths.setup import Setup
from hchunk.training.timing import held_model, repeat, timed_step
from hchunk.training.trainer import NotFinite, Trainer, first_micro_batch
from hchunk.training.world import World

log = logging.getLogger("hchunk")

SECONDS = 0.6  # of timed steps
# A timing is reused for this long, so that a plan and the run that follows it agree.
SECONDS_REMEMBERED = 3600
SCORED_BYTES = 2**16
MIN_STEP_BYTES = 512


class Limit(NamedTuple):
    """The largest model and step that are timed as they are."""

    parameters: float
    flops: float


LIMITS = {"cpu": Limit(1e7, 5e9), "mps": Limit(1e8, 1e11), "cuda": Limit(3e8, 2e13)}


class Speed(NamedTuple):
    flops_per_second: float
    bytes_scored_per_second: float
    peak_memory: int  # in bytes: of the whole process on a CPU, and of tensors on a GPU
    seconds_to_start: float  # building the model, and compiling if the setup does
    scaled_down: bool  # whether a smaller model stood in


def measure(arm: ArmPlan, world: World, setup: Setup) -> Speed:
    """Raises `HchunkError` if the arm cannot take a step."""
    cache, settings = arm.corpus.cache, arm.settings
    inputs = [conditions_of(world.device), setup.model_dump(), arm.corpus.train.hash, arm.run.context]
    inputs += [arm.model.arm.model_dump(mode="json"), settings.model_dump()]

    def build(_: Path) -> Metadata:
        log.info("Timing %s", arm.name)
        with setup.applied(), explaining_failures(arm.name, LESS_MEMORY, REFERENCE_PATH), torch.random.fork_rng([]):
            try:
                return {"at": time.time(), "speed": _measure(arm, world, setup)}
            except NotFinite as error:
                raise HchunkError(f"{arm.name}: its {error} is not finite within a few steps.") from None

    if (known := cache.find("timing", inputs)) and time.time() - known.facts["at"] > SECONDS_REMEMBERED:
        cache.forget("timing", inputs)
    return Speed(*cache.get("timing", inputs, build).facts["speed"])


def _measure(arm: ArmPlan, world: World, setup: Setup) -> Speed:
    limit, started, before = LIMITS[world.device.type], time.perf_counter(), _process_memory()
    timed = _stand_in(arm, limit)
    step_bytes = min(arm.batch_bytes, max(MIN_STEP_BYTES, int(limit.flops / timed.flops_per_byte)))
    texts = next(batched((text[:step_bytes] for text in arm.corpus.sample), max(SCORED_BYTES, 4 * step_bytes)))
    windows = list(map(Encoded, map(len, texts), timed.model.tokenizer.encode(texts)))
    batches = batched(cycle(windows), step_bytes, lambda window: window.size)

    trainer = Trainer(held_model(timed), arm.settings, world, setup)
    trainer.rehearse(next(batches))
    seconds_to_start = time.perf_counter() - started
    steps = repeat(partial(timed_step, trainer, batches), SECONDS)
    seconds = sum(step.seconds for step in steps)
    if step_bytes < arm.batch_bytes:  # The optimiser's time does not grow with the batch.
        updating = min(len(steps) * _seconds_to_update(trainer), 0.9 * seconds)
        seconds -= updating * (1 - step_bytes / arm.batch_bytes)

    window = max(windows, key=lambda window: window.size)
    saved = saved_bytes(partial(trainer.eager_pass, window, 1))
    logits = min(saved, 4 * arm.model.tokenizer.vocab_size * len(window.ids))  # The stand-in has as many.
    saved_a_byte = (
        logits + (saved - logits) * _activations(arm.model.arm) / _activations(timed.model.arm)
    ) / window.size
    activations = saved_a_byte * first_micro_batch(arm.settings, world) * arm.run.context
    tensors = for_weights(arm.model.network, world) + PEAK_OVER_SAVED * activations

    scored, started = next(batched(iter(texts), min(SCORED_BYTES, 4 * step_bytes))), time.perf_counter()
    trainer.model.network.eval()
    with torch.compiler.set_stance("force_eager"):
        tally(trainer.model, scored)
    return Speed(
        flops_per_second=sum(step.outcome.flops for step in steps) / seconds,
        bytes_scored_per_second=sum(map(len, scored))
        / (time.perf_counter() - started)
        * timed.flops_per_byte
        / arm.flops_per_byte,
        peak_memory=round(tensors + (before if world.device.type == "cpu" else 0)),
        seconds_to_start=seconds_to_start,
        scaled_down=timed is not arm,
    )


def _stand_in(arm: ArmPlan, limit: Limit) -> ArmPlan:
    """The arm itself if it is within the limit. Else it is made shallower, and then narrower, until it is."""
    ids = pack(arm.model.tokenizer.encode(arm.corpus.sample[:1]))

    def flops(model: LanguageModel) -> int:
        return model.network.training_flops(model.network.expected_levels(ids))

    plan = arm
    while plan.model.sizes().parameters > limit.parameters or plan.flops_per_byte * MIN_STEP_BYTES > limit.flops:
        if (smaller := _smaller(plan.model.arm)) == plan.model.arm:
            break
        model = LanguageModel.build(smaller, arm.model.bpe, arm.run.context, "meta")
        plan = replace(arm, model=model, flops_per_byte=arm.flops_per_byte * flops(model) / flops(arm.model))
    return plan


def _smaller(arm: ArmConfig) -> ArmConfig:
    one_of_each = Layout(tuple("".join(f"{b}1" for b in dict.fromkeys(blocks(stack))) for stack in arm.layout.stacks))
    if one_of_each != arm.layout:
        return arm.model_copy(update={"layout": one_of_each, "start_from": None})
    halved = {"width": [max(8, width // 16 * 8) for width in arm.width], "ngram_rows": max(1, arm.ngram_rows // 2)}
    return arm.model_copy(update=halved | {"heads": None, "mlp_width": None, "start_from": None})


def _activations(arm: ArmConfig) -> float:
    """In proportion to what the blocks save for the backward pass: their widths, over the positions at their level."""
    stacks = zip(arm.layout.stacks, arm.layout.levels, strict=True)
    return sum(len(blocks(stack)) * arm.width[level] / arm.stage_rate**level for stack, level in stacks)


def _seconds_to_update(trainer: Trainer) -> float:
    started = time.perf_counter()
    trainer.updates(torch.tensor([0.0, 1.0]))
    trainer.wait()
    return time.perf_counter() - started


def _process_memory() -> int:
    """The most that this process has held so far. Linux counts it in KiB, and macOS in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
