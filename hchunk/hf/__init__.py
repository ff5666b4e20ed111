"""hchunk's models in transformers. Importing this module registers the model type "hchunk" with its Auto classes.

`hchunk convert MODEL --to transformers` writes the folders that they open. The names in `__all__` are public.
"""

from hchunk.errors import require

_transformers = require("transformers", "hf")

from hchunk.hf.model import HchunkConfig, HchunkForCausalLM  # noqa: E402

__all__ = ["HchunkConfig", "HchunkForCausalLM"]

_transformers.AutoConfig.register(HchunkConfig.model_type, HchunkConfig, exist_ok=True)
_transformers.AutoModelForCausalLM.register(HchunkConfig, HchunkForCausalLM, exist_ok=True)
