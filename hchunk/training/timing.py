"""The one timer, for any call and for the training steps of an untrained arm. `plan`, `study` and `bench` use it."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from hchunk.data.corpus.token_ids import Encoded
from hchunk.model.chunkers.control import MAX_GAIN, Controller
from hchunk.model.chunkers.entropy import Entropy
from hchunk.model.chunkers.router import Learned
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.training.arm import ArmPlan
from hchunk.training.paths.graphs import GraphRecorder
from hchunk.training.paths.setup import Setup
from hchunk.training.trainer import Trainer
from hchunk.training.world import World

MIN_CALLS = 3
MEDIAN_SECONDS = 0.3  # How long a call is repeated for its median.
# Larger than any GPU's cache, so that writing it leaves a call's inputs out of the cache, as they are in a real step.
GPU_CACHE_BYTES = 2**28
SCHEDULE = 0.01  # The share of the peak learning rate that timed steps take.
NGRAM_SAMPLE_BYTES = 2**17  # A lookup does the same work whichever n-grams a table has, so little text will do.
THRESHOLD_SAMPLE = 2**12  # The positions from which a chunker's threshold is set.

Value = TypeVar("Value")


def timed(call: Callable[[], Value], device: torch.device) -> tuple[float, Value]:
    """Return the seconds until `device` has finished the work of `call`, and the call's result."""
    if device.type == "cuda":  # Waiting for the GPU on the host takes as long as a small kernel does.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(torch.cuda.current_stream(device))
        value = call()
        end.record(torch.cuda.current_stream(device))
        end.synchronize()
        return start.elapsed_time(end) / 1000, value
    started, value = time.perf_counter(), call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - started, value


def repeat(call: Callable[[], Value], seconds: float) -> list[Value]:
    """Repeat `call` for that many seconds, and at least MIN_CALLS times. Return its results."""
    deadline, values = time.perf_counter() + seconds, list[Value]()
    while len(values) < MIN_CALLS or time.perf_counter() < deadline:
        values.append(call())
    return values


def median_seconds(
    call: Callable[[], object], device: torch.device, *, graph: bool = True, seconds: float = 0
) -> float:
    """Warm `call` up, repeat it for at least `seconds`, and return its median time.

    On a GPU, `graph` replays the call as a CUDA graph, so that the time excludes launching its kernels.
    """
    if device.type == "cuda" and graph:
        recorder = GraphRecorder()
        with recorder.warming_up():
            call()
        with recorder.capturing() as captured:
            call()
        call = captured.replay

    def once() -> float:
        if device.type == "cuda":
            torch.zeros(GPU_CACHE_BYTES, dtype=torch.uint8, device=device)
        return timed(call, device)[0]

    call()
    return statistics.median(repeat(once, max(MEDIAN_SECONDS, seconds)))


class StepTotals(NamedTuple):
    """Sums over some timed training steps."""

    steps: int
    seconds: float
    bytes: int
    units: int  # at the innermost level
    flops: int
    redone: int


class StepTimer:
    """Builds an arm, warms it up, and times its steps on `batches` as they would be in the middle of its run."""

    def __init__(self, arm: ArmPlan, world: World, setup: Setup, batches: Iterator[list[Encoded]]) -> None:
        def start() -> Trainer:
            trainer = Trainer(model_at_target_rate(arm), arm.settings, world, setup)
            trainer.warm_up(next(batches))
            return trainer

        self.batches, self.device = batches, world.device
        self.seconds_to_start, self.trainer = timed(start, self.device)
        self.upcoming = next(batches)

    def step(self) -> StepTotals:
        """Time one step. As in a run, it packs the next step's windows. Reading them is not counted."""
        windows, self.upcoming, redone = self.upcoming, next(self.batches), self.trainer.redone
        seconds, outcome = timed(lambda: self.trainer.step(windows, SCHEDULE, None, lambda: self.upcoming), self.device)
        size = sum(window.size for window in windows)
        return StepTotals(1, seconds, size, outcome.positions[-1], outcome.flops, self.trainer.redone - redone)

    def steps(self, seconds: float) -> StepTotals:
        """Time steps for that many seconds."""
        return StepTotals._make(map(sum, zip(*repeat(self.step, seconds), strict=True)))

    def update(self) -> None:
        """Run the optimisers alone, at a learning rate of 0, so that their share of a step can be timed."""
        self.trainer.updates(torch.tensor([0.0, 1.0]))


@torch.no_grad()
def model_at_target_rate(plan: ArmPlan) -> LanguageModel:
    """Build an untrained model whose chunkers already start chunks at their target rate.

    An untrained router is far off that rate for a hundred steps. So each gets a controller, whose threshold starts at
    the right quantile of its scores.
    """
    model = plan.initial_model(NGRAM_SAMPLE_BYTES)
    network, ids = model.network, pack(model.alphabet.encode(plan.corpus.sample))[:THRESHOLD_SAMPLE]
    for level, stage in enumerate(list(network.stages())):
        if not isinstance(chunker := stage.chunker, Learned | Entropy):
            continue
        # A new model's scores take few values, and no threshold between those might give the rate.
        for weight in (chunker if isinstance(chunker, Entropy) else stage.encoder).parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
        controller = chunker.controller = chunker.controller or Controller(chunker.rate)
        controller.least_gain = MAX_GAIN  # At the timed steps' low learning rate, it would lag behind the scores.
        chunks = network.route(ids)[level]
        scores = chunks.scores[:, 0] if isinstance(chunker, Entropy) else chunks.scores.logit(1e-6)
        controller.threshold.copy_(scores.quantile(1 - 1 / chunker.rate))
    network.built_shapes = network.shapes()  # The CPU's kernels would take a new controller for a user's change.
    return model
