"""Byte-level BPE on the `tokenizers` library. Bytes that are not UTF-8 round-trip, but never merge."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from hchunk.errors import HchunkError
from hchunk.tokenizers.base import Ids, Tokenizer

# Marks and joiners stay with their letters; otherwise a Hindi word falls apart at every vowel sign.
_LETTER = r"\p{L}\p{M}\x{200C}\x{200D}"
# Runs are capped, so that time stays linear on DNA or on megabytes of one character.
PATTERN = "|".join(
    [
        r"'(?i:[sdmt]|ll|ve|re)",
        rf"[^\r\n{_LETTER}\p{{N}}]?[{_LETTER}]{{1,256}}",
        r"\p{N}{1,3}",
        rf" ?[^\s{_LETTER}\p{{N}}]{{1,256}}[\r\n]{{0,256}}",
        r"\s{0,256}[\r\n]",
        r"\s{1,256}(?!\S)",
        r"\s{1,256}",
    ]
)

# The byte-level format writes a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_HIDDEN = [value for value in range(256) if not chr(value).isprintable() or value == 0x20]
_TO_LATIN_1 = {0x100 + rank: value for rank, value in enumerate(_HIDDEN)}
_NOT_UTF_8 = re.compile("([\udc80-\udcff]+)")


def _runs(text: bytes) -> list[str]:
    """Runs of valid UTF-8 at the even places, and between them the other bytes as lone surrogates."""
    return _NOT_UTF_8.split(text.decode("utf-8", "surrogateescape"))


class BPE(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        by_id = {each: name for name, each in backend.get_vocab().items()}
        names = [by_id[each] for each in range(len(by_id))]
        super().__init__([name.translate(_TO_LATIN_1).encode("latin-1") for name in names])
        ids = {piece: each for each, piece in enumerate(self.pieces)}
        self._byte_ids = [ids[bytes([value])] for value in range(256)]

    @classmethod
    def train(cls, texts: Iterable[bytes], vocab_size: int) -> "BPE":
        """The vocabulary comes out smaller than asked if the texts run out of pairs to merge."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(PATTERN), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator((run for text in texts for run in _runs(text)[::2]), trainer)
        return cls(backend)

    @classmethod
    def load(cls, path: Path) -> "BPE":
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # The library raises plain Exceptions.
            raise HchunkError(f"{path}: not a byte-level BPE that hchunk can read ({error}).") from error

    def to_json(self) -> str:
        return self.backend.to_str()

    def encode(self, texts: Sequence[bytes]) -> list[Ids]:
        split = [_runs(text) for text in texts]
        valid = iter(
            self.backend.encode_batch_fast([run for runs in split for run in runs[::2]], add_special_tokens=False)
        )
        encoded = []
        for text, runs in zip(texts, split, strict=True):
            ids: list[int] = []
            for place, run in enumerate(runs):
                ids += [self._byte_ids[ord(stray) - 0xDC00] for stray in run] if place % 2 else next(valid).ids
            if self.decode(ids) != text:
                raise HchunkError("tokenizer.json changes the text that it encodes, so its scores would be wrong.")
            encoded.append(np.array(ids, dtype=np.int64))
        return encoded
