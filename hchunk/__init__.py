"""Train an H-Net against a BPE Transformer at matched FLOPs, and compare them in bits per byte.

The names in `__all__` are the public interface. Every submodule is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hchunk.errors import HchunkError
from hchunk.version import __version__ as __version__

if TYPE_CHECKING:
    from hchunk.api import Model, Score, evaluate, export_boundaries, load, plan, train

__all__ = ["HchunkError", "Model", "Score", "evaluate", "export_boundaries", "load", "plan", "train"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `hchunk --help` should not wait for it.
    if name in __all__:
        return getattr(importlib.import_module("hchunk.api"), name)
    raise AttributeError(f"module 'hchunk' has no attribute {name!r}")
