"""TEMPORARY"""

from typing import Any
from hchunk.config import resolve as _r
from hchunk.config.base import validate as validate
from hchunk.config.resolve import ConfigSource as ConfigSource, presets as presets
from hchunk.config.resolve import resolve as read_config
from hchunk.config.trees import overridden as overridden
from hchunk.config.trees import as_text

Template = _r.Draft
Template.config = lambda self, o=(): read_config(self, o)


def as_override(k: str, v: Any) -> str:
    return f"{k}={as_text(v, k)}"
