"""The top level of a config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from hchunk.config.arm import ArmConfig, TrainingConfig
from hchunk.config.base import Context, Count, Name, Parameters, Positive, Section, Whole, listed
from hchunk.config.data import DataConfig
from hchunk.config.recipes import DEFAULT_RECIPE, RecipeName

MAX_ARMS = 256


class CurveConfig(Section):
    points: Annotated[Count, Field(le=10_000)] = 10
    """How often the report's curves are scored, and boundaries recorded."""
    max_bytes: Count = 262_144
    """The size of the curves' fixed sample of the validation split."""


class RunConfig(Section):
    """What all of a run's arms share."""

    data: DataConfig
    """The corpus."""
    flops: Positive
    """The training budget of each arm. With a table of `sizes`, it defaults to the budget that suits `parameters`, or
    else to 1e12."""
    first_flops: Positive | None = None
    """The budget that sets the warm-up's length and the sample that n-grams are selected on, if it is below `flops`.
    Continuing a run sets it to that run's first budget."""
    context: Context = 4096
    """The longest window, in bytes."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    """It sets the first weights and the order of windows, but not the split or the tokenizer."""
    checkpoint_every: Count = 1000
    """The steps between checkpoints."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, or `mps`, which is untested. `auto` takes the first CUDA GPU if it can."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of training. `auto` is bfloat16 on Ampere or later, and in a compiled run on a CPU that has the
    instructions. It is float16 on a T4 or a V100."""
    compile: bool | None = None
    """null compiles if the run is long enough to repay it, and steps down if that fails. A CPU prefers its kernels."""
    strategy: Literal["auto", "single", "ddp", "fsdp"] = "auto"
    """How several processes work together."""
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] = []
    """Where metrics go, beside metrics.csv."""
    curve: CurveConfig = CurveConfig()
    """The curves of the report."""
    quote: bool = False
    """Lets report.html quote the corpus: the boundaries in a sample of the validation text, and the names of groups."""
    rival: bool = False
    """Unless an H-Net is clearly behind, also trains the strongest stock tokenizer for the corpus: Unigram, or k-mers
    on a small alphabet."""
    training: TrainingConfig = TrainingConfig()
    """The optimisation of every arm."""

    @property
    def first_budget(self) -> float:
        return min(self.first_flops or self.flops, self.flops)

    def training_of(self, arm: ArmConfig) -> TrainingConfig:
        """The run's training settings, with the arm's own on top. Their `warmup` is a share of `flops`."""
        own = self.training.model_copy(update=arm.training.model_dump(exclude_unset=True))
        return own.model_copy(update={"warmup": own.warmup * (self.first_budget / self.flops)})


class Config(RunConfig):
    arms: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")], ArmConfig] = Field(
        min_length=1, max_length=MAX_ARMS
    )
    """The models to train. A name is up to 64 letters, digits, `-` and `_`. Each arm is compared with those before
    it."""
    controls: bool = Field(False, exclude=True)
    """Adds each H-Net again with the `stride` and the `space` chunker, [at its rate](fairness.md#controls). A saved
    config holds those arms, and not this key."""
    recipe: RecipeName = Field(DEFAULT_RECIPE, exclude=True)
    """The recipe of every arm that names none. A saved config already holds every key, so a recipe changes
    nothing there."""
    parameters: Parameters | None = Field(None, exclude=True)
    """About how many parameters each arm has, embeddings included. It needs a table of `sizes`, as `auto` has."""
    start_from: Name | None = Field(None, exclude=True)
    """The model folder of every arm that has no `start_from`. If the first arm takes its layout from there, `context`
    is that model's too, unless you give one."""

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
