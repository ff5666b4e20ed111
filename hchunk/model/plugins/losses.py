"""`Predictions` lives in parts.py."""

from hchunk.model.plugins.parts import Predictions

__all__ = ["Predictions"]
