"""Bytes to ids and back. Every model reads through a `Codec`, so no caller has to ask which kind of arm it has.

`Bytes` and `Characters` are a byte model's codecs, and `Subwords` is a token model's. "The library" means Hugging
Face's `tokenizers`.
"""

from hchunk.tokenizers.base import Bytes, Codec, Ids
from hchunk.tokenizers.characters import Characters
from hchunk.tokenizers.making import identity, make_tokenizer
from hchunk.tokenizers.sources import load_tokenizer
from hchunk.tokenizers.subwords import Subwords

__all__ = ["Bytes", "Characters", "Codec", "Ids", "Subwords", "identity", "load_tokenizer", "make_tokenizer"]
