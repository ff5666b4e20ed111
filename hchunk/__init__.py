"""Train an H-Net against a BPE Transformer at matched FLOPs, and compare them in bits per byte.

The names in `__all__` are the public interface. So are those of `hchunk.nn`, `hchunk.plugins`, `hchunk.harness` and
`hchunk.hf`. Every other submodule is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hchunk.errors import HchunkError
from hchunk.version import __version__ as __version__

if TYPE_CHECKING:
    from hchunk.bench.benchmark import benchmark as benchmark
    from hchunk.bench.serving import serving_costs as serving_costs
    from hchunk.boundaries.compare_boundaries import compare_boundaries as compare_boundaries
    from hchunk.boundaries.export_boundaries import export_boundaries as export_boundaries
    from hchunk.data.pruning import list_cache as list_cache
    from hchunk.data.pruning import prune_cache as prune_cache
    from hchunk.evaluation.evaluate import evaluate as evaluate
    from hchunk.evaluation.scoring import Score as Score
    from hchunk.integrations.accept import accept as accept
    from hchunk.integrations.convert import convert as convert
    from hchunk.loading import Model as Model
    from hchunk.loading import load as load
    from hchunk.model.plugins.registry import register as register
    from hchunk.runs.check import check as check
    from hchunk.runs.plan import plan as plan
    from hchunk.runs.plan import prepare as prepare
    from hchunk.runs.status import status as status
    from hchunk.runs.train import train as train
    from hchunk.sweeps.study import study as study
    from hchunk.sweeps.sweep import sweep as sweep
    from hchunk.tokenizers.compare_tokenizers import compare_tokenizers as compare_tokenizers
    from hchunk.tokenizers.inspect_tokenizers import inspect_tokenizers as inspect_tokenizers
    from hchunk.tokenizers.tokenizer import Tokenizer as Tokenizer
    from hchunk.tokenizers.tokenizer import load_tokenizer as load_tokenizer
    from hchunk.tokenizers.tokenizer import train_tokenizer as train_tokenizer

_MODULES = {
    "Model": "loading",
    "Score": "evaluation.scoring",
    "Tokenizer": "tokenizers.tokenizer",
    "accept": "integrations.accept",
    "benchmark": "bench.benchmark",
    "check": "runs.check",
    "compare_boundaries": "boundaries.compare_boundaries",
    "compare_tokenizers": "tokenizers.compare_tokenizers",
    "convert": "integrations.convert",
    "evaluate": "evaluation.evaluate",
    "export_boundaries": "boundaries.export_boundaries",
    "inspect_tokenizers": "tokenizers.inspect_tokenizers",
    "list_cache": "data.pruning",
    "load": "loading",
    "load_tokenizer": "tokenizers.tokenizer",
    "plan": "runs.plan",
    "prepare": "runs.plan",
    "prune_cache": "data.pruning",
    "register": "model.plugins.registry",
    "serving_costs": "bench.serving",
    "status": "runs.status",
    "study": "sweeps.study",
    "sweep": "sweeps.sweep",
    "train": "runs.train",
    "train_tokenizer": "tokenizers.tokenizer",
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
