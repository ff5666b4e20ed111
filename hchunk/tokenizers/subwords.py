"""The codec of any tokenizer.json, run on the library. Bytes that are not UTF-8 round-trip, but never merge."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby, tee
from typing import NamedTuple

import numpy as np
import tokenizers

from hchunk.errors import HchunkError
from hchunk.support.text import decoded, encoded
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.base import Codec, Ids
from hchunk.tokenizers.prefix import PrefixSpace, unconditional, without_prefix
from hchunk.tokenizers.spec import MARKER, Spec

_NOT_UTF_8 = re.compile("([\udc80-\udcff]+)")
# In SentencePiece's format, text can also spell its mark for a space, or the name of a byte.
_NOT_SENTENCEPIECE = re.compile(f"([\udc80-\udcff{MARKER}]+|<(?=0x[0-9A-F]{{2}}>))")
# Text that tokenizers are apt to change. It stands in for the user's own where there is none yet.
PROBES = ["a", " a", "a  b \n\n\tc\r\n ", "x" * 600, "É é, 学 🙂 12345 don't", "e\u0301 \ufb01\u00a0\u200b\uff0c"]

Encoder = Callable[[list[str]], list[list[int]]]


class TokenCounts(NamedTuple):
    """How a tokenizer encodes some texts."""

    uses: Ids  # how often each token is used
    unknown: int  # how often the text held something that has no token
    loss: str | None  # why some text does not round-trip, if any does not


def runs(text: bytes, unreadable: re.Pattern[str] = _NOT_UTF_8) -> list[str]:
    """Split a text into runs. The library can read those at even indices. The odd ones must be spelled by bytes."""
    return unreadable.split(decoded(text))


def batches(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield batches of about a megabyte, since the library takes a hundred times that to encode one."""
    texts, sizes = tee(texts)
    for _, batch in groupby(zip(accumulate(map(len, sizes)), texts, strict=True), lambda pair: pair[0] >> 20):
        yield [text for _, text in batch]


def changes(normalizer: Spec, text: str) -> bool:
    """Whether a normalizer does more to a text than mark its spaces."""
    return specs.applied("normalizer", normalizer, text) != [text.replace(MARKER, " ")]


def _ids(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


class Subwords(Codec):
    """A token model's codec. `encode` checks each text, and raises rather than give ids that spell other bytes.

    `loses` says why some awkward text does not round-trip, or is None. `library` is the encoder of the format that
    `spec` was converted from, and is not saved.
    """

    def __init__(self, spec: Spec, library: Encoder | None = None) -> None:
        self._json = specs.backend_of(specs.with_exact_added_tokens(spec)).to_str()
        spec = self.spec
        names, piece = specs.vocabulary(spec), specs.piece_reader(spec)
        pieces = [b""] * (max(names.values()) + 1)
        for name, number in names.items():
            pieces[number] = piece(name)
        super().__init__(pieces)
        self.name = "the tokenizer"  # in errors
        self.model: str = spec["model"]["type"]
        self.unknown = specs.unknown_id(spec)
        self.special = {token["id"] for token in spec["added_tokens"] if token["special"]}
        if self.unknown is not None:
            self.special.add(self.unknown)
        # A byte can have two tokens: its own, and SentencePiece's fallback, whose name is longer.
        by_length = sorted(names.items(), key=lambda item: -len(item[0]))
        self.ids = {pieces[number]: number for _, number in by_length if number not in self.special}
        self.missing_bytes = sum(bytes([value]) not in self.ids for value in range(256))
        self.byte_level = specs.is_byte_level(spec)
        self._unreadable = _NOT_UTF_8 if self.byte_level else _NOT_SENTENCEPIECE
        self._no_token = self.vocab_size if self.unknown is None else self.unknown
        self._build_encoders(spec, library)
        written = [f"a {token['content']} b" for token in spec["added_tokens"] if not token["special"]]
        written += [step.get("pattern", {}).get("String", "") for step in self._normalizers]
        self.loses = self.counts([*map(str.encode, PROBES + written), bytes(range(256))]).loss

    def _build_encoders(self, spec: Spec, library: Encoder | None) -> None:
        """Set up `_library`, which encodes as the file says, and `_backend`, which adds no prefix space."""
        complete = not self.missing_bytes and (self.model == "BPE" or (self.byte_level and self.model != "WordLevel"))
        if self.unknown is None and not complete:  # The library would fail on what it cannot encode, or drop it.
            key = {"unk_id": self.vocab_size} if self.model == "Unigram" else {"unk_token": "\0unknown"}
            spec = specs.with_model(specs.extended(spec, ["\0unknown"]), **key)
        self.prefix, rest = PrefixSpace.taken_from(spec := specs.without_specials(spec))
        self._backend = specs.backend_of(bare := without_prefix(rest))
        self._normalizers = specs.steps(bare, "normalizer")
        is_bare = bare is rest and not self.prefix.start
        self._library = library or partial(_ids, self._backend if is_bare else specs.backend_of(spec))
        self._attempts = [self._encode] if library is None else [self._encode_as_library, self._encode]
        # There are many ways to ask for a prefix space, so this looks at what becomes of some words.
        words = [word for piece in self.ids if (word := decoded(piece).strip()).isalnum()]
        words = words[:: 1 + len(words) // 100]
        spaced = (f" {word}".encode() for word in words)
        if not self.prefix.start and any(map(self._spells, self._library(words), spaced)):
            self.prefix, self._attempts = PrefixSpace(start=True), [self._encode_as_library, self._encode]

    @classmethod
    def adopted(cls, spec: Spec, library: Encoder | None = None) -> "Subwords":
        """Load a tokenizer from elsewhere. Its prefix space is rewritten as hchunk's, if that changes no ids."""
        theirs = cls(spec, library)
        if (changed := unconditional(spec)) is spec or (ours := cls(changed, library)).loses:
            return theirs
        starts = list(map(chr, range(0x21, 0x7F)))
        return ours if ours._library(starts) == theirs._library(starts) else theirs

    def __reduce__(self) -> tuple[type["Subwords"], tuple[Spec]]:
        return Subwords, (self.spec,)

    @property
    def spec(self) -> Spec:
        return json.loads(self._json)

    @property
    def identity(self) -> str:
        return self._json

    def to_json(self) -> str:
        return self._json

    @cached_property
    def merges(self) -> Ids:
        """[merges, 3], earliest first: the left token, the right one, and what they make."""
        spec = self.spec
        ids = specs.vocabulary(spec)
        rows = [(ids[a], ids[b], ids[specs.joined(spec, a, b)]) for a, b in spec["model"].get("merges", ())]
        return np.array([row for row in rows if self.special.isdisjoint(row)], dtype=np.int64).reshape(-1, 3)

    def spell(self, texts: Sequence[bytes]) -> list[Ids]:
        exact = self._encode_exactly(texts)
        if len(exact) < len(texts):
            why = self._why_lost(next(text for place, text in enumerate(texts) if place not in exact))
            raise HchunkError(f"{self.name} loses bytes of this text, so any result would be wrong: {why}.")
        return [np.array(exact[place], dtype=np.int64) for place in range(len(texts))]

    def encode_lossily(self, texts: Sequence[bytes]) -> list[Ids]:
        """Like `encode`, but a text that does not round-trip gets the library's ids. Never score these ids."""
        return [ids[ids < self.vocab_size] for ids in self._encode_or_approximate(texts)[0]]

    def encode_words(self, texts: Sequence[bytes]) -> Iterator[tuple[Ids, Ids]]:
        """Each text's ids, and the places among them where the pre-tokenizer starts a word."""
        split = [runs(self.prefix.add(text), self._unreadable) for text in texts]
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

    def _encode_or_approximate(self, texts: Sequence[bytes]) -> tuple[list[Ids], bytes | None]:
        """Return each text's ids, exact or not, and the first text that does not round-trip."""
        found = self._encode_exactly(texts := [self.prefix.add(text) for text in texts])
        lost = {place: text for place, text in enumerate(texts) if place not in found}
        found.update(zip(lost, self._encode_as_library(list(lost.values())), strict=True))
        return [np.array(found[place], dtype=np.int64) for place in range(len(texts))], next(iter(lost.values()), None)

    def _encode_exactly(self, texts: Sequence[bytes]) -> dict[int, list[int]]:
        """Return the ids of each text that one of the encoders spells exactly, under the text's index."""
        exact: dict[int, list[int]] = {}
        for attempt in self._attempts:
            left = [place for place in range(len(texts)) if place not in exact]
            found = zip(left, attempt([texts[place] for place in left]), strict=True)
            exact |= {place: ids for place, ids in found if self._spells(ids, texts[place])}
        return exact

    def _spells(self, ids: list[int], text: bytes) -> bool:
        return self._no_token not in ids and self.join(ids) == text

    def _why_lost(self, text: bytes) -> str:
        """Say why a text does not round-trip, quoting at most one character of it."""
        changers = [step["type"] for step in self._normalizers if changes(step, text.decode(errors="ignore"))]
        if changers:
            return f"its normalizer ({', '.join(changers)}) changes the text"
        if self._no_token not in self._encode([text])[0]:
            return "it changes the text as it splits it into words"
        characters = list(map(encoded, dict.fromkeys(decoded(text))))
        for character, ids in zip(characters, self._encode(characters), strict=True):
            if self._no_token in ids:
                return f"it has no token for {character!r}"
        return "a word outside its vocabulary becomes unknown"

    def _encode_as_library(self, texts: Sequence[bytes]) -> list[list[int]]:
        return self._library([self.prefix.remove(text).decode(errors="replace") for text in texts])

    def _encode(self, texts: Sequence[bytes]) -> list[list[int]]:
        split = [runs(text, self._unreadable) for text in texts]
        readable = [run for text_runs in split for run in text_runs[::2]]
        valid = iter(_ids(self._backend, readable))
        batch: list[list[int]] = [[] for _ in texts]
        for ids, text_runs in zip(batch, split, strict=True):
            for place, run in enumerate(text_runs):
                ids += self._bytes(run) if place % 2 else next(valid)
        return batch

    def _bytes(self, run: str) -> list[int]:
        return [self.ids.get(bytes([value]), self._no_token) for value in encoded(run)]

    def counts(self, texts: Iterable[bytes]) -> TokenCounts:
        """Count the uses of each token in the texts, whether or not they round-trip."""
        uses, loss = np.zeros(self.vocab_size + 1, dtype=np.int64), None
        for batch in batches(texts):
            ids, lost = self._encode_or_approximate(batch)
            uses += np.bincount(np.concatenate(ids), minlength=len(uses))
            loss = loss or (self._why_lost(lost) if lost else None)
        return TokenCounts(uses[:-1], int(uses[self._no_token]), loss)
