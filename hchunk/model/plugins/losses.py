"""An auxiliary loss: a term that training adds to the cross-entropy, and that no score includes."""

from dataclasses import dataclass

from torch import Tensor

from hchunk.model.plugins.parts import Part
from hchunk.model.sequences import Chunks, Sequences


@dataclass(frozen=True)
class LossSpec:
    width: int  # of the outermost level
    vocab_size: int


@dataclass(frozen=True)
class Predictions:
    """One forward pass in training."""

    hidden: Tensor  # [T, D], what the head reads
    logits: Tensor  # [T, vocabulary]
    targets: Tensor  # [T], the unit to predict at each position; negative in padding
    sequences: Sequences
    chunks: list[Chunks]  # one a stage, outermost first


class AuxiliaryLoss(Part):
    """An arm takes one with `losses: {NAME: WEIGHT}`. Any weights of its own are saved with the model."""

    role = "auxiliary loss"

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec.width)

    def forward(self, predictions: Predictions) -> Tensor:
        """-> [T], the loss at each position. Padding is left out afterwards."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")
