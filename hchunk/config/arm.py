"""One entry of `arms`, and the `training` section, which a run and each of its arms can have."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WrapValidator,
    field_serializer,
    model_validator,
)

from hchunk.config.base import ByLevel, Count, Name, Positive, Section, Share, Size, Weight, Whole, listed, one_or_more
from hchunk.config.layout import Layout, stages_in
from hchunk.config.recipes import DEFAULT_RECIPE, RATE_FOLLOWS_TEXT, RecipeName, recipe_of
from hchunk.config.tokenizer import TokenizerConfig, Vocabulary

Blocks = Annotated[Layout, PlainValidator(Layout.parse), PlainSerializer(lambda layout: layout.nested())]

# Each of these keys has one value for all levels, or one for each.
BY_LEVEL = ("attention_window", "rotary_share", "state_size", "expansion")
# These keys decide what the n-gram table and the copier hold.
TABLE_KEYS = ("ngrams", "ngram_rows", "ngram_table", "ngram_slices", "copy_orders")
# These keys decide what the head's rows and the output table mean.
OUTPUT_KEYS = ("output_rows", "output_orders", "output_slots", "frequent_units")

COPY_ORDERS = [1, 2, 3, 4, 6, 8, 12, 16, 24]
MATCH = 0  # What `ngram_rows: match` is until a plan has filled it in.
NgramRows = Annotated[
    Count,
    Field(le=2**30),
    WrapValidator(lambda rows, check: MATCH if rows == "match" else check(rows)),
    PlainSerializer(lambda rows: rows or "match"),
]


class TrainingConfig(Section):
    batch_size: Count = 16
    """A step takes windows up to `batch_size * context` bytes, however many processes share it."""
    micro_batch: Count | None = None
    """About the most full windows in one pass of one process. It halves by itself until a pass fits in memory."""
    activation_checkpointing: bool = False
    """Saves memory by computing each block twice."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimiser of the hidden matrices. The other weights always have AdamW, so `adamw` is the paper's choice."""
    muon_lr: Positive = 0.02
    """Muon's peak learning rate."""
    adamw_lr: Positive = 0.006
    """AdamW's peak learning rate."""
    embedding_multiplier: Weight = 20
    """A factor on `adamw_lr`, for embeddings and n-gram tables."""
    embedding_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """AdamW's second-moment decay for those. Nearer 1, a rare n-gram's steps shrink as it is seen again."""
    router_multiplier: Weight = 0.2
    """A factor on `adamw_lr`, for routers."""
    weight_decay: Weight = 0
    """It applies to the hidden matrices."""
    warmup: Share = 0.035
    """The share of the budget over which the learning rates rise."""
    decay: Share = 0.6
    """The last share, over which they fall linearly to zero."""
    clip: Positive = 1
    """The largest norm of a step's gradient."""


class EntropyModelConfig(Section):
    layout: Blocks = Layout(("C1",))
    """One stack."""
    width: Annotated[Size, Field(multiple_of=8)] | None = None
    """null is half the outermost width. The model has an n-gram table like the arm's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.layout.stages or self.layout.open:
            raise ValueError(f"layout {self.layout} must be one stack with real counts, such as [C1] or [W2]")
        return self


class ChunkerConfig(Section):
    kind: Name = "learned"
    """`learned`, one of the controls `stride`, `space` and `entropy`, or a plug-in."""
    bytes_per_chunk: Annotated[float, Field(gt=1, le=4096)] | None = None
    """The target rate of all stages together. The default recipe sets 5. null takes the bytes per token of the first
    token arm that is not `word`, `char` or `kmer`, or else of a default BPE. `space` has no target."""
    min_positions: Annotated[float, Field(ge=1, le=4096)] = 1
    """Raises `bytes_per_chunk` until a chunk has this many characters, in an arm that reads `characters`. A saved
    config holds the raised rate, and 1 here."""
    pooling: Literal["select", "mean", "max"] = "select"
    """How a chunk's positions become one."""
    ratio_weight: Weight = 0
    """The weight of a router's ratio loss. Alone, that loss misses the rate by a few percent."""
    guidance: Weight = 0.03
    """The weight of a router's guidance loss."""
    guidance_unit: Literal["byte", "character"] = "character"
    """What guidance compares the entropy of. With `character`, it favours only starts that end a UTF-8 character."""
    controller: bool = True
    """Holds a router to its rate by moving its threshold. `entropy` always does that."""
    max_length: Annotated[Size, Field(ge=2)] | None = None
    """The most positions in a chunk, at each stage. The default recipe sets 32. It cannot be under a stage's target."""
    entropy_model: EntropyModelConfig | None = None
    """The small byte model of the `entropy` chunker."""


class StartConfig(Section):
    """The trained model whose weights an arm starts from."""

    model: Name
    """A model folder of the same shape."""
    embeddings_only: bool = False
    """Freezes all between the embedding and the head."""
    flops: Annotated[Whole, Field(ge=0)] | None = 0
    """What that model cost. hchunk fills it in, with null for a model that it did not train."""

    @model_validator(mode="before")
    @classmethod
    def _from_folder(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given


class ArmConfig(Section):
    layout: Blocks
    """`[stack]` or `[encoder, [inner layout], decoder]`, where a stack is letters with counts, such as `C1W2`. One
    count may be `*`, which matches the first arm's FLOPs per byte."""
    width: ByLevel
    """The width of each level, outermost first. Each is a multiple of 8."""
    tokenizer: TokenizerConfig | None = None
    """Makes it a token arm. `{}` is a byte-level BPE."""
    chunker: ChunkerConfig | None = None
    """How a layout with an inner level finds its chunks."""
    # A recipe only supplies defaults, so a saved config holds those and not the recipe's name.
    recipe: RecipeName = Field(DEFAULT_RECIPE, exclude=True)
    """A set of defaults, from the table below, in place of the run's. A key that you give still wins."""
    characters: bool = False
    """Lets an H-Net take one step for a character of several bytes. hchunk [switches it
    off](architecture.md#characters) where that would not help."""
    alphabet_size: Vocabulary = 256
    """The number of bytes and of such characters. hchunk fills it in."""
    bytes_per_position: Annotated[float, Field(ge=1, le=4)] = 1
    """The bytes in such a step, on average. hchunk fills it in."""
    ngrams: Annotated[list[Annotated[Whole, Field(ge=2, le=32)]], BeforeValidator(listed)] = [2, 3, 4, 5, 6, 7]
    """The orders of the n-grams that add to the embedding, or `[]` for none."""
    ngram_rows: NgramRows = MATCH
    """The rows of their table. `match` gives the arm the first arm's number of parameters. If the first arm has `match`
    too, all arms grow until each table has a row for each token, or with no token arm, until it is half its model."""
    ngram_table: Literal["hashed", "selected"] = "selected"
    """`hashed` lets all n-grams share the table. `selected` gives it to the most informative ones of the training
    text."""
    ngram_slices: Annotated[Count, Field(le=8)] = 3
    """A row of the table holds this many n-grams. Each adds to one slice of the embedding, which its order picks."""
    copy_orders: Annotated[list[Annotated[Whole, Field(ge=1, le=32)]], BeforeValidator(listed)] = COPY_ORDERS
    """The orders of the n-grams that copying looks for earlier in the window, or `[]` for no copying."""
    output_rows: Annotated[Whole, Field(ge=0, le=2**24)] | None = 0
    """The rows of the output table, or 0 for none. Each is a vector for one pair of a context and the next unit. null
    gives a row for each token of the first token arm, or else 2,500."""
    output_orders: Annotated[
        list[Annotated[Whole, Field(ge=1, le=32)]], BeforeValidator(listed), Field(min_length=1)
    ] = [1, 2, 3, 4, 5]
    """The lengths of those contexts."""
    output_slots: Annotated[Count, Field(le=256)] = 32
    """The most pairs that one position scores, and the number that it is charged for."""
    frequent_units: Annotated[Whole, Field(ge=0)] | None = None
    """The head scores about this many units directly, and the others by their group. null scores them all."""
    projections: bool = True
    """If false, widths change by the paper's padding and slicing, and may not shrink inwards."""
    identity_skip: bool = True
    """Adds the encoder's output itself to the skip path."""
    heads: ByLevel | None = None
    """The attention heads of each level. null gives the widest heads of at most 64. A head's width is a multiple of 8,
    at most 256."""
    mlp_width: Annotated[list[Annotated[Whole, Field(ge=0, le=65_536)] | None], BeforeValidator(listed)] | None = None
    """The MLP's width at each level. null leaves it to `mlp_ratio`, and 0 gives the level no MLPs. A 0 alone stands
    for the outermost level."""
    mlp_ratio: Annotated[float, Field(gt=0, le=64)] | None = None
    """The MLP's width over the level's, to a multiple of 8. null is 8/3, rounded up to a multiple of 64."""
    attention_window: Annotated[int | list[int], one_or_more(Size)] = 128
    """The positions that a `W` block sees, its own included. It can be a list by level, as can the next three."""
    rotary_share: Annotated[float | list[float], one_or_more(Share)] = 1
    """The share of each attention head's channels that rotary positions turn."""
    state_size: Annotated[int | list[int], one_or_more(Size)] = 64
    """The size of Mamba-2's state."""
    expansion: Annotated[int | list[int], one_or_more(Annotated[Count, Field(le=16)])] = 2
    """Mamba-2's inner width over the level's."""
    qk_norm: bool = True
    """Normalises attention's queries and keys."""
    biases: bool = False
    """Gives a bias to Mamba-2's convolution and to the skip path's projection."""
    norm_epsilon: Positive = 1e-6
    """The epsilon of the RMSNorms in blocks and after stacks."""
    level_multipliers: Annotated[list[Weight], BeforeValidator(listed)] | None = None
    """By level, a factor on the learning rates. The embedding and the head belong to the outermost."""
    training: TrainingConfig = TrainingConfig()
    """This arm's own `training` keys, which win over the run's."""
    start_from: StartConfig | None = None
    """A trained model to take the weights from, or just its folder. The arm also takes the settings of that
    model's table, and with no `layout`, every key that it leaves out."""
    losses: dict[Name, Weight] = {}
    """Plug-in losses, each by its name, with its weight."""
    options: dict[Name, dict[str, Any]] = {}
    """The options of each plug-in, under its name."""

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        arm = recipe_of(given).fill(given)
        if arm.get("mlp_width") in (0, "0", [0], ["0"]):
            arm["mlp_width"] = [0, *[None] * stages_in(arm.get("layout"))]
        return arm

    @model_validator(mode="after")
    def _check(self) -> Self:
        levels = self.layout.stages + 1
        varied = [key for key in BY_LEVEL if isinstance(getattr(self, key), list)]
        for key in ("width", "heads", "mlp_width", "level_multipliers", *varied):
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
        if self.chunker and self.chunker.kind in RATE_FOLLOWS_TEXT and self.chunker.bytes_per_chunk:
            raise ValueError(f"the {self.chunker.kind} chunker's rate follows the text: remove chunker.bytes_per_chunk")
        if self.chunker and self.chunker.kind == "entropy" and self.layout.stages > 1:
            raise ValueError(f"the entropy chunker makes one stage, and layout {self.layout} has {self.layout.stages}")
        if self.chunker and self.chunker.entropy_model and self.chunker.kind != "entropy":
            raise ValueError("chunker.entropy_model needs chunker.kind=entropy")
        if not self.projections and self.width != sorted(self.width):
            raise ValueError("without projections, width cannot shrink towards the inner levels")
        return self

    def at_level(self, key: str, level: int) -> Any:
        """The value that a key of `BY_LEVEL` has at one level."""
        values = getattr(self, key)
        return values[level] if isinstance(values, list) else values

    @property
    def selects_ngrams(self) -> bool:
        return bool(self.ngrams) and self.ngram_table == "selected"

    @property
    def stage_rate(self) -> float:
        """Each stage's target, in positions a chunk. It is 1 for a chunker that has no target."""
        rate = self.chunker and self.chunker.bytes_per_chunk
        return (rate / self.bytes_per_position) ** (1 / self.layout.stages) if rate else 1.0

    @property
    def entropy_model(self) -> "ArmConfig":
        """The byte model of an entropy chunker. By default it is half as wide as the outermost level."""
        own = (self.chunker and self.chunker.entropy_model) or EntropyModelConfig()
        width = own.width or -(-self.width[0] // 16) * 8
        return self.model_copy(update={"layout": own.layout, "width": [width], "heads": None, "mlp_width": None})

    @field_serializer("training")
    def _own_keys(self, training: TrainingConfig) -> dict[str, Any]:
        return training.model_dump(exclude_unset=True)
