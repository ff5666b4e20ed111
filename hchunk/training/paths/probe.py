"""Takes an arm's steps on one path, and compares the last with the reference path's in float32."""

import copy
import faulthandler
import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hchunk.config import ArmConfig, TrainingConfig
from hchunk.data.corpus.token_ids import Encoded
from hchunk.model.chunkers.base import Chunker
from hchunk.model.devices import in_brief, is_out_of_memory, seeded
from hchunk.model.language_model import LanguageModel
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.plugins.registry import Bundle
from hchunk.model.sequences import Chunks
from hchunk.support.workers import batched
from hchunk.tokenizers import Codec, Subwords
from hchunk.training.arm import ArmPlan, shallowest
from hchunk.training.paths.regions import watching_compiles
from hchunk.training.paths.setup import Setup
from hchunk.training.trainer import Trainer, first_micro_batch
from hchunk.training.world import World

# The largest differences from the reference that pass, relative to the reference's own size.
# On a GPU, Muon works in bfloat16 at either precision.
TOLERANCES = {
    "float32": {"loss": 1e-4, "boundaries": 2e-3, "gradient": 0.01, "update": 0.3},
    "bfloat16": {"loss": 0.01, "boundaries": 0.03, "gradient": 0.2, "update": 0.3},
    "float16": {"loss": 0.002, "boundaries": 0.01, "gradient": 0.05, "update": 0.3},
}
# A weight's gradient counts as at least this share of the whole. Terms that nearly cancel leave mostly rounding.
MIN_SHARE = 0.01
SECONDS_TO_HANG = 1500

Twins = dict[Any, Any]  # for each weight on the tested path, the reference's


class Finding(NamedTuple):
    """The result of one probe. `fault` is None if the path agrees with the reference."""

    fault: str | None
    errors: dict[str, float]  # by the keys of TOLERANCES; none if the path did not get that far
    lasting: bool = True  # whether another try would find the same


@dataclass(frozen=True)
class Probe:
    """The check of one arm on one path. It usually runs in a worker, since a bad kernel can crash its process."""

    arm: ArmConfig  # cut down to one block of each kind in each stack
    bpe: Subwords
    alphabet: Codec
    context: int
    settings: TrainingConfig
    windows: list[Encoded]  # one micro-batch, so that the run can use the code that this compiles
    device: torch.device
    setup: Setup
    threads: int
    plugins: Bundle

    @classmethod
    def of(cls, plan: ArmPlan, world: World, setup: Setup) -> "Probe":
        """Cut an arm down to what decides the code that its steps run."""
        arm, context, size = plan.model.arm, plan.run.context, first_micro_batch(plan.settings, world)
        same = plan.settings.model_dump(include={"activation_checkpointing", "optimizer"})
        # Clipping is off, since it would hide a gradient that is wrong by a factor.
        settings = TrainingConfig(batch_size=size, clip=1e30, **same)
        arm = shallowest(arm).model_copy(update={"training": TrainingConfig(), "level_multipliers": None})
        windows, threads = plan.first_batch(size * context), torch.get_num_threads()
        plugins = Bundle.of(plugins_of(arm))
        codecs = plan.model.bpe, plan.model.alphabet
        return cls(arm, *codecs, context, settings, windows, world.device, setup, threads, plugins)

    @property
    def shapes(self) -> list[Any]:
        """The settings that decide which code a step runs. A finding is cached under them."""
        vocabulary = (self.bpe if self.arm.tokenizer else self.alphabet).vocab_size
        arm = self.arm.model_dump(exclude={"tokenizer"})
        return [arm, vocabulary, self.context, self.settings.model_dump(), self.plugins.digest]

    def __call__(self, advance: Callable[[int], None]) -> Finding:
        """Run `finding` in a worker. `advance` gets the percentage that is compiled."""
        faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True)
        torch.set_num_threads(self.threads)
        self.plugins.install()
        try:
            return self.finding(lambda share: advance(round(100 * share)))
        finally:  # The next arm's probe runs in the same process.
            faulthandler.cancel_dump_traceback_later()
            gc.collect()
            torch.cuda.empty_cache()

    def finding(self, show: Callable[[float], None]) -> Finding:
        """Compare the paths, and turn any error into a finding."""
        try:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                return self.compare(show)
        except Exception as error:
            temporary = is_out_of_memory(error) or isinstance(error, OSError) or "busy or unavailable" in str(error)
            return Finding(in_brief(error), {}, lasting=not temporary)

    def compare(self, show: Callable[[float], None]) -> Finding:
        """Take one step from the same state on this path and on the reference path, and compare the two."""
        with self.setup.applied():
            tested, windows, found = self._warm_trainer(show)
            plain = Setup(device_type=self.device.type, path="reference", precision="float32")
            reference = self._trainer(plain)
            reference.micro_batch = 1
            reference.objective.load_state_dict(tested.objective.state_dict())
            for ours, theirs in zip(reference.optimizers, tested.optimizers, strict=True):
                ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
            before = {weight: weight.detach().clone() for weight in tested.objective.parameters()}
            # A graph that kept its first input or its first learning rate would now be wrong.
            windows, schedule = _other_text(windows), 0.25
            bits = tested.step(windows, schedule).bits
            found = tested.fused.p if tested.fused else found  # The CPU's kernels call no module, and so no hook.
            followers = [
                _SharedBoundaries(chunker, p) for chunker, p in zip(reference.objective.chunkers, found, strict=True)
            ]
            tested.passes.drop()
        with plain.applied():
            right = reference.step(windows, schedule).bits

        twins = dict(zip(tested.objective.parameters(), reference.objective.parameters(), strict=True))
        gradients = _gradient_errors(tested, twins)
        worst = max(gradients, key=gradients.__getitem__)
        errors = {
            "loss": abs(bits / right - 1),
            "boundaries": max((follower.gap for follower in followers), default=0),
            "gradient": gradients[worst],
            # Each optimiser is compared apart, since the tables' large steps would hide an error in Muon's.
            "update": max(_update_error(optimizer, twins, before) for optimizer in tested.optimizers),
        }
        subjects = {"boundaries": "chance of a boundary", "gradient": f"gradient of {worst}"}
        wrong = (key for key, limit in TOLERANCES[self.setup.precision].items() if not errors[key] <= limit)
        fault = next((f"the {subjects.get(key, key)} is {errors[key]:.2%} off the reference's" for key in wrong), None)
        return Finding(fault, {key: error for key, error in errors.items() if math.isfinite(error)})

    def _warm_trainer(self, show: Callable[[float], None]) -> tuple[Trainer, list[Encoded], list[Tensor]]:
        """Return a warmed-up trainer, the windows that fit one pass, and a list that tracks each stage's `p`."""
        trainer, found = self._trainer(self.setup), list[Tensor]()

        def keep(stage: object, inputs: object, outputs: tuple[Tensor, list[Chunks]]) -> None:
            found[:] = (chunks.p.detach() for chunks in outputs[1])

        trainer.model.network.stage.register_forward_hook(keep)
        with watching_compiles(trainer.objective, show):
            trainer.warm_up(self.windows)
        windows = next(batched(self.windows, trainer.micro_batch_bytes, lambda window: window.size))
        for _ in range(2):
            trainer.step(windows, 0.5)
        return trainer, windows, found

    def _trainer(self, setup: Setup) -> Trainer:
        """Build a trainer with perturbed weights: a layer that starts at zero would hide wrong gradients before it."""
        with seeded(0), torch.no_grad():
            model = LanguageModel.build(self.arm, self.bpe, self.context, "cpu", self.alphabet)
            for weight in model.network.parameters():
                weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
        # Otherwise no lookup would find an entry, and the tables would go unchecked.
        model.select([window.ids for window in self.windows])
        return Trainer(model, self.settings, World(self.device), setup)


def _other_text(windows: list[Encoded]) -> list[Encoded]:
    """Reverse the second half of each window. The sizes stay, and the first half still finds n-grams in the table."""
    halves = (np.split(window.ids, [len(window.ids) // 2]) for window in windows)
    return [Encoded(window.size, np.append(a, b[::-1])) for window, (a, b) in zip(windows, halves, strict=True)]


class _SharedBoundaries:
    """Makes a reference chunker use the tested path's boundary probabilities `p`, but keep its own gradient.

    Otherwise a near-tie that rounding tips the other way would change every later chunk, and look like a fault.
    """

    def __init__(self, chunker: Chunker, p: Tensor) -> None:
        self.own, self.forced, self.p = chunker.probability, chunker.forced, p.clone()
        self.read, self.missed = 0, 0.0
        chunker.probability = self  # type: ignore[method-assign]

    @property
    def gap(self) -> float:
        """The mean distance between the chunker's own probabilities and the tested path's."""
        return self.missed / self.read

    def __call__(self, scores: Tensor, position: Tensor) -> Tensor:
        own = self.own(scores, position)
        tested = self.p[self.read : self.read + len(own)]
        self.read += len(own)
        self.missed += float((self.forced(own.detach(), position) - tested).abs().sum())
        return torch.where((tested == 1) | (position == 0), 1.0, tested + (own - own.detach()))


def _gradient_errors(tested: Trainer, twins: Twins) -> dict[str, float]:
    pairs: dict[str, tuple[Any, Any]] = {
        name: (ours.grad, twins[ours].grad) for name, ours in tested.model.network.named_parameters()
    }
    least = MIN_SHARE * _norm(right for _, right in pairs.values())
    return {name: _norm([ours - right]) / max(_norm([right]), least) for name, (ours, right) in pairs.items()}


def _update_error(optimizer: Optimizer, twins: Twins, before: dict[Any, Tensor]) -> float:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return _norm(weight - twins[weight] for weight in weights) / _norm(
        twins[weight] - before[weight] for weight in weights
    )


def _norm(tensors: Iterable[Tensor]) -> float:
    """Return the norm of all the tensors together. A NaN makes it infinite."""
    return math.hypot(*(float(tensor.detach().norm().nan_to_num(math.inf, math.inf)) for tensor in tensors))
