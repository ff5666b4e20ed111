"""Train an H-Net against a BPE Transformer at matched FLOPs, and compare them in bits per byte.

The names in `__all__` are the public interface. So are those of `hchunk.nn`, `hchunk.plugins`, `hchunk.harness` and
`hchunk.hf`. Every other submodule is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hchunk.errors import HchunkError
from hchunk.version import __version__ as __version__

if TYPE_CHECKING:
    from hchunk.bench.suite import benchmark as benchmark
    from hchunk.comparison.evaluate import evaluate as evaluate
    from hchunk.data.pruning import list_cache as list_cache
    from hchunk.data.pruning import prune_cache as prune_cache
    from hchunk.evaluation.score import Score as Score
    from hchunk.integrations.conversion import convert as convert
    from hchunk.integrations.edits import accept as accept
    from hchunk.loading import Model as Model
    from hchunk.loading import compare_boundaries as compare_boundaries
    from hchunk.loading import export_boundaries as export_boundaries
    from hchunk.loading import load as load
    from hchunk.registry import register as register
    from hchunk.runs.check import check as check
    from hchunk.runs.run import train as train
    from hchunk.runs.summary import plan as plan
    from hchunk.runs.summary import prepare as prepare
    from hchunk.sweeps.study import study as study
    from hchunk.sweeps.sweep import sweep as sweep
    from hchunk.vocabulary.comparison import compare_tokenizers as compare_tokenizers
    from hchunk.vocabulary.inspection import inspect_tokenizers as inspect_tokenizers
    from hchunk.vocabulary.tokenizer import Tokenizer as Tokenizer
    from hchunk.vocabulary.tokenizer import load_tokenizer as load_tokenizer
    from hchunk.vocabulary.tokenizer import train_tokenizer as train_tokenizer

_MODULES = {
    "Model": "loading",
    "Score": "evaluation.score",
    "accept": "integrations.edits",
    "benchmark": "bench.suite",
    "Tokenizer": "vocabulary.tokenizer",
    "check": "runs.check",
    "compare_boundaries": "loading",
    "compare_tokenizers": "vocabulary.comparison",
    "convert": "integrations.conversion",
    "evaluate": "comparison.evaluate",
    "export_boundaries": "loading",
    "inspect_tokenizers": "vocabulary.inspection",
    "list_cache": "data.pruning",
    "load": "loading",
    "load_tokenizer": "vocabulary.tokenizer",
    "plan": "runs.summary",
    "prepare": "runs.summary",
    "prune_cache": "data.pruning",
    "register": "registry",
    "study": "sweeps.study",
    "sweep": "sweeps.sweep",
    "train": "runs.run",
    "train_tokenizer": "vocabulary.tokenizer",
}

_SUBMODULES = ("nn", "plugins")
__all__ = ["HchunkError"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `hchunk --help` should not wait for it.
    if name in _MODULES:
        return getattr(importlib.import_module(f"hchunk.{_MODULES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"hchunk.{name}")
    raise AttributeError(f"module 'hchunk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, *(name for name in globals() if name.startswith("__"))})
