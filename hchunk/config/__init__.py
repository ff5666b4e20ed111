"""The typed config. Every default is written in this package, once; docs/config.md explains each key."""

from hchunk.config.arm import ArmConfig
from hchunk.config.base import Context, Section
from hchunk.config.data import STDLIB, DataConfig, Reading
from hchunk.config.run import Config
from hchunk.config.tokenizer import TokenizerConfig
from hchunk.config.training import TrainingConfig

__all__ = [
    "STDLIB",
    "ArmConfig",
    "Config",
    "Context",
    "DataConfig",
    "Reading",
    "Section",
    "TokenizerConfig",
    "TrainingConfig",
]
