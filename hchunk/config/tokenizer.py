"""An arm's `tokenizer` section."""

from typing import Annotated, Literal

from pydantic import (
    Field,
)

from hchunk.config.base import Count, Section, Whole


class TokenizerConfig(Section):
    kind: Literal["bpe"] = "bpe"
    vocab_size: Annotated[Whole, Field(ge=256, le=2**20)] = 8192
    # Beyond 2**31 bytes, the trainer's pair counts can overflow.
    max_bytes: Annotated[Count, Field(le=2_000_000_000)] = 50_000_000
