"""The table `sizes`. The budget picks a row, which gives the keys that a config leaves out.

`size` or `parameters` takes the arms' shape from another row. The preset `auto` has such a table. A saved config holds
the values that the table gave, and none of these keys.
"""

import math
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from hchunk.config.base import Context, Count, Parameters, Positive, Section, Size, Whole
from hchunk.config.layout import MAX_BLOCKS, stages_in
from hchunk.config.recipes import GROUPED, recipe_of
from hchunk.config.tokenizer import Vocabulary, keys_of
from hchunk.errors import HchunkError

MAIN = "C1T*"  # the main network of an arm that gives no layout
DEFAULT_FLOPS = 1e12
PLAIN_HEAD_SHARE = 0.4  # of a grouped head's vocabulary, which suits a head that scores every token
MOST_STRETCH = 2  # `parameters` may be this many times those of the largest row.


class SizeRow(NamedTuple):
    """The sizes and the training settings that suit one budget."""

    flops: Positive
    # The shape, which `size` takes from another row.
    depth: Annotated[Count, Field(le=MAX_BLOCKS)]
    width: Size
    byte_depth: Annotated[Count, Field(le=MAX_BLOCKS)]
    byte_width: Size
    vocab_size: Vocabulary
    ngram_rows: Count  # of a token arm. A byte model's table then brings it to the same parameters.
    orders: list[Count]  # of a byte model's n-grams, if they are hashed. A small table has room for few.
    # The training, which follows the budget alone.
    context: Context
    batch_size: Count
    muon_lr: Positive
    adamw_lr: Positive
    # Of an H-Net's output table. A row that has them was sized for the recipe `grouped`, and gives its keys.
    output_rows: Annotated[Whole, Field(ge=0)] = 0
    mlp_ratio: Annotated[Positive, Field(le=64)] | None = None  # part of the shape

    @property
    def block_parameters(self) -> int:
        """Those of one block of the main network, counted at an `mlp_ratio` of 2 if the row has none."""
        return round((4 + 3 * (self.mlp_ratio or 2)) * self.width**2)

    @property
    def parameters(self) -> int:
        """About those of the token arm of `auto`: its embedding, head and table, and the blocks of MAIN."""
        table = self.ngram_rows * (self.width - self.width % GROUPED.token_arm["ngram_slices"])
        return int(2 * self.vocab_size * self.width + table + (1 + self.depth) * self.block_parameters)

    def for_plain_head(self) -> "SizeRow":
        """Move parameters from the vocabulary to the table, or a plain head would take most of the FLOPs."""
        size = min(self.vocab_size, max(384, 64 * round(PLAIN_HEAD_SHARE * self.vocab_size / 64)))
        return self._replace(vocab_size=size, ngram_rows=self.ngram_rows + 2 * (self.vocab_size - size))

    def resized(self, parameters: int) -> "SizeRow":
        """Change the depth and the table to come near `parameters`. The widths stay, so that heads keep their size."""
        row = self._replace(ngram_rows=max(1, round(self.ngram_rows * parameters / self.parameters)))
        row = row._replace(depth=max(1, row.depth + round((parameters - row.parameters) / row.block_parameters)))
        # At a depth of 1 only the table can shrink further, and it keeps at least half its rows.
        excess = max(0, row.parameters - parameters) // row.width if row.depth == 1 else 0
        return row._replace(ngram_rows=row.ngram_rows - min(excess, row.ngram_rows // 2))


def _nearest(rows: list[SizeRow], parameters: int) -> SizeRow:
    return min(rows, key=lambda row: abs(math.log(row.parameters) - math.log(parameters)))


def _default_flops(keys: dict[str, Any]) -> float:
    """The budget that suits `parameters`. It grows as their square, since the text should grow with the model."""
    if not (parameters := keys.get("parameters")):
        return DEFAULT_FLOPS
    row = _nearest(keys["sizes"], parameters)
    return float(f"{row.flops * (parameters / row.parameters) ** 2:.2g}")


class SizeTable(Section):
    sizes: Annotated[list[SizeRow], Field(min_length=1, max_length=256)]
    sizes_measured: tuple[Positive, Positive] | None = None  # the first and last budget of the rows that rest on runs
    size: Whole = 0
    parameters: Parameters | None = None
    flops: Positive = Field(default_factory=_default_flops)

    @field_validator("sizes")
    @classmethod
    def _check_order(cls, rows: list[SizeRow]) -> list[SizeRow]:
        if [row.flops for row in rows] != sorted({row.flops for row in rows}):
            raise ValueError("each row's budget must be larger than the one before")
        return rows

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.parameters is None:
            return self
        if "size" in self.model_fields_set:
            raise ValueError("parameters and size both choose the arms' shape, so give only one. A study sets size")
        counts = [row.parameters for row in self.sizes]
        least, most = min(counts), MOST_STRETCH * max(counts)
        if not least <= self.parameters <= most:
            raise ValueError(f"parameters: the table reaches from {least:,} to {most:,} (it is {self.parameters:,})")
        return self

    @property
    def home(self) -> int:
        """The number of the row whose budget is nearest, as a ratio."""
        return min(range(len(self.sizes)), key=lambda number: abs(math.log(self.sizes[number].flops / self.flops)))

    @property
    def steps(self) -> range:
        """The values that `size` can take."""
        return range(-self.home, len(self.sizes) - self.home)

    @property
    def shape(self) -> SizeRow:
        """The row that gives the arms' shape."""
        if self.parameters:
            return _nearest(self.sizes, self.parameters).resized(self.parameters)
        return self.sizes[self.home + self.size]

    @property
    def unmeasured(self) -> str | None:
        """Say so if the shape or the training settings come from a row that rests on no run."""
        if self.sizes_measured is None:
            return None
        first, last = sorted(self.sizes_measured)
        rows = {"sizes": self.shape, "batch and learning rates": self.sizes[self.home]}
        if not (parts := [part for part, row in rows.items() if not first <= row.flops <= last]):
            return None
        return (
            f"These {', '.join(parts)} have never been measured. "
            f"The table of sizes was fitted to runs only from {first:.3g} to {last:.3g} FLOPs."
        )

    def fill_run(self, run: dict[str, Any]) -> dict[str, Any]:
        """Return a run's keys less the table's, with the budget, context, batch and rates where it leaves them out."""
        if self.size not in self.steps:
            span = f"{self.steps[0]} to {self.steps[-1]}"
            raise HchunkError(f"size: at {self.flops:.3g} FLOPs, the table has sizes from {span} (it is {self.size}).")
        row = self.sizes[self.home]
        own = {key: value for key, value in run.items() if key not in ("size", "sizes", "sizes_measured")}
        run = {"context": row.context} | own | {"flops": self.flops}
        if isinstance(training := run.get("training", {}), dict):
            rates = {"muon_lr": row.muon_lr, "adamw_lr": row.adamw_lr}
            run["training"] = {"batch_size": _batch_size(row, run["context"]), **rates} | training
        return run

    def fill_arm(self, arm: dict[str, Any], *, is_first: bool) -> dict[str, Any]:
        """Return an arm's keys, with the layout, widths, table and vocabulary of its size where it leaves them out."""
        row, tokenizer = self.shape, arm.get("tokenizer")
        outer = f"C{row.byte_depth}"
        layout = _at_depth(arm.get("layout", [MAIN] if tokenizer is not None else [outer, [MAIN], outer]), row.depth)
        width, grouped = _widths(row, stages_in(layout)), self._grouped_keys(arm | {"layout": layout})
        keys = recipe_of(arm).arm | grouped | arm
        if row.output_rows and keys.get("frequent_units") is None and not arm.get("start_from"):
            row = row.for_plain_head()
        if not is_first:
            rows: int | str = "match"
        elif tokenizer is not None:
            rows = row.ngram_rows
        else:  # With no token arm, the table is as large as a token arm's embedding, table and head together.
            rows = (2 * row.vocab_size + row.ngram_rows) * row.width // width[0]
        hashes_bytes = tokenizer is None and keys.get("ngrams") != [] and keys.get("ngram_table") == "hashed"
        orders = {"ngrams": row.orders} if hashes_bytes else {}
        shape = {"width": width, "ngram_rows": rows, "mlp_ratio": row.mlp_ratio}
        filled = shape | grouped | orders | arm | {"layout": layout}
        if isinstance(tokenizer, dict):
            # An outside tokenizer is cut to the budget's vocabulary, unless the config has its own `cut_to`.
            has_own_cut = tokenizer.get("source") and "cut_to" in tokenizer
            known = keys_of(tokenizer) - ({"vocab_size"} if has_own_cut else set())
            sizes = {"vocab_size": row.vocab_size, "max_bytes": _sample_bytes(row.vocab_size)}
            filled["tokenizer"] = {key: value for key, value in sizes.items() if key in known} | tokenizer
        return filled

    def _grouped_keys(self, arm: dict[str, Any]) -> dict[str, Any]:
        """Return what the recipe `grouped` adds, if the budget's row is sized for it and the arm selects n-grams.

        The budget decides, and not `size`, so that all arms of a study have the same kind of head.
        """
        home = self.sizes[self.home]
        if not home.output_rows or recipe_of(arm).arm.get("ngram_table") == "hashed":
            return {}
        keys = GROUPED.keys_for(arm)
        keys |= {"output_rows": self.shape.output_rows or home.output_rows} if "output_rows" in keys else {}
        # A model that the arm starts from supplies its head and its tables.
        return {key: value for key, value in keys.items() if key == "mlp_width" or not arm.get("start_from")}


def _batch_size(row: SizeRow, context: Any) -> int:
    """Scale the row's batch so that a step has the same number of bytes at any context."""
    try:
        return max(1, round(row.batch_size * row.context / float(context)))
    except (TypeError, ValueError, ArithmeticError):  # The config's own check will name the fault.
        return row.batch_size


def _sample_bytes(vocab_size: int) -> int:
    """The size of a tokenizer's training sample, which gives an average token about a thousand uses."""
    return min(max(4_000_000, 4_000 * vocab_size), 200_000_000)


def _at_depth(layout: Any, depth: int) -> Any:
    if isinstance(layout, list):
        return [_at_depth(part, depth) for part in layout]
    return layout.replace("*", str(depth)) if isinstance(layout, str) else layout


def _widths(row: SizeRow, stages: int) -> list[int]:
    """The width of each level, rising in equal ratios from the byte level to the main network."""
    ratio = row.width / row.byte_width
    return [*(8 * round(row.byte_width * ratio ** (level / stages) / 8) for level in range(stages)), row.width]
