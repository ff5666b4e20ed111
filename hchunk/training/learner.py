"""One arm's weights and optimisers on a device, and the step that changes them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hchunk.config import Config
from hchunk.kernels.backend import uses_flash, uses_triton
from hchunk.models.devices import describe, pick_compile, pick_precision
from hchunk.models.folder import Reader
from hchunk.models.sequences import PADDING, Capacity, pack
from hchunk.tokenizers import Ids
from hchunk.training.graphs import Graphs, Recorder, Sizes
from hchunk.training.ladder import Ladder, rung
from hchunk.training.objective import Objective, Report
from hchunk.training.optimizer import build_optimizers
from hchunk.training.placement import Replicated, Sharded
from hchunk.training.planning import Encoded
from hchunk.training.regions import checkpoint_activations, compile_regions, compiler_settings
from hchunk.training.signals import Stop
from hchunk.training.team import Team


class NotFinite(ArithmeticError):
    """The step was not taken, so the weights are those of the step before."""


class Outcome(NamedTuple):
    """Of a whole step, over all processes."""

    bits: float
    flops: int
    positions: list[int]  # at each level, outermost first
    stop: int  # a signal that some process has had, or 0


class _Passed(NamedTuple):
    reports: list[Report]  # This process's own. The rest is over all processes.
    nats: float
    units: int
    norm: float  # of the gradient
    signal: int


class Learner:
    def __init__(self, config: Config, reader: Reader, team: Team) -> None:
        """It takes over the reader's network."""
        device, self.team, self.reader = team.device, team, reader
        self.settings = config.training_of(reader.arm)
        self.bfloat16 = pick_precision(config.precision, device) == "bfloat16"
        self.objective = Objective(reader.network)
        self.compiled = pick_compile(config.compile, device)
        if self.settings.activation_checkpointing:
            checkpoint_activations(self.objective)
        if self.compiled:
            compile_regions(self.objective)
        self.gradients = (Sharded if team.sharded else Replicated)(self.objective, team)
        self.optimizers = build_optimizers(reader.network, self.settings, reader.arm.level_multipliers)
        self.ladder, self.redone = Ladder(reader.arm.layout.stages), 0
        self.passes = Graphs(self._pass, device, self._recorder())
        self.updates = Graphs(self._update, device, self._recorder())

    @property
    def setup(self) -> str:
        """What `seconds` depends on."""
        hardware = describe(self.team.device)
        parts = [f"{self.team.size} x {hardware['device']}", "bfloat16" if self.bfloat16 else "float32"]
        parts += [f"{hardware['threads']} threads"] if self.team.device.type == "cpu" else []
        parts += ["fsdp"] * self.team.sharded + ["compiled"] * self.compiled
        return ", ".join([*parts, f"{hardware['kernels']} kernels"])

    def _recorder(self) -> Recorder | None:
        # The references read from the device, and FSDP communicates in the middle of a pass.
        kernels = self.bfloat16 and uses_flash(self.team.device) and uses_triton(self.team.device)
        return Recorder() if self.compiled and kernels and not self.team.sharded else None

    def rehearse(self, windows: Sequence[Encoded]) -> None:
        """Passes that change nothing, so that compiling is done before the clock starts."""
        for _ in range(2 if self.compiled else 0):  # After a graph break, torch compiles some parts only on the second.
            self._run(self._micro_batches(windows)[0])

    def step(self, windows: Sequence[Encoded], schedule: float, stop: Stop | None = None) -> Outcome:
        """Every process passes in the same windows. The optimiser may still be running when it returns."""
        while (passed := self._gradients(windows, stop or Stop())) is None:
            self.redone += 1
        reports, nats, units, norm, signal = passed
        if not math.isfinite(nats + norm):
            raise NotFinite("loss" if not math.isfinite(nats) else "gradient")
        self.updates(torch.tensor([schedule, min(1, self.settings.clip / (norm / units + 1e-6)) / units]))

        # The host does its counting while the device runs the optimiser.
        network, stages = self.reader.network, range(self.ladder.stages)
        flops = sum(network.training_flops([each.long().numpy() for each in report.lengths]) for report in reports)
        counts = [sum(int(report.counts[stage]) for report in reports) for stage in stages]
        flops, *counts = map(int, self.team.gather([flops, *counts]).sum(0))
        positions = [units, *counts]
        for stage, chunker in enumerate(self.objective.chunkers):
            noted = sum((report.noted[stage].numpy() for report in reports), np.zeros(chunker.note_size))
            chunker.observe(positions[stage], positions[stage + 1], self.team.gather(noted).sum(0), schedule)
        return Outcome(nats / math.log(2), flops, positions, signal)

    def wait(self) -> None:
        if self.team.device.type == "cuda":
            torch.cuda.synchronize(self.team.device)

    def _gradients(self, windows: Sequence[Encoded], stop: Stop) -> _Passed | None:
        """None if a level overflowed, in any process."""
        self.gradients.clear()
        batches = self._micro_batches(windows)
        on_device = [self._run(batch) for batch in batches]
        (norm,), *on_host = _fetch([[self.gradients.finish()], *on_device])
        reports = [Report.of(each) for each, batch in zip(on_host, batches, strict=True) if batch]

        nats, units, overflowed, shares = 0.0, 0, False, np.zeros(self.ladder.stages)
        for report in reports:
            outermost, *kept = (int(each.sum()) for each in report.lengths)
            wanted = np.array([int(each) for each in report.counts])
            nats, units = nats + float(report.nats), units + outermost
            overflowed, shares = overflowed or any(wanted > kept), np.maximum(shares, wanted / outermost)
        table = self.team.gather([nats, units, stop.signal, overflowed, *shares])
        (nats, units), (signal, overflowed, *most) = table[:, :2].sum(0).tolist(), table[:, 2:].max(0).tolist()
        self.ladder.observe(most)
        return None if overflowed else _Passed(reports, nats, int(units), float(norm), int(signal))

    def _micro_batches(self, windows: Sequence[Encoded]) -> list[list[Ids]]:
        """This process's share. Every process has as many, of about equal bytes, and some may be empty."""
        sizes = np.array([window.size for window in windows])
        limit = (self.settings.micro_batch or self.settings.batch_size) * self.reader.network.context
        count = self.team.size * math.ceil(sizes.sum() / (self.team.size * limit))
        batches: list[list[Ids]] = [[] for _ in range(count)]
        for window, middle in zip(windows, sizes.cumsum() - sizes / 2, strict=True):
            batches[int(middle * count / sizes.sum())].append(window.ids)
        return batches[self.team.rank :: self.team.size]

    def _run(self, batch: list[Ids]) -> list[Tensor]:
        """An empty batch still takes part in FSDP's communication, as one unit that counts for nothing."""
        windows = batch or [np.zeros(1, dtype=np.int64)]
        ids = pack(windows)
        rows = torch.stack([ids, torch.from_numpy(np.concatenate(windows, dtype=np.int64))])
        if not self.compiled:
            return self.passes(rows, (len(batch) > 0,))
        capacity, padded = self.ladder.capacity(len(windows), len(ids)), rung(len(ids))
        rows = F.pad(rows, (0, padded - len(ids)), value=PADDING)
        return self.passes(rows, (len(batch) > 0, padded, capacity.sequences, *capacity.chunks))

    def _pass(self, rows: Tensor, sizes: Sizes) -> list[Tensor]:
        weight, capacity = sizes[0], Capacity(sizes[2], sizes[3:]) if sizes[1:] else None
        with compiler_settings(), _tensor_cores(self.bfloat16 and rows.is_cuda):
            # The cache of cast weights would outlive a capture.
            with torch.autocast(rows.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
                loss, report = self.objective(rows[0], rows[1].clone(), capacity)
            (loss * weight).backward()
        return [each.detach() for each in report.flat()]

    def _update(self, factors: Tensor, sizes: Sizes) -> list[Tensor]:
        schedule, scale = factors.tolist() if self.team.sharded else factors
        self.gradients.scale(scale)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule
            optimizer.step()
        return []


def _fetch(groups: list[list[Tensor]]) -> list[list[Tensor]]:
    """To the host, in float64. It is the one time in a step that the host waits for the device."""
    tensors = [each.flatten().double() for group in groups for each in group]
    parts = iter(torch.cat(tensors).cpu().split([len(each) for each in tensors]))
    return [[next(parts) for _ in group] for group in groups]


@contextmanager
def _tensor_cores(enabled: bool) -> Iterator[None]:
    """TF32 for the router's float32 products, which is still finer than the bfloat16 blocks that feed them."""
    if not enabled:
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
