"""Times the steps of an untrained arm, as they would be in the middle of its run."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hchunk.data.corpus.token_ids import Encoded
from hchunk.model.chunkers.base import ChunkerSpec
from hchunk.model.chunkers.entropy import Entropy
from hchunk.model.chunkers.router import Learned
from hchunk.model.chunkers.rules import Space
from hchunk.model.embedding import MODULUS, MULTIPLIER
from hchunk.model.sequences import START, Sequences, pack
from hchunk.model.storage.folder import BYTES, LanguageModel
from hchunk.training.arm import ArmPlan
from hchunk.training.trainer import Outcome, Trainer

MIN_STEPS = 3
SCHEDULE = 0.01  # the share of the peak learning rate
SELECTION_BYTES = 2**17  # A lookup does the same work whichever n-grams a table has, so little text will do.
THRESHOLD_SAMPLE = 2**14  # positions from which an entropy chunker's threshold is set


class TimedStep(NamedTuple):
    seconds: float
    size: int  # bytes of text
    outcome: Outcome


def timed_step(trainer: Trainer, batches: Iterator[list[Encoded]]) -> TimedStep:
    windows, before = next(batches), time.perf_counter()
    outcome = trainer.step(windows, SCHEDULE)
    trainer.wait()
    return TimedStep(time.perf_counter() - before, sum(window.size for window in windows), outcome)


def repeat(step: Callable[[], TimedStep], seconds: float) -> list[TimedStep]:
    """Take steps for that many seconds, and at least MIN_STEPS."""
    timed = [step() for _ in range(MIN_STEPS)]
    while sum(taken.seconds for taken in timed) < seconds:
        timed.append(step())
    return timed


class HeldRouter(Learned):
    """A router that does a learned router's work, but is held at its target rate from the first step.

    An untrained router is far off that rate for a hundred steps. This one starts chunks at word breaks, and drops or
    adds some at random, so that their number still varies with the text.
    """

    def __init__(self, spec: ChunkerSpec, sample: Sequences) -> None:
        super().__init__(spec)
        self.words = Space(spec)
        found, wanted = self.words.starts(sample).float().mean().item(), 1 / self.rate
        self.p_at_break, self.p_elsewhere = min(1, wanted / found), max(0, wanted - found) / max(1 - found, 1e-9)

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        draw = (sequences.position + 2**20 * sequences.ids.abs()).square() % MODULUS * MULTIPLIER % MODULUS / MODULUS
        chance = torch.where(self.words.starts(sequences), self.p_at_break, self.p_elsewhere)
        starts = (sequences.position == 0) | (draw < chance)
        return super().forward(h, sequences) / 4 + 0.7 * starts


@torch.no_grad()
def _hold(chunker: Entropy, sample: Sequences) -> None:
    """Set the threshold that gives the target rate. The weights are randomised first: a new model's entropy is flat."""
    for weight in chunker.parameters():
        weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
    chunker.controller.threshold.copy_(chunker(None, sample)[:, 0].quantile(1 - 1 / chunker.rate))


def held_model(plan: ArmPlan) -> LanguageModel:
    """An untrained arm that chunks at its target rate."""
    model = plan.initial_model(SELECTION_BYTES)
    ids = pack(BYTES.encode(plan.corpus.sample))
    sample = Sequences.of(ids, ids == START, plan.run.context + 1)
    for level, stage in enumerate(list(model.network.stages())):
        if isinstance(stage.chunker, Learned):
            stage.chunker = HeldRouter(ChunkerSpec.of(model.arm, level), sample)
        elif isinstance(stage.chunker, Entropy):
            prefix = ids[:THRESHOLD_SAMPLE]
            _hold(stage.chunker, Sequences.of(prefix, prefix == START, sample.longest))
    return model
