"""Cuts documents into windows, which are what every arm trains on and scores."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from hchunk.data.documents import Document

# Enough text to estimate a rate from.
SAMPLE_BYTES = 1_000_000

Item = TypeVar("Item")


def cut(text: bytes, limit: int) -> list[int]:
    """The edges of pieces of at most `limit` bytes, from 0 to `len(text)`.

    A piece ends before whitespace where there is any in its last eighth, else between characters.
    """
    edges = [0]
    while (end := edges[-1] + limit) < len(text):
        edge = max(text.rfind(space, end - limit // 8, end + 1) for space in b" \t\r\n")
        if edge < 0:
            edge = next((at for at in range(end, end - 4, -1) if text[at] & 0xC0 != 0x80), end)
        edges.append(edge)
    return [*edges, len(text)] if text else edges


def pieces(text: bytes, limit: int) -> list[bytes]:
    return [text[start:end] for start, end in pairwise(cut(text, limit))]


def batched(items: Iterable[Item], max_bytes: int, size: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """Consecutive windows, as many as fit, and at least one."""
    batch: list[Item] = []
    filled = 0
    for item in items:
        if batch and filled + size(item) > max_bytes:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += size(item)
    if batch:
        yield batch


class Windows:
    """Documents, and for each window the document that owns it and its place there."""

    def __init__(self, documents: Iterable[Document], context: int) -> None:
        self.documents = list(documents)
        edges = [np.array(cut(document.text, context)) for document in self.documents]
        self.owners = np.repeat(np.arange(len(edges)), [len(each) - 1 for each in edges])
        self.starts = np.concatenate([each[:-1] for each in edges])
        self.sizes = np.concatenate([np.diff(each) for each in edges])
        self.total_bytes = int(self.sizes.sum())

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, index: int) -> bytes:
        start = self.starts[index]
        return self.documents[self.owners[index]].text[start : start + self.sizes[index]]

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self)))

    def shuffled(self, seed: int, skip: int = 0) -> Iterator[bytes]:
        """The training order, less its first `skip` windows: a fresh permutation each epoch, without end."""
        epoch, skip = divmod(skip, len(self))
        while True:
            order = np.random.default_rng([seed, epoch]).permutation(len(self))
            yield from (self[index] for index in order[skip:])
            epoch, skip = epoch + 1, 0

    def sample(self, max_bytes: int, seed: int = 0) -> list[bytes]:
        """Random windows, none twice, of at most `max_bytes` in all."""
        order = np.random.default_rng(seed).permutation(len(self))
        fitting = order[self.sizes[order].cumsum() <= max_bytes]
        return [self[index] for index in fitting] or [self[order[0]][:max_bytes]]

    @cached_property
    def hash(self) -> str:
        """SHA-256 of the documents' lengths and texts, in order. Their ids and files play no part."""
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(len(document.text).to_bytes(8, "little"))
            digest.update(document.text)
        return digest.hexdigest()
