"""The `data` section."""

from typing import Literal

from hchunk.config.base import Count, Paths, Section

STDLIB = "builtin:stdlib"

DataFormat = Literal["auto", "text", "jsonl"]


class Reading(Section):
    """How files become documents."""

    field: str = "text"
    format: DataFormat = "auto"


class DataConfig(Reading):
    train: Paths
    validation: Paths | None = None
    test: Paths | None = None
    holdout_bytes: Count = 2_000_000
