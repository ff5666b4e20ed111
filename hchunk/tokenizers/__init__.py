"""Bytes to ids and back. Every model reads through a `Codec`, so no caller has to ask which kind of arm it has.

`Bytes` is a byte model's codec, and `Subwords` a token model's. "The library" means Hugging Face's `tokenizers`.
"""

from hchunk.tokenizers.base import Bytes, Codec, Ids
from hchunk.tokenizers.making import identity, make_tokenizer
from hchunk.tokenizers.sources import load_tokenizer
from hchunk.tokenizers.subwords import Subwords

__all__ = ["Bytes", "Codec", "Ids", "Subwords", "identity", "load_tokenizer", "make_tokenizer"]
