"""Bytes to ids and back. A byte model reads through `Bytes`, so nothing above asks which kind of arm it has."""

from hchunk.tokenizers.base import Bytes, Codec, Ids
from hchunk.tokenizers.making import identity, make_tokenizer
from hchunk.tokenizers.sources import load_tokenizer
from hchunk.tokenizers.subwords import Subwords

__all__ = ["Bytes", "Codec", "Ids", "Subwords", "identity", "load_tokenizer", "make_tokenizer"]
