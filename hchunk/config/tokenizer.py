"""An arm's `tokenizer` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from hchunk.config.base import Count, Name, Section, Share, Whole

MAX_VOCABULARY = 2**20

Vocabulary = Annotated[Whole, Field(ge=256, le=MAX_VOCABULARY)]

_SAMPLE = {"max_bytes", "balance", "trim"}
_TRAINED = _SAMPLE | {"kind", "vocab_size"}
_WORDS = {"pretokenizer", "digits", "prefix_space"}
_MERGES = {"cut_to", "trim_residues", "dropout"}
KEYS = {
    "bpe": _TRAINED | _WORDS | _MERGES,
    "superbpe": _TRAINED | _WORDS | _MERGES | {"transition"},
    "unigram": _TRAINED | _WORDS,
    "wordpiece": _TRAINED | _WORDS,
    "word": _TRAINED | _WORDS | {"byte_fallback"},
    "char": _TRAINED | {"byte_fallback"},
    "kmer": _TRAINED | {"byte_fallback", "k"},
    "source": _SAMPLE | _MERGES | {"source", "byte_fallback", "vocab_size"},
}


def keys_of(tokenizer: dict[str, Any]) -> set[str]:
    """The keys that apply to a `tokenizer` section, before it has been checked."""
    return set(KEYS.get("source" if tokenizer.get("source") else str(tokenizer.get("kind", "bpe")), ()))


class TokenizerConfig(Section):
    kind: Literal["bpe", "superbpe", "unigram", "wordpiece", "word", "char", "kmer"] = "bpe"
    """The tokenizer to train."""
    source: Name | None = None
    """A tokenizer's file or folder, or a Hub name, to take in place of training one. A tiktoken file needs its pattern,
    as in `ranks.tiktoken#cl100k_base`."""
    vocab_size: Vocabulary = 8192
    """It includes the 256 bytes. There are no special tokens. If you give it with a `source`, a larger tokenizer is
    cut down to it."""
    # Beyond 2**31 bytes, the trainer's pair counts can overflow.
    max_bytes: Annotated[Count, Field(le=2_000_000_000)] = 50_000_000
    """The size of the sample that it trains on."""
    balance: Share = 1
    """A language's share of that sample goes as its size to this power. A language is a group, or else a source. Below
    1, the sources' weights play no part."""
    pretokenizer: Literal["default", "gpt2", "gpt4", "none"] = "default"
    """The words that no token crosses. `default` is GPT-4's, but keeps combining marks with their letters, and caps a
    run at 256 characters. `none` is for `bpe` alone."""
    digits: Literal["single", "left", "right"] | None = None
    """Digits one at a time, or in threes from the left or the right. null leaves it to the pre-tokenizer."""
    prefix_space: Literal["none", "start", "lines"] = "none"
    """Puts a space before the text, or also before each later line that is not empty."""
    transition: Vocabulary | None = None
    """For `superbpe`, the size at which merges start to cross words. null is 90% of `vocab_size`."""
    k: Annotated[Count, Field(le=64)] = 6
    """The characters in a token of `kmer`."""
    byte_fallback: bool | None = None
    """Spells unknown text in bytes. null does so wherever that makes the tokenizer lossless."""
    cut_to: Vocabulary | None = None
    """Keeps a BPE's earliest merges, up to this many tokens. Under `auto`, null keeps a `source` whole."""
    trim: Annotated[Whole, Field(ge=0)] = 0
    """Drops tokens that the sample uses fewer times than this."""
    trim_residues: bool = False
    """Also drops tokens that exist only on the way to longer ones."""
    dropout: Annotated[float, Field(ge=0, le=1)] = 0
    """The rate of BPE-dropout, in training only."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        keys = KEYS["source" if self.source else self.kind]
        if unused := [key for key in self._changed() if key not in keys]:
            what = "a tokenizer from a source" if self.source else f"the kind {self.kind}"
            raise ValueError(f"{unused[0]} does not apply to {what}. Its keys are: {', '.join(sorted(keys))}")
        if self.pretokenizer == "none" and self.kind != "bpe":
            raise ValueError(f"the kind {self.kind} starts from words, so it needs a pretokenizer")
        if self.transition and self.transition >= self.vocab_size:
            raise ValueError(f"transition must be under vocab_size, which is {self.vocab_size}")
        if self.kind == "superbpe" and self.cut_to and self.cut_to <= self.first_stage:
            raise ValueError(f"cut_to must be over the transition, {self.first_stage}, or a plain BPE is left")
        if self.dropout and self.trim_residues:
            raise ValueError("dropout skips merges, and trim_residues leaves none: use one of them")
        return self

    @property
    def first_stage(self) -> int:
        """The size of a SuperBPE's first stage. The paper's best model has 180,000 of its 200,000 tokens there."""
        return self.transition or max(256, int(0.9 * self.vocab_size))

    @property
    def source_limit(self) -> int | None:
        """The most tokens that a tokenizer from a source keeps."""
        return self.vocab_size if self.source and "vocab_size" in self.model_fields_set and not self.cut_to else None

    @property
    def expected_size(self) -> int:
        """The size that training should reach, or 0 where the text or a source decides."""
        if self.source or self.trim or self.trim_residues or self.kind in ("char", "kmer"):
            return 0
        return min(self.vocab_size, self.cut_to or self.vocab_size)

    def _changed(self) -> list[str]:
        return [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]

    @model_serializer(mode="wrap")
    def _keys_in_use(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Save only the keys in use. The others belong to another kind or to an edit, and would mislead."""
        size = ["kind", "vocab_size"] if not self.source else ["vocab_size"] if self.source_limit else ["cut_to"]
        shown = {*self._changed(), "max_bytes", *size}
        return {key: value for key, value in dump(self).items() if key in shown}
