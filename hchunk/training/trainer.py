"""One arm's weights and optimisers on a device, and the step that changes them."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hchunk.config import TrainingConfig
from hchunk.data.corpus.token_ids import Encoded
from hchunk.kernels.attention import without_cudnn
from hchunk.kernels.backend import uses_flash
from hchunk.model.devices import describe, is_out_of_memory
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import PADDING, Capacity, pack
from hchunk.tokenizers import Ids
from hchunk.training.memory import copies_that_fit, keep_freed_memory
from hchunk.training.objective import Objective, PassSummary
from hchunk.training.optimizer import build_optimizers
from hchunk.training.paths.graphs import Buckets, GraphRecorder, Graphs, GraphSizes
from hchunk.training.paths.regions import checkpoint_activations, compile_regions, compiler_settings
from hchunk.training.paths.setup import Setup
from hchunk.training.signals import Stop
from hchunk.training.world import Replicated, Sharded, World

StepResult = TypeVar("StepResult")


class NotFinite(ArithmeticError):
    """A step's loss or gradient is not finite. The step was not taken, so the weights are unchanged."""


class StepOutcome(NamedTuple):
    """The totals of one step, over all processes."""

    bits: float
    auxiliary: dict[str, float]  # each auxiliary loss as it was weighted, over the outermost positions
    flops: int
    positions: list[int]  # at each level, outermost first
    stop: int  # a signal that some process has received, or 0


class _Gradients(NamedTuple):
    """What a step's forward and backward passes gave, beside the gradients that they left on the weights."""

    summaries: list[PassSummary[NDArray[Any]]]  # of this process's passes; the other fields cover all processes
    nats: float
    units: int
    norm: float  # of the gradient
    signal: int


def first_micro_batch(settings: TrainingConfig, world: World) -> int:
    """Return the windows in one pass, before any halving for lack of memory."""
    share = math.ceil(settings.batch_size / world.size)
    return min(settings.micro_batch or share, share)


class Trainer:
    """Takes one arm's training steps."""

    def __init__(self, model: LanguageModel, settings: TrainingConfig, world: World, setup: Setup) -> None:
        """The model's network is moved to the device, and compiled or sharded, in place."""
        device, self.world, self.model, self.setup = world.device, world, model, setup
        self.settings = settings
        # The micro-batch counts full windows. It halves whenever a pass does not fit.
        self.micro_batch = first_micro_batch(self.settings, world)
        if device.type == "cpu":
            keep_freed_memory()
        self.objective = Objective(model.network).train()
        if self.settings.activation_checkpointing:
            checkpoint_activations(self.objective)
        if setup.compiled:
            compile_regions(self.objective)
        self.gradients = (Sharded if world.sharded else Replicated)(self.objective, world)
        self.optimizers = build_optimizers(model.network, self.settings, model.arm.level_multipliers, setup)
        self.passes = Graphs(self._pass, device, self._recorder())
        self.updates = Graphs(self._update, device, self._recorder())
        longest = None if setup.bfloat16 and uses_flash(device) else model.network.longest
        self.buckets, self.redone = Buckets(model.arm.layout.stages, longest, borrows=setup.path == "graphs"), 0

    @property
    def description(self) -> str:
        """The hardware and the path, in words. Training times can be compared only where these are the same."""
        hardware = describe(self.world.device)
        # `Origin.precision` reads the precision back from this text.
        parts = [f"{self.world.size} x {hardware.device}", self.setup.precision]
        parts += [f"{hardware.threads} threads"] if self.world.device.type == "cpu" else []
        parts += ["fsdp"] * self.world.sharded + ["compiled"] * self.setup.compiled
        return ", ".join([*parts, *["CUDA graphs"] * (self.setup.path == "graphs"), f"{hardware.kernels} kernels"])

    def _recorder(self) -> GraphRecorder | None:
        return GraphRecorder() if self.setup.path == "graphs" else None

    def warm_up(self, windows: Sequence[Encoded]) -> None:
        """Do all the compiling, and halve `micro_batch` until a step fits.

        This changes the optimisers' state, so a run must build a new trainer afterwards.
        """
        # A CPU gives no error before the process is killed, and FSDP cannot go on after one.
        if self.world.device.type == "cpu" or self.world.sharded:
            window = max(windows, key=lambda window: window.size)
            room = copies_that_fit(self.objective, self.world, partial(self.eager_pass, window))
            while self.micro_batch > 1 and self.micro_batch_bytes > room * window.size:
                self._halve()
        # Two steps are needed. Only the second holds the optimiser's state, captures a CUDA graph, and compiles
        # what follows a graph break.
        taken = 0
        while taken < 2:
            if passed := self._gradients(windows, Stop()):
                updated = self._if_it_fits(partial(self.updates, torch.tensor([0, 1 / passed.units])))
                taken += 1
                if self.world.gather([updated is None]).any():
                    taken = 0
                    self.updates = Graphs(self._update, self.world.device, self._recorder())
                    for optimizer in self.optimizers:
                        optimizer.state.clear()
                    self._halve()

    def eager_pass(self, window: Encoded, copies: int) -> None:
        """Run an uncompiled forward and backward pass over copies of a window, to measure its memory."""
        with torch.compiler.set_stance("force_eager"):
            self._pass(_inputs_and_targets([window.ids] * copies), (1,))

    def step(self, windows: Sequence[Encoded], schedule: float, stop: Stop | None = None) -> StepOutcome:
        """Take one step on `windows`, at `schedule` times the peak learning rate.

        Every process passes in the same windows. The device may still be running the optimiser when this returns.
        """
        while (passed := self._gradients(windows, stop or Stop())) is None:
            self.redone += 1
        summaries, nats, units, norm, signal = passed
        if not math.isfinite(nats + norm):
            raise NotFinite("loss" if not math.isfinite(nats) else "gradient")
        self.updates(torch.tensor([schedule, min(1, self.settings.clip / (norm / units + 1e-6)) / units]))

        # The host does its counting while the device runs the optimiser.
        network, stages = self.model.network, range(self.buckets.stages)
        flops = sum(network.training_flops(summary.lengths) for summary in summaries)
        counts = [sum(int(summary.counts[stage]) for summary in summaries) for stage in stages]
        losses = np.array([summary.losses[1:] for summary in summaries], np.float64).sum(0)
        totals = self.world.gather([flops, *counts, *losses]).sum(0).tolist()
        flops, *counts = map(int, totals[: 1 + len(counts)])
        means = (total / units for total in totals[1 + len(counts) :])
        auxiliary, positions = dict(zip(self.objective.auxiliary_names, means, strict=True)), [units, *counts]
        for stage, chunker in enumerate(self.objective.chunkers):
            own = np.array([summary.statistics[stage] for summary in summaries], np.float64).sum(0)
            chunker.observe(positions[stage], positions[stage + 1], self.world.gather(own).sum(0), schedule)
        return StepOutcome(nats / math.log(2), auxiliary, flops, positions, signal)

    def wait(self) -> None:
        """Wait until the device has finished its work."""
        if self.world.device.type != "cpu":
            torch.accelerator.synchronize(self.world.device)

    def make_room(self) -> None:
        """Free the memory that CUDA graphs hold, if scoring or saving might otherwise not fit."""
        if self.passes.recorder and self.passes.recorder.crowded():
            self.passes.drop()

    def _gradients(self, windows: Sequence[Encoded], stop: Stop) -> _Gradients | None:
        """Compute a step's gradients. Return None if a level overflowed or memory ran out, in any process."""
        self.gradients.clear()
        batches = self._micro_batches(windows)
        lengths = [list(map(len, batch)) for batch in batches]
        capacity = self.buckets.capacity(lengths) if self.setup.compiled else None
        own = batches[self.world.rank :: self.world.size]
        on_device = self._if_it_fits(lambda: [self._run_micro_batch(batch, capacity) for batch in own])
        (norm,), *on_host = _to_host([[self.gradients.finish()], *(on_device or ())])
        # An empty batch counts as zeros.
        summaries = [
            PassSummary.of(flat if batch else list(map(np.zeros_like, flat)))
            for flat, batch in zip(on_host, own, strict=False)
        ]

        nats, units, overflowed, chunks = 0.0, 0, False, np.zeros(self.buckets.stages)
        for summary in summaries:
            outermost, *held = (int(lengths.sum()) for lengths in summary.lengths)
            wanted = np.array([int(count) for count in summary.counts])
            nats, units = nats + float(summary.losses[0]), units + outermost
            overflowed, chunks = overflowed or any(wanted > held), np.maximum(chunks, wanted)
        table = self.world.gather([nats, units, stop.signal, on_device is None, overflowed, *chunks])
        (nats, units), (signal, full, overflowed, *most) = table[:, :2].sum(0).tolist(), table[:, 2:].max(0).tolist()
        if full:
            self._halve()
            return None
        self.buckets.observe([count / max(map(sum, lengths)) for count in most])
        return None if overflowed else _Gradients(summaries, nats, int(units), float(norm), int(signal))

    def _halve(self) -> None:
        self.micro_batch = math.ceil(self.micro_batch / 2)
        gc.collect()
        self.passes.drop()
        self.passes.largest = ()

    def _micro_batches(self, windows: Sequence[Encoded]) -> list[list[Ids]]:
        """Split a step into micro-batches of about equal bytes, padded with empty ones to as many for each process."""
        sizes = np.array([window.size for window in windows])
        count = self.world.size * math.ceil(sizes.sum() / (self.world.size * self.micro_batch_bytes))
        owners = ((sizes.cumsum() - sizes / 2) * count / sizes.sum()).astype(int)
        edges = np.unique(owners.searchsorted(range(count + 1))).tolist()
        batches = [[window.ids for window in windows[start:end]] for start, end in pairwise(edges)]
        return batches + [[]] * (-len(batches) % self.world.size)

    @property
    def micro_batch_bytes(self) -> int:
        return self.micro_batch * self.model.network.context

    def _if_it_fits(self, work: Callable[[], StepResult]) -> StepResult | None:
        """Return the result of `work`, or None if memory ran out and a smaller micro-batch might fit."""
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and self.micro_batch > 1 and not self.world.sharded:
                return None
            raise

    def _run_micro_batch(self, batch: list[Ids], capacity: Capacity | None) -> list[Tensor]:
        """Run one pass. An empty batch still takes part in FSDP's communication, as one unit of weight 0."""
        rows, weight = _inputs_and_targets(batch or [np.zeros(1, dtype=np.int64)]), len(batch) > 0
        if capacity is None:
            return self.passes(rows, (weight,))
        rows = F.pad(rows, (0, capacity.positions - rows.shape[1]), value=PADDING)
        return self.passes(rows, (weight, capacity.positions, capacity.sequences, capacity.longest, *capacity.chunks))

    def _pass(self, rows: Tensor, sizes: GraphSizes) -> list[Tensor]:
        """Run a forward and a backward pass. `sizes` holds the loss's weight, and then any capacity's fields."""
        weight, capacity = sizes[0], Capacity(sizes[1], sizes[4:], *sizes[2:4]) if sizes[1:] else None
        rows, bfloat16 = rows.to(self.world.device), self.setup.bfloat16
        with ExitStack() as stack:
            stack.enter_context(without_cudnn())
            if capacity:
                stack.enter_context(compiler_settings(self.micro_batch_bytes))
            if bfloat16 and rows.is_cuda:
                stack.enter_context(_allow_tf32())
            # The cache of cast weights would outlive a capture.
            with torch.autocast(rows.device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
                loss, summary = self.objective(rows[0], rows[1].clone(), capacity)
            (loss * weight).backward()
        return [tensor.detach() for tensor in summary.flat()]

    def _update(self, factors: Tensor, sizes: GraphSizes) -> list[Tensor]:
        """Step the optimisers. `factors` holds the schedule and the gradient's scale."""
        schedule, scale = factors.tolist() if self.world.sharded else factors
        self.gradients.scale(scale)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule
            optimizer.step()
        return []


def _inputs_and_targets(batch: list[Ids]) -> Tensor:
    """Return [2, positions]: the ids to read, and the ids to predict."""
    return torch.stack([pack(batch), torch.from_numpy(np.concatenate(batch, dtype=np.int64))])


def _to_host(groups: list[list[Tensor]]) -> list[list[NDArray[Any]]]:
    """Bring the tensors to the host in one copy. This is the only time in a step that the host waits for the device."""
    tensors = [tensor for group in groups for tensor in group]
    # Floats travel as their bits, since no type that every device has holds both them and the counts exactly.
    words = [
        (tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor.int()).flatten()
        for tensor in tensors
    ]
    parts = (
        (part.view(torch.float32) if tensor.is_floating_point() else part.long()).reshape(tensor.shape).numpy()
        for tensor, part in zip(tensors, torch.cat(words).cpu().split(list(map(len, words))), strict=True)
    )
    return [[next(parts) for _ in group] for group in groups]


@contextmanager
def _allow_tf32() -> Iterator[None]:
    """Allow TF32 in the router's float32 products. It is still finer than the bfloat16 blocks that feed them."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
