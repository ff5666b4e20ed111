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
from hchunk.evaluation.scoring import Floats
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
        while (totals := self._gradients(windows, stop or Stop())) is None:
            self.redone += 1
        outcome, noted, norm = totals
        if not math.isfinite(outcome.bits + norm):
            raise NotFinite("loss" if not math.isfinite(outcome.bits) else "gradient")
        units = outcome.positions[0]
        self.updates(torch.tensor([schedule, min(1, self.settings.clip / (norm / units + 1e-6)) / units]))
        for stage, chunker in enumerate(self.objective.chunkers):
            chunker.observe(outcome.positions[stage], outcome.positions[stage + 1], noted[stage])
        return outcome

    def wait(self) -> None:
        if self.team.device.type == "cuda":
            torch.cuda.synchronize(self.team.device)

    def _gradients(self, windows: Sequence[Encoded], stop: Stop) -> tuple[Outcome, list[Floats], float] | None:
        """Also what each chunker noted, and the gradient's norm. None if a level overflowed, in any process."""
        self.gradients.clear()
        batches = self._micro_batches(windows)
        on_device = [self._run(batch) for batch in batches]
        (norm,), *on_host = _fetch([[self.gradients.finish()], *on_device])
        reports = [Report.of(each) for each in on_host]

        stages = self.ladder.stages
        sums = np.zeros(3 + stages)
        noted = [np.zeros(len(each)) for each in reports[0].noted]
        shares, overflowed = np.zeros(stages), False
        for batch, report in zip(batches, reports, strict=True):
            if not batch:
                continue
            levels = [each.long().numpy() for each in report.lengths]
            positions, wanted = [each.sum() for each in levels], np.array([int(each) for each in report.counts])
            sums += [float(report.nats) / math.log(2), self.reader.network.training_flops(levels), *positions]
            noted = [total + each.numpy() for total, each in zip(noted, report.noted, strict=True)]
            shares, overflowed = np.maximum(shares, wanted / positions[0]), overflowed or any(wanted > positions[1:])

        table = self.team.gather(np.concatenate([[stop.signal, overflowed], shares, sums, *noted]))
        signal, overflowed, *shares = table[:, : 2 + stages].max(0).tolist()
        self.ladder.observe(list(shares))
        if overflowed:
            return None
        sums, *noted = np.split(table[:, 2 + stages :].sum(0), np.cumsum([len(sums), *map(len, noted)])[:-1])
        return Outcome(float(sums[0]), int(sums[1]), sums[2:].astype(int).tolist(), int(signal)), noted, float(norm)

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
