"""One arm's weights and optimisers on a device, and the step that changes them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from torch import Tensor

from hchunk.config import ArmConfig, Config
from hchunk.errors import HchunkError
from hchunk.kernels.backend import fast_gpu
from hchunk.models.blocks import Block
from hchunk.models.devices import pick_device, pick_precision
from hchunk.models.folder import Reader
from hchunk.models.sequences import pack
from hchunk.tokenizers import BPE, Ids
from hchunk.training.objective import Objective
from hchunk.training.optimizer import build_optimizers

Batch = tuple[Tensor, Tensor]


class Learner:
    def __init__(self, config: Config, arm: ArmConfig, bpe: BPE) -> None:
        device = pick_device(config.device)
        self.settings = config.training_of(arm)
        self.fabric = Fabric(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            precision="bf16-mixed" if pick_precision(config.precision, device) == "bfloat16" else "32-true",
            plugins=[LightningEnvironment()],  # One process, even inside a cluster's allocation.
        )
        # Drawn on the CPU, so that a seed gives the same start on every device.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.reader = Reader.build(arm, bpe, config.context, "cpu")
        self.objective = Objective(self.reader.network)
        self.on_device = self.fabric.setup_module(self.objective)
        self.optimizers = build_optimizers(self.reader.network, self.settings, arm.level_multipliers)
        if fast_gpu(device) if config.compile is None else config.compile:
            torch.compiler.reset()
            for module in self.reader.network.modules():
                if isinstance(module, Block):
                    module.compile(dynamic=True)

    def encode(self, windows: list[bytes]) -> Batch:
        ids = self.reader.tokenizer.encode(windows)
        return self.fabric.to_device((pack(ids), torch.from_numpy(np.concatenate(ids))))

    def rehearse(self, batch: Batch) -> None:
        """Passes that change nothing, so that compiling is done before the clock starts."""
        for _ in range(2):  # After a graph break, torch compiles some parts only on the second.
            self._gradients(batch)
        self.objective.zero_grad()

    def step(self, batch: Batch, schedule: float) -> tuple[float, list[Ids]]:
        """The batch's cost in bits, and its sequences' lengths at each level. It returns when the device is done."""
        nats = self._gradients(batch)
        norm = torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.settings.clip, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule
            optimizer.step()
        self.objective.zero_grad()
        levels = self.objective.end_step()
        return float(torch.where(norm.isfinite(), nats, torch.nan)) * len(batch[1]) / math.log(2), levels

    def _gradients(self, batch: Batch) -> Tensor:
        # All kinds and widths of block share one `forward`, and so one limit.
        with torch._dynamo.config.patch(recompile_limit=64):
            loss, nats = self.on_device(*batch)
        self.fabric.backward(loss)
        return nats


@contextmanager
def explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except (HchunkError, OSError):
        raise
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise HchunkError(f"{name}: out of memory. Lower training.batch_size, ngram_rows or width.") from error
        error.add_note("If a GPU kernel or a compile failed, HCHUNK_KERNELS=reference with compile=false avoids both.")
        raise
