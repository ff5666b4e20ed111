"""Read and change a spec: the parsed content of a tokenizer.json.

A token's name is the string that stands for it in the file. Its piece is the bytes of text that it spells.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import tokenizers

Spec = dict[str, Any]

# SentencePiece writes a space as this, and a byte that has no token as <0xFF>.
MARKER = "▁"
FALLBACK = re.compile("<0x([0-9A-F]{2})>")
# The byte-level format writes a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_HIDDEN = [value for value in range(256) if not chr(value).isprintable() or value == 0x20]
_FROM_LATIN_1 = {value: 0x100 + rank for rank, value in enumerate(_HIDDEN)}
_TO_LATIN_1 = {written: value for value, written in _FROM_LATIN_1.items()}
_CHILDREN = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


def to_name(piece: bytes) -> str:
    """A token's name in the byte-level format."""
    return piece.decode("latin-1").translate(_FROM_LATIN_1)


def to_piece(name: str) -> bytes:
    """The inverse of `to_name`."""
    try:
        return name.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # An added token's name need not be in the byte-level format.
        return name.encode()


ALPHABET = sorted(to_name(bytes(range(256))))


def spec_of(backend: tokenizers.Tokenizer) -> Spec:
    return json.loads(backend.to_str())


def backend_of(spec: Spec) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def steps(spec: Spec, part: str) -> list[Spec]:
    """The normalizers, pre-tokenizers or decoders, in order."""
    if (step := spec[part]) is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [leaf for child in step[_CHILDREN[part]] for leaf in steps({part: child}, part)]


def with_steps(spec: Spec, part: str, chosen: list[Spec]) -> Spec:
    return spec | {part: {"type": "Sequence", _CHILDREN[part]: chosen} if chosen else None}


def with_model(spec: Spec, **keys: Any) -> Spec:
    return spec | {"model": spec["model"] | keys}


def applied(part: str, step: Spec | None, text: str) -> list[str]:
    """Return the words that one normalizer or pre-tokenizer makes of a text, with each MARKER as a space."""
    backend = backend_of({"model": {"type": "BPE", "vocab": {}, "merges": []}, part: step})
    if backend.pre_tokenizer is not None:
        return [word.replace(MARKER, " ") for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
    return [(text if backend.normalizer is None else backend.normalizer.normalize_str(text)).replace(MARKER, " ")]


def is_byte_level(spec: Spec) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(spec, "pre_tokenizer"))


def has_marker(spec: Spec) -> bool:
    """True if the tokenizer writes spaces as SentencePiece does."""
    every = steps(spec, "normalizer") + steps(spec, "pre_tokenizer")
    return any(MARKER in (step.get("content"), step.get("replacement")) for step in every)


def vocabulary(spec: Spec) -> dict[str, int]:
    """Each token's id by its name, added tokens included."""
    own = spec["model"]["vocab"]
    ids = own if isinstance(own, dict) else {name: number for number, (name, _) in enumerate(own)}
    return ids | {token["content"]: token["id"] for token in spec["added_tokens"]}


def unknown_id(spec: Spec) -> int | None:
    model = spec["model"]
    return model.get("unk_id") if model["type"] == "Unigram" else model["vocab"].get(model.get("unk_token"))


def joined(spec: Spec, left: str, right: str) -> str:
    """Return the name of the token that merging these two makes."""
    return left + right[len(spec["model"].get("continuing_subword_prefix") or "") :]


def piece_reader(spec: Spec) -> Callable[[str], bytes]:
    """Return a function from a token's name to its bytes. A mark for a word's start or end becomes a space."""
    model, byte_level, marker = spec["model"], is_byte_level(spec), has_marker(spec)
    inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    # A list of words leaves out the spaces between them.
    spaced = model["type"] == "WordLevel" and applied("pre_tokenizer", spec["pre_tokenizer"], "ab c") == ["ab", "c"]
    is_special = {token["content"]: token["special"] for token in spec["added_tokens"]}

    def piece(name: str) -> bytes:
        if model.get("byte_fallback") and (fallback := FALLBACK.fullmatch(name)):
            return bytes.fromhex(fallback[1])
        if name in is_special:
            return (name.replace(MARKER, " ") if marker and not is_special[name] else name).encode()
        before = b" " if spaced or (inner and not byte_level and not name.startswith(inner)) else b""
        after = b" " if last and name.endswith(last) else b""
        name = name.removeprefix(inner or "").removesuffix(last or "")
        return (
            before
            + (to_piece(name) if byte_level else name.replace(MARKER, " " if marker else MARKER).encode())
            + after
        )

    return piece


def with_exact_added_tokens(spec: Spec) -> Spec:
    """Make each added token stand for one string of bytes, wherever it is used. Every token keeps its id."""
    if not spec["added_tokens"]:
        return spec
    needed, ambiguous = _basic_names(spec), _made_of_other_bytes(spec)
    added = [
        # With lstrip or rstrip, a token takes in any whitespace beside it, which would then cost nothing.
        token if token["special"] else token | {"lstrip": False, "rstrip": False}
        for token in spec["added_tokens"]
        # Without its entry here, the name is an ordinary token of the model's.
        if token["content"] not in (needed if token["special"] else ambiguous)
    ]
    return spec | {"added_tokens": added}


def _model_names(spec: Spec) -> set[str]:
    return set(vocabulary(spec | {"added_tokens": []}))


def _basic_names(spec: Spec) -> set[str]:
    """The model's tokens for single bytes. Some text has no other spelling, so they cannot be kept as special."""
    if is_byte_level(spec):
        return _model_names(spec).intersection(ALPHABET)
    marks = {MARKER} if has_marker(spec) else set()
    return {name for name in _model_names(spec) if name in marks or FALLBACK.fullmatch(name)}


def _made_of_other_bytes(spec: Spec) -> set[str]:
    """Return the added tokens whose names a byte-level model also makes from other bytes: "é" is the byte E9 too."""
    if not is_byte_level(spec):
        return set()
    model, names = spec["model"], {token["content"] for token in spec["added_tokens"]} & _model_names(spec)
    names = {name for name in names if not name.isascii() and set(name).issubset(ALPHABET)}
    made = {*ALPHABET, *(joined(spec, *pair) for pair in model.get("merges", ()))} if names else set()
    if "merges" not in model or model["ignore_merges"]:  # Such a model also looks whole words up.
        made |= {name for name in names if to_piece(name).decode(errors="ignore").encode() == to_piece(name)}
    return names & made


def restricted(spec: Spec, retained: Collection[int]) -> Spec:
    """Keep only these tokens and the merges among them, renumbered in the same order."""
    model, new = spec["model"], {old: number for number, old in enumerate(sorted(retained))}
    added = [token | {"id": new[token["id"]]} for token in spec["added_tokens"] if token["id"] in new]
    spec = spec | {"added_tokens": added}
    if model["type"] == "Unigram":
        entries = [entry for number, entry in enumerate(model["vocab"]) if number in new]
        return with_model(spec, vocab=entries, unk_id=new.get(model["unk_id"]))
    ids = {name: new[number] for name, number in model["vocab"].items() if number in new}
    if "merges" in model:
        spec = with_model(spec, merges=[pair for pair in model["merges"] if {*pair, joined(spec, *pair)} <= ids.keys()])
    return with_model(spec, vocab=ids)


def extended(spec: Spec, names: list[str]) -> Spec:
    """Add tokens at the end. Added tokens enter the model's own list, or the library would renumber them."""
    ids = vocabulary(spec)
    ids |= {name: number for number, name in enumerate(names, max(ids.values(), default=-1) + 1)}
    if isinstance(own := spec["model"]["vocab"], dict):
        return with_model(spec, vocab=ids)
    lowest = min(score for _, score in own)
    return with_model(
        spec, vocab=own + [[name, lowest] for name in sorted(ids, key=ids.__getitem__) if ids[name] >= len(own)]
    )


def without_specials(spec: Spec) -> Spec:
    """Rename the special tokens so that no text spells them. They keep their ids."""
    model, unknown = spec["model"], unknown_id(spec)
    special = {token["content"] for token in spec["added_tokens"] if token["special"]}
    special |= {name for name, number in vocabulary(spec).items() if number == unknown}
    if not special:
        return spec

    def hidden(name: str) -> str:
        return f"\U0010ffff\0 \U0010fffe{name}" if name in special else name

    added = [
        token | {"content": hidden(token["content"]), "normalized": False} if token["content"] in special else token
        for token in spec["added_tokens"]
    ]
    spec = spec | {"added_tokens": added}
    if model["type"] == "Unigram":
        return with_model(spec, vocab=[[hidden(name), score] for name, score in model["vocab"]])
    if "merges" in model:
        spec = with_model(
            spec, merges=[pair for pair in model["merges"] if special.isdisjoint((*pair, joined(spec, *pair)))]
        )
    ids = {hidden(name): number for name, number in model["vocab"].items()}
    return with_model(spec, vocab=ids, unk_token=model["unk_token"] and hidden(model["unk_token"]))
