"""From an arm's `tokenizer:` settings to its tokenizer."""

from collections.abc import Iterable
from pathlib import Path

from hchunk.config import TokenizerConfig
from hchunk.tokenizers.bpe import BPE


def make_tokenizer(settings: TokenizerConfig, texts: Iterable[bytes]) -> BPE:
    """`texts` is a sample of the training split, of up to `settings.max_bytes`."""
    return BPE.train(texts, settings.vocab_size)


def load_tokenizer(path: Path) -> BPE:
    return BPE.load(path)


def identity(settings: TokenizerConfig) -> str:
    """All that a tokenizer depends on, but for its texts."""
    return settings.model_dump_json()
