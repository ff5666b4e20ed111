"""From an arm's `tokenizer:` settings to its tokenizer."""

import hashlib
import logging
import os
from collections.abc import Iterable

from hchunk.config import TokenizerConfig
from hchunk.errors import HchunkError, naming
from hchunk.tokenizers import bpe, edits, lists, unigram
from hchunk.tokenizers.sources import load_tokenizer, local, locate
from hchunk.tokenizers.subwords import Subwords

log = logging.getLogger("hchunk")

TRAINERS = {
    "bpe": bpe.train_bpe,
    "superbpe": bpe.train_superbpe,
    "unigram": unigram.train_unigram,
    "wordpiece": bpe.train_wordpiece,
    "word": lists.train_words,
    "char": lists.train_characters,
    "kmer": lists.train_kmers,
}


def needs_text(settings: TokenizerConfig) -> bool:
    return not settings.source or bool(settings.trim) or settings.trim_residues


def make_tokenizer(settings: TokenizerConfig, texts: Iterable[bytes]) -> Subwords:
    """Train or load a tokenizer. `texts` is a sample of the training split, of up to `settings.max_bytes`."""
    size = f", of {settings.expected_size:,} tokens" if settings.expected_size else ""
    task, name = "making the tokenizer", settings.source or settings.kind + size
    log.info("%s", name, extra={"task": task, "done": 0})  # The library's trainer tells nothing until it is done.
    sample = list(texts) if needs_text(settings) else []
    if settings.source:
        tokenizer = load_tokenizer(locate(settings.source))
        if settings.byte_fallback and tokenizer.loses:
            with naming(f"{settings.source}: byte_fallback"):
                tokenizer = edits.with_byte_fallback(tokenizer)
        if settings.source_limit:
            tokenizer = edits.limited(tokenizer, settings.source_limit)
    else:
        tokenizer = TRAINERS[settings.kind](settings, sample)
    if settings.cut_to:
        with naming("cut_to"):
            tokenizer = edits.cut(tokenizer, settings.cut_to)
    if settings.trim or settings.trim_residues:
        counts, _ = tokenizer.counts(sample)
        tokenizer = edits.trim(tokenizer, counts, settings.trim or 1, with_residues=settings.trim_residues)
    log.info("%s", name, extra={"task": task, "done": 1})
    return tokenizer


def admitted(tokenizer: Subwords, settings: TokenizerConfig) -> Subwords:
    """Return the tokenizer, or raise `HchunkError` if an arm cannot use it."""
    if tokenizer.loses:
        raise HchunkError(
            f"it loses bytes, so its bits per byte would be too low: {tokenizer.loses}. "
            "Try byte_fallback: true, or study it with `hchunk tokenizer compare`."
        )
    if settings.dropout and not len(tokenizer.merges):
        raise HchunkError("dropout skips merges, and this tokenizer has none.")
    return tokenizer


def anchored_source(settings: TokenizerConfig) -> TokenizerConfig:
    """The same settings, from any working directory."""
    path = settings.source and local(settings.source)
    return settings.model_copy(update={"source": os.path.abspath(path)}) if path else settings


def identity(settings: TokenizerConfig) -> str:
    """A cache key for all that a tokenizer depends on, except its training text."""
    content = (
        hashlib.sha256(load_tokenizer(locate(settings.source)).to_json().encode()).hexdigest()
        if settings.source
        else ""
    )
    return settings.model_copy(update={"dropout": 0}).model_dump_json() + content
