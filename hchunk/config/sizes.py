"""The keys `sizes` and `size`: `flops` picks a row of a table, which gives the keys that a config leaves out.

The preset `auto` has such a table. A saved config holds the values, and neither of the two keys.
"""

import math
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from hchunk.config.base import Context, Count, Positive, Section, Size, Whole
from hchunk.config.layout import MAX_BLOCKS, stages_in
from hchunk.config.recipes import recipe_of
from hchunk.config.tokenizer import Vocabulary, keys_of
from hchunk.errors import HchunkError

MAIN = "C1T*"  # the main network of an arm that gives no layout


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


class SizeTable(Section):
    flops: Positive
    sizes: Annotated[list[SizeRow], Field(min_length=1, max_length=256)]
    size: Whole = 0

    @field_validator("sizes")
    @classmethod
    def _check_order(cls, rows: list[SizeRow]) -> list[SizeRow]:
        if [row.flops for row in rows] != sorted({row.flops for row in rows}):
            raise ValueError("each row's budget must be larger than the one before")
        return rows

    @property
    def home(self) -> int:
        """The number of the row whose budget is nearest, as a ratio."""
        return min(range(len(self.sizes)), key=lambda number: abs(math.log(self.sizes[number].flops / self.flops)))

    @property
    def steps(self) -> range:
        """The values that `size` can take."""
        return range(-self.home, len(self.sizes) - self.home)

    def fill_run(self, run: dict[str, Any]) -> dict[str, Any]:
        """Return a run's keys, with the budget's context, batch and learning rates where it leaves them out."""
        if self.size not in self.steps:
            span = f"{self.steps[0]} to {self.steps[-1]}"
            raise HchunkError(f"size: at {self.flops:.3g} FLOPs, the table has sizes from {span} (it is {self.size}).")
        row = self.sizes[self.home]
        run = {"context": row.context} | run
        if isinstance(training := run.get("training", {}), dict):
            rates = {"muon_lr": row.muon_lr, "adamw_lr": row.adamw_lr}
            run["training"] = {"batch_size": _batch_size(row, run["context"]), **rates} | training
        return run

    def fill_arm(self, arm: dict[str, Any], *, is_first: bool) -> dict[str, Any]:
        """Return an arm's keys, with the layout, widths, table and vocabulary of its size where it leaves them out."""
        row = self.sizes[self.home + self.size]
        tokenizer = arm.get("tokenizer")
        outer = f"C{row.byte_depth}"
        layout = _at_depth(arm.get("layout", [MAIN] if tokenizer is not None else [outer, [MAIN], outer]), row.depth)
        width = _widths(row, stages_in(layout))
        if not is_first:
            rows: int | str = "match"
        elif tokenizer is not None:
            rows = row.ngram_rows
        else:  # With no token arm, the table is as large as a token arm's embedding, table and head together.
            rows = (2 * row.vocab_size + row.ngram_rows) * row.width // width[0]
        keys = recipe_of(arm).arm | arm
        hashes_bytes = tokenizer is None and keys.get("ngrams") != [] and keys.get("ngram_table") == "hashed"
        orders = {"ngrams": row.orders} if hashes_bytes else {}
        filled = {"width": width, "ngram_rows": rows} | orders | arm | {"layout": layout}
        if isinstance(tokenizer, dict):
            # An outside tokenizer is cut to the budget's vocabulary, unless the config has its own `cut_to`.
            has_own_cut = tokenizer.get("source") and "cut_to" in tokenizer
            known = keys_of(tokenizer) - ({"vocab_size"} if has_own_cut else set())
            sizes = {"vocab_size": row.vocab_size, "max_bytes": _sample_bytes(row.vocab_size)}
            filled["tokenizer"] = {key: value for key, value in sizes.items() if key in known} | tokenizer
        return filled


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
