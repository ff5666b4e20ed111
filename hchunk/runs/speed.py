"""Estimates an arm's time and memory on this machine from about a second of steps, for `plan` and `study`."""

import gc
import logging
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

from hchunk.config import ArmConfig
from hchunk.config.layout import blocks
from hchunk.data.cache import Metadata
from hchunk.data.corpus.token_ids import Encoded
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import tally
from hchunk.model.devices import explaining_failures
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.support.workers import batched
from hchunk.training.arm import ArmPlan, shallowest
from hchunk.training.loop import LESS_MEMORY, REFERENCE_PATH
from hchunk.training.memory import PEAK_OVER_SAVED, saved_bytes, weight_bytes
from hchunk.training.paths.choice import conditions_of
from hchunk.training.paths.setup import Setup
from hchunk.training.timing import StepTimer, timed
from hchunk.training.trainer import NotFinite, Trainer, first_micro_batch
from hchunk.training.world import World

log = logging.getLogger("hchunk")

STEP_SECONDS = 0.6  # How long the steps of an arm are timed.
# A timing is reused for this long, so that a plan and the run that follows it agree.
SECONDS_REMEMBERED = 3600
SCORED_BYTES = 2**16
MIN_STEP_BYTES = 512


class SizeLimit(NamedTuple):
    """The largest model and step that are timed as they are."""

    parameters: float
    flops: float


LIMITS = {"cpu": SizeLimit(1e7, 5e9), "mps": SizeLimit(1e8, 1e11), "cuda": SizeLimit(3e8, 2e13)}


class Speed(NamedTuple):
    """How fast one arm runs on this machine, and how much memory it takes."""

    flops_per_second: float
    bytes_scored_per_second: float
    peak_memory: int  # in bytes: of the whole process on a CPU, and of tensors on a GPU
    seconds_to_start: float  # building the model, compiling if the setup does, and warming up the scoring
    scaled_down: bool  # whether a smaller model stood in

    def training_seconds(self, arm: ArmPlan) -> float:
        """Estimate the time of the arm's training steps alone."""
        return arm.run.flops / self.flops_per_second

    def run_seconds(self, arm: ArmPlan, held_out_bytes: int) -> float:
        """Estimate the time to start the arm, train it, and score its curve and then `held_out_bytes` of text."""
        scored = arm.run.curve.points * sum(map(len, arm.curve)) + held_out_bytes
        return self.seconds_to_start + self.training_seconds(arm) + scored / self.bytes_scored_per_second


def measure(arm: ArmPlan, world: World, setup: Setup) -> Speed:
    """Time the arm, or reuse a recent timing from the cache. Raise `HchunkError` if the arm cannot take a step."""
    cache, settings = arm.corpus.cache, arm.settings
    inputs = [conditions_of(world.device), setup.model_dump(), arm.corpus.train.hash, arm.run.context]
    inputs += [arm.model.arm.model_dump(mode="json"), settings.model_dump()]

    def build(_: Path) -> Metadata:
        log.info("Timing %s", arm.name)
        if setup.compiled:
            torch.compiler.reset()  # As in a run. What an earlier timing compiled was laid out for its own sizes.
        with setup.applied(), explaining_failures(arm.name, LESS_MEMORY, REFERENCE_PATH), torch.random.fork_rng([]):
            try:
                return {"at": time.time(), "speed": _measure(arm, world, setup)}
            except NotFinite as error:
                raise HchunkError(f"{arm.name}: its {error} is not finite within a few steps.") from None
            finally:
                _free_memory()

    if (known := cache.find("timing", inputs)) and time.time() - known.facts["at"] > SECONDS_REMEMBERED:
        cache.forget("timing", inputs)
    return Speed(*cache.get("timing", inputs, build).facts["speed"])


def _measure(arm: ArmPlan, world: World, setup: Setup) -> Speed:
    """Time a model and a batch within the device's limit, and scale the figures up to the arm's own."""
    limit, baseline = LIMITS[world.device.type], _process_memory() if world.device.type == "cpu" else 0
    small = _stand_in(arm, limit)
    step_bytes = min(arm.batch_bytes, max(MIN_STEP_BYTES, int(limit.flops / small.flops_per_byte)))
    texts = next(batched((text[:step_bytes] for text in arm.corpus.sample), max(SCORED_BYTES, 4 * step_bytes)))
    windows = list(map(Encoded, map(len, texts), small.model.tokenizer.encode(texts)))

    timer = StepTimer(small, world, setup, batched(cycle(windows), step_bytes, lambda window: window.size))
    totals = timer.steps(STEP_SECONDS)
    seconds = totals.seconds
    if step_bytes < arm.batch_bytes:  # The optimiser's time does not grow with the batch.
        updating = min(totals.steps * timed(timer.update, world.device)[0], 0.9 * seconds)
        seconds -= updating * (1 - step_bytes / arm.batch_bytes)
    tensors = _tensor_bytes(arm, timer.trainer, max(windows, key=lambda window: window.size))

    model, starting = timer.trainer.model, timer.seconds_to_start
    del timer  # Its graphs and its optimisers' state would crowd the scoring.
    model.network.eval().zero_grad()
    _free_memory()
    scored = next(batched(texts, min(SCORED_BYTES, 4 * step_bytes)))
    with torch.compiler.set_stance("force_eager"):
        # The first call also loads and tunes kernels, which a run does only once.
        first, scoring = (timed(lambda: tally(model, scored), world.device)[0] for _ in range(2))
    return Speed(
        flops_per_second=totals.flops / seconds,
        bytes_scored_per_second=sum(map(len, scored)) / scoring * small.flops_per_byte / arm.flops_per_byte,
        peak_memory=round(baseline + tensors),
        seconds_to_start=starting + max(0, first - scoring),
        scaled_down=small is not arm,
    )


def _free_memory() -> None:
    gc.collect()  # A trainer's graphs and weights refer to each other.
    torch.cuda.empty_cache()


def _stand_in(arm: ArmPlan, limit: SizeLimit) -> ArmPlan:
    """Return the arm itself if it is within the limit. Otherwise make it shallower, and then narrower, until it is."""
    ids = pack(arm.model.tokenizer.encode(arm.corpus.sample[:1]))

    def flops(model: LanguageModel) -> int:
        return model.network.training_flops(model.network.expected_levels(ids))

    plan = arm
    while plan.model.sizes().parameters > limit.parameters or plan.flops_per_byte * MIN_STEP_BYTES > limit.flops:
        if (smaller := _smaller(plan.model.arm)) == plan.model.arm:
            break
        model = arm.model.rebuilt("meta", smaller)
        plan = replace(arm, model=model, flops_per_byte=arm.flops_per_byte * flops(model) / flops(arm.model))
    return plan


def _smaller(arm: ArmConfig) -> ArmConfig:
    if (shallow := shallowest(arm)).layout != arm.layout:
        return shallow
    halved = {"width": [max(8, width // 16 * 8) for width in arm.width], "ngram_rows": max(1, arm.ngram_rows // 2)}
    mlp_width = arm.mlp_width and [0 if width == 0 else None for width in arm.mlp_width]
    others = {"heads": None, "mlp_width": mlp_width, "output_rows": arm.output_rows and -(-arm.output_rows // 2)}
    return shallow.model_copy(update=halved | others)


def _tensor_bytes(arm: ArmPlan, trainer: Trainer, window: Encoded) -> float:
    """Estimate the arm's peak memory in tensors, from one pass over `window` by the trainer of its stand-in."""
    saved = saved_bytes(partial(trainer.eager_pass, window, 1))
    with trainer.setup.autocast(), torch.compiler.set_stance("force_eager"):
        in_blocks = saved_bytes(partial(trainer.model.network.body, pack([window.ids]).to(trainer.world.device)))
    in_head = saved - in_blocks  # The stand-in has as many logits.
    for_window = in_head + in_blocks * _activations(arm.model.arm) / _activations(trainer.model.arm)
    activations = for_window / window.size * first_micro_batch(arm.settings, trainer.world) * arm.run.context
    return weight_bytes(arm.model.network, trainer.world) + PEAK_OVER_SAVED * activations


def _activations(arm: ArmConfig) -> float:
    """Return a figure in proportion to what the blocks save for the backward pass: widths times positions."""
    stacks = zip(arm.layout.stacks, arm.layout.levels, strict=True)
    return sum(len(blocks(stack)) * arm.width[level] / arm.stage_rate**level for stack, level in stacks)


def _process_memory() -> int:
    """Return the most bytes that this process has held so far, or 0 on Windows, which lacks `resource`."""
    if sys.platform == "win32":
        return 0
    import resource

    # Linux counts in KiB, and macOS in bytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
