"""The typed config. Every key's default and meaning is written in this package, and docs/config.md is made from it."""

from hchunk.config.arm import ArmConfig, ChunkerConfig, TrainingConfig
from hchunk.config.base import Context, Section
from hchunk.config.data import DataConfig, Reading
from hchunk.config.run import Config, RunConfig
from hchunk.config.tokenizer import TokenizerConfig

__all__ = [
    "ArmConfig",
    "ChunkerConfig",
    "Config",
    "Context",
    "DataConfig",
    "Reading",
    "RunConfig",
    "Section",
    "TokenizerConfig",
    "TrainingConfig",
]
