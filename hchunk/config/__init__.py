"""The typed config. Every default is written here, once; docs/config.md explains each key."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from hchunk.layout import Layout

STDLIB = "builtin:stdlib"


def _number(value: Any) -> Any:
    """Let a whole number be written as 1e7."""
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


def _listed(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in values]


Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Whole, Field(gt=0)]
Size = Annotated[Count, Field(le=65_536)]
Sizes = Annotated[list[Size], BeforeValidator(_listed)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Paths = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed), Field(min_length=1)]
Context = Annotated[Whole, Field(ge=8, le=2**20)]
DataFormat = Literal["auto", "text", "jsonl"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Reading(Section):
    """How files become documents."""

    field: str = "text"
    format: DataFormat = "auto"


class DataConfig(Reading):
    train: Paths
    validation: Paths | None = None
    test: Paths | None = None
    holdout_bytes: Count = 2_000_000


class TokenizerConfig(Section):
    kind: Literal["bpe"] = "bpe"
    vocab_size: Annotated[Whole, Field(ge=256, le=2**20)] = 8192
    # Beyond 2**31 bytes, the trainer's pair counts can overflow.
    max_bytes: Annotated[Count, Field(le=2_000_000_000)] = 50_000_000


class ChunkerConfig(Section):
    kind: Literal["learned", "stride", "space"] = "learned"
    bytes_per_chunk: Annotated[float, Field(gt=1, le=4096)] | None = None
    pooling: Literal["select", "mean", "max"] = "select"
    ratio_weight: Weight = 1
    guidance: Weight = 0.3


class TrainingConfig(Section):
    batch_size: Count = 16
    muon_lr: Positive = 0.02
    adamw_lr: Positive = 0.006
    embedding_multiplier: Weight = 20
    router_multiplier: Weight = 0.2
    weight_decay: Weight = 0
    warmup: Share = 0.035
    decay: Share = 0.6
    clip: Positive = 1


TOKEN_NGRAMS = [2]
PAPER_RECIPE: dict[str, Any] = {"ngrams": [], "projections": False, "identity_skip": False}
PAPER_CHUNKER: dict[str, Any] = {"guidance": 0, "ratio_weight": 0.03}


class ArmConfig(Section):
    layout: Annotated[Layout, PlainValidator(Layout.parse), PlainSerializer(lambda layout: layout.nested())]
    width: Sizes
    tokenizer: TokenizerConfig | None = None
    chunker: ChunkerConfig | None = None
    # A recipe only supplies defaults, so a saved config holds those and not the recipe's name.
    recipe: Literal["default", "paper"] = Field("default", exclude=True)
    ngrams: Annotated[list[Annotated[Whole, Field(ge=2, le=32)]], BeforeValidator(_listed)] = [2, 3, 4, 6, 8]
    ngram_rows: Annotated[Count, Field(le=2**30)] = 262_144
    projections: bool = True
    identity_skip: bool = True
    heads: Sizes | None = None
    mlp_width: Sizes | None = None
    attention_window: Size = 128
    state_size: Size = 64
    level_multipliers: Annotated[list[Weight], BeforeValidator(_listed)] | None = None
    training: TrainingConfig = TrainingConfig()

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        paper = given.get("recipe") == "paper"
        defaults = PAPER_RECIPE if paper else {} if given.get("tokenizer") is None else {"ngrams": TOKEN_NGRAMS}
        chunker, layout = given.get("chunker"), given.get("layout")
        if chunker is None and isinstance(layout, list) and len(layout) > 1:
            chunker = {}
        if paper and isinstance(chunker, dict):
            chunker = PAPER_CHUNKER | chunker
        return defaults | given | {"chunker": chunker}

    @model_validator(mode="after")
    def _check(self) -> Self:
        levels = self.layout.stages + 1
        for key in ("width", "heads", "mlp_width", "level_multipliers"):
            if (values := getattr(self, key)) is not None and len(values) != levels:
                raise ValueError(f"{key} needs one entry for each level of layout {self.layout}, so {levels} of them")
        for width, heads in zip(self.width, self.heads or [1] * levels, strict=True):
            if width % (8 * heads):
                raise ValueError(f"width {width} must be a multiple of 8" + (f" x {heads} heads" if self.heads else ""))
            if self.heads and width // heads > 256:
                raise ValueError(f"{heads} heads are too few for width {width}: a head is at most 256 wide")
        if self.layout.stages and self.tokenizer:
            raise ValueError("an arm has a tokenizer or a layout that chunks bytes, not both")
        if self.chunker and not self.layout.stages:
            raise ValueError(f"layout {self.layout} has no inner level for the chunker; try [C2, [T8], C1W1]")
        if self.chunker and self.chunker.kind == "space" and self.chunker.bytes_per_chunk:
            raise ValueError("the space chunker's rate follows the text: remove chunker.bytes_per_chunk")
        if not self.projections and self.width != sorted(self.width):
            raise ValueError("without projections, width cannot shrink towards the inner levels")
        return self

    @property
    def needs_rate(self) -> bool:
        """Whether the chunker's target is still to be taken from the BPE."""
        return self.chunker is not None and self.chunker.kind != "space" and self.chunker.bytes_per_chunk is None

    @field_serializer("training")
    def _own_keys(self, training: TrainingConfig) -> dict[str, Any]:
        return training.model_dump(exclude_unset=True)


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
    curve: CurveConfig = CurveConfig()
    training: TrainingConfig = TrainingConfig()
    arms: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")], ArmConfig] = Field(min_length=1)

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
