"""What a model folder records of the run that made it."""

from typing import Annotated

from pydantic import BeforeValidator

from hchunk.config import DataConfig, Section
from hchunk.config.migrations import as_stored


class Origin(Section):
    """How a model was trained."""

    data: Annotated[DataConfig, BeforeValidator(as_stored)]
    train_hash: str
    held_out_hash: str
    budget: float
    flops: int
    steps: int
    bytes_trained: int
    epochs: float
    seconds: float
    seed: int
    setups: tuple[str, ...] = ()  # the hardware and the precision; more than one if a resumed run changed them
