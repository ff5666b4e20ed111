"""The top level of a config."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
)

from hchunk.config.arm import ArmConfig
from hchunk.config.base import Context, Count, Positive, Section, Whole, listed
from hchunk.config.data import DataConfig
from hchunk.config.training import TrainingConfig


class CurveConfig(Section):
    points: Annotated[Count, Field(le=10_000)] = 10
    max_bytes: Count = 262_144


class Config(Section):
    data: DataConfig
    flops: Positive
    context: Context = 4096
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    checkpoint_every: Count = 1000
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | None = None
    strategy: Literal["auto", "single", "ddp", "fsdp"] = "auto"
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] = []
    curve: CurveConfig = CurveConfig()
    training: TrainingConfig = TrainingConfig()
    arms: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")], ArmConfig] = Field(
        min_length=1, max_length=256
    )

    @field_validator("arms", mode="before")
    @classmethod
    def _drop_null_arms(cls, arms: Any) -> Any:
        return {name: arm for name, arm in arms.items() if arm is not None} if isinstance(arms, dict) else arms

    @field_validator("arms")
    @classmethod
    def _check_arms(cls, arms: dict[str, ArmConfig]) -> dict[str, ArmConfig]:
        name, first = next(iter(arms.items()))
        if first.layout.open:
            raise ValueError(f"* matches the first arm's FLOPs per byte, so the first arm, {name}, needs a real count")
        if len({name.lower() for name in arms}) < len(arms):
            raise ValueError("names that differ only in case would share a folder on some systems")
        return arms

    def training_of(self, arm: ArmConfig) -> TrainingConfig:
        """The run's training settings, with the arm's own on top."""
        return self.training.model_copy(update=arm.training.model_dump(exclude_unset=True))
