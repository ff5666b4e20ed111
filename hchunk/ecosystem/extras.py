"""Imports the libraries of an optional extra."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import hchunk.kernels
from hchunk.errors import HchunkError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HchunkError(f"{module} cannot be imported ({error}). Run: pip install 'hchunk[{extra}]'") from error


def import_transformers() -> Any:
    """It imports another project's `kernels`, which ours would hide where a checkout is on the path, as for eval.py."""
    path, checkout = sys.path, Path(hchunk.kernels.__file__).resolve().parents[1]
    sys.path = [each for each in path if Path(each).resolve() != checkout]
    try:
        with suppress(ImportError):
            importlib.import_module("kernels")
    finally:
        sys.path = path
    return require("transformers", "hf")
