"""Any tokenizer.json, run on the `tokenizers` library. Bytes that are not UTF-8 round-trip, but never merge."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby, tee

import numpy as np
import tokenizers

from hchunk.errors import HchunkError
from hchunk.text import decoded, encoded
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.base import Ids, Tokenizer
from hchunk.tokenizers.prefix import Prefix
from hchunk.tokenizers.spec import MARKER, Spec

_NOT_UTF_8 = re.compile("([\udc80-\udcff]+)")
# In SentencePiece's format, text can also spell its mark for a space, or the name of a byte.
_NOT_SENTENCEPIECE = re.compile(f"([\udc80-\udcff{MARKER}]+|<(?=0x[0-9A-F]{{2}}>))")
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}
_PROBES = [b"a", b" a", b"a  b \n\n\tc\r\n ", b"x" * 600, bytes(range(256)), "É é, 学 🙂 12345 don't".encode()]


def runs(text: bytes, strays: re.Pattern[str] = _NOT_UTF_8) -> list[str]:
    """Split a text into runs. The library can read the even ones. In the odd ones, bytes are lone surrogates."""
    return strays.split(decoded(text))


def _batches(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield batches of about a megabyte, since the library takes a hundred times that to encode one."""
    texts, sizes = tee(texts)
    for _, batch in groupby(zip(accumulate(map(len, sizes)), texts, strict=True), lambda pair: pair[0] >> 20):
        yield [text for _, text in batch]


class Subwords(Tokenizer):
    """`loses` is None if every text round-trips, and else says why not."""

    def __init__(self, spec: Spec) -> None:
        self._json = specs.backend_of(specs.with_exact_added_tokens(spec)).to_str()
        spec = self.spec
        names, piece = specs.vocabulary(spec), specs.piece_reader(spec)
        pieces = [b""] * (max(names.values()) + 1)
        for name, number in names.items():
            pieces[number] = piece(name)
        super().__init__(pieces)
        self.model: str = spec["model"]["type"]
        self.unknown = specs.unknown_id(spec)
        self.special = {token["id"] for token in spec["added_tokens"] if token["special"]}
        if self.unknown is not None:
            self.special.add(self.unknown)
        # A byte can have two tokens: its own, and SentencePiece's fallback, whose name is longer.
        by_length = sorted(names.items(), key=lambda item: -len(item[0]))
        self.ids = {pieces[number]: number for _, number in by_length if number not in self.special}
        self.prefix, bare = Prefix.taken_from(spec)
        self.byte_level = specs.is_byte_level(spec)
        self._strays = _NOT_UTF_8 if self.byte_level else _NOT_SENTENCEPIECE
        self.loses = self._evident_loss(bare)
        if self.loses is None:
            self._backend = specs.backend_of(specs.without_specials(bare))
            probes = _PROBES + [
                f"a {token['content']} b".encode() for token in spec["added_tokens"] if not token["special"]
            ]
            if list(map(self.join, self._encode(probes))) != probes:
                self.loses = "it changes the text as it splits it into words"
        if self.loses:
            if self.unknown is None:  # The library would drop in silence what it cannot encode.
                key = {"unk_id": self.vocab_size} if self.model == "Unigram" else {"unk_token": "\0unknown"}
                spec = specs.with_model(specs.extended(spec, ["\0unknown"]), **key)
            self._backend = specs.backend_of(specs.without_specials(spec))

    def _evident_loss(self, bare: Spec) -> str | None:
        if missing := sum(bytes([value]) not in self.ids for value in range(256)):
            return f"{missing} of the 256 bytes have no token to fall back to"
        if changes := [step["type"] for step in specs.steps(bare, "normalizer") if step != _MARK_SPACES]:
            return f"its normalizer ({', '.join(changes)}) changes the text"
        if self.model == "WordLevel":
            return "a word outside its vocabulary becomes unknown"
        return None

    def __reduce__(self) -> tuple[type["Subwords"], tuple[Spec]]:
        return Subwords, (self.spec,)

    @property
    def spec(self) -> Spec:
        return json.loads(self._json)

    def to_json(self) -> str:
        return self._json

    @cached_property
    def merges(self) -> Ids:
        """[merges, 3], earliest first: the left token, the right one, and what they make."""
        spec = self.spec
        ids = specs.vocabulary(spec)
        rows = [(ids[a], ids[b], ids[specs.joined(spec, a, b)]) for a, b in spec["model"].get("merges", ())]
        return np.array([row for row in rows if self.special.isdisjoint(row)], dtype=np.int64).reshape(-1, 3)

    def encode(self, texts: Sequence[bytes]) -> list[Ids]:
        if self.loses:
            return [ids[ids < self.vocab_size] for ids in self._encode_lossily(texts)]
        return super().encode(texts)

    def spell(self, texts: Sequence[bytes]) -> list[Ids]:
        batch = self._encode(texts)
        if list(map(self.join, batch)) != list(texts):
            raise HchunkError("tokenizer.json changes the text that it encodes, so its scores would be wrong.")
        return [np.array(ids, dtype=np.int64) for ids in batch]

    def encode_words(self, texts: Sequence[bytes]) -> Iterator[tuple[Ids, Ids]]:
        """Each text's ids, and the places among them where the pre-tokenizer starts a word."""
        split = [runs(self.prefix.add(text), self._strays) for text in texts]
        valid = iter(
            self._backend.encode_batch([run for text_runs in split for run in text_runs[::2]], add_special_tokens=False)
        )
        for text_runs in split:
            ids: list[int] = []
            words: list[int] = []
            for place, run in enumerate(text_runs):
                if place % 2:
                    ids += self._bytes(run)
                    words += [-1] * (len(ids) - len(words))
                else:
                    ids += (encoding := next(valid)).ids
                    words += [word or 0 for word in encoding.word_ids]
            yield np.array(ids, dtype=np.int64), np.flatnonzero(np.diff(words, prepend=-2))

    def _encode(self, texts: Sequence[bytes]) -> list[list[int]]:
        split = [runs(text, self._strays) for text in texts]
        readable = [run for text_runs in split for run in text_runs[::2]]
        valid = iter(self._backend.encode_batch_fast(readable, add_special_tokens=False))
        batch: list[list[int]] = [[] for _ in texts]
        for ids, text_runs in zip(batch, split, strict=True):
            for place, run in enumerate(text_runs):
                ids += self._bytes(run) if place % 2 else next(valid).ids
        return batch

    def _bytes(self, run: str) -> list[int]:
        return [self.ids[bytes([value])] for value in encoded(run)]

    def _encode_lossily(self, texts: Sequence[bytes]) -> list[Ids]:
        found = self._backend.encode_batch_fast(
            [text.decode(errors="replace") for text in texts], add_special_tokens=False
        )
        return [np.array(encoding.ids, dtype=np.int64) for encoding in found]

    def counts(self, texts: Iterable[bytes]) -> tuple[Ids, int]:
        """How often each token is used, and how often the text held something that has no token."""
        counts = np.zeros(self.vocab_size + 1, dtype=np.int64)
        for batch in _batches(texts):
            ids = np.concatenate(self._encode_lossily(batch) if self.loses else self.encode(batch))
            counts += np.bincount(ids, minlength=len(counts))
        return counts[:-1], int(counts[-1 if self.unknown is None else self.unknown])

    def decode(self, ids: Iterable[int]) -> bytes:
        if self.loses and not self.byte_level:
            return self._stock.decode(list(ids), skip_special_tokens=False).encode()
        return super().decode(ids)

    @cached_property
    def _stock(self) -> tokenizers.Tokenizer:
        return specs.backend_of(self.spec)
