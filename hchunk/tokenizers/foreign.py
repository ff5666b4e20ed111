"""Convert other tokenizer formats to a tokenizer.json, which is what a model's folder holds.

The formats are a SentencePiece model of any of its four types, a tiktoken file, and GPT-2's vocab.json with its
merges.txt. The last two hold no pattern to split text into words, so `NAMED` has the common ones, in tiktoken's syntax.
"""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from hchunk.errors import HchunkError
from hchunk.support.files import read_plain_json
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.prefix import PrefixSpace
from hchunk.tokenizers.spec import MARKER, Spec, spec_of, to_name
from hchunk.tokenizers.splitting import DIGITS, PATTERNS, byte_level
from hchunk.tokenizers.subwords import PROBES, Encoder


def merges_of(tokens: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Find the merges of a BPE whose file only ranks its tokens. Yield the pair that makes each, in rank order.

    Such a BPE joins any two neighbours that spell a token. But a token's text always merges in the same way until
    something crosses its edge, so only one pair ever makes it: the last when that text is encoded alone.
    """
    ranks, never = {token: rank for rank, token in enumerate(tokens)}, len(tokens)
    for token in tokens:
        parts = list(token)
        while len(parts) > 2:
            found = [ranks.get(left + right, never) for left, right in pairwise(parts)]
            if (best := min(found)) == never:
                break
            at = found.index(best)
            parts[at] += parts.pop(at + 1)
        if len(parts) == 2 and parts[0] in ranks and parts[1] in ranks:
            yield parts[0], parts[1]


def _as_one_pattern(name: str, digits: str | None = None, *, keeps_end: bool = False) -> str:
    before, own, (marks, *spaces) = PATTERNS[name]
    return "|".join([*before, digits or own, marks, *[r"\s+$"] * keeps_end, *spaces])


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'(?:[sdmt]|ll|ve|re))?"
# The first five are OpenAI's, under tiktoken's names. The others are Meta's and Alibaba's.
NAMED = {
    **dict.fromkeys(("gpt2", "r50k_base", "p50k_base"), _as_one_pattern("gpt2")),
    "cl100k_base": _as_one_pattern("gpt4", keeps_end=True),
    "o200k_base": rf"{_CASED}|{DIGITS['left']}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama3": _as_one_pattern("gpt4"),
    "qwen": _as_one_pattern("gpt4", DIGITS["single"]),
}
_ADVICE = f"Write SOURCE#PATTERN, where PATTERN is the regular expression itself, or one of: {', '.join(NAMED)}."
# An escape, a class or one character, and any possessive count behind it, such as {1,3}+.
_ATOM = re.compile(r"(\\[pPx]\{[^}]*\}|\\.|\[\^?(?:\\.|\[[^]]*\]|[^]])+\]|.)(\{[\d,]+\}\+)?", re.DOTALL)


def expression(pattern: str | None) -> str:
    """Return the regular expression for the PATTERN in "SOURCE#PATTERN", which may be a name in `NAMED`."""
    if not pattern:
        raise HchunkError(f"holds no pattern to split text into words, and its ids depend on that. {_ADVICE}")
    if pattern not in NAMED and re.fullmatch(r"[\w.-]+", pattern):
        raise HchunkError(f'"{pattern}" is not the name of a pattern. {_ADVICE}')
    return NAMED.get(pattern, pattern)


def for_tokenizers(regex: str) -> str:
    """Translate to the syntax of `tokenizers`, where ^ and $ match at each line, and {1,3}+ repeats the count."""

    def translated(match: re.Match[str]) -> str:
        atom, count = match.groups()
        if count and atom != ")":
            return f"(?>{atom}{count[:-1]})"
        return {"^": r"\A", "$": r"\z"}.get(atom, match[0])

    return _ATOM.sub(translated, regex)


def is_sentencepiece(content: bytes) -> bool:
    """True if the content opens as SentencePiece's protocol buffer does, with a piece's name and its score."""
    return bool(re.match(rb"\n.\n.{2,128}\x15", content, re.DOTALL))


def read_sentencepiece(content: bytes) -> tuple[Spec, Encoder]:
    """Return the model as a tokenizer.json, and SentencePiece's own encoder, which breaks ties differently."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    library = SentencePieceProcessor(model_proto=content)
    file = sentencepiece_model_pb2.ModelProto.FromString(content)
    symbols = [piece.piece for piece in file.pieces if piece.type == piece.USER_DEFINED]
    backend = tokenizers.Tokenizer(_model(file, library.unk_id(), symbols))
    backend.normalizer = _normalizer(file)
    if file.trainer_spec.model_type == file.trainer_spec.WORD:
        backend.pre_tokenizer = pre_tokenizers.Split(MARKER, "merged_with_next")
    elif symbols and file.trainer_spec.model_type != file.trainer_spec.UNIGRAM:
        longest_first = map(re.escape, sorted(symbols, key=len, reverse=True))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated")
    strip = decoders.Strip(" ", int(file.normalizer_spec.add_dummy_prefix), 0)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(MARKER, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
    )
    special = [piece.piece for piece in file.pieces if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.UNUSED)]
    backend.add_special_tokens([AddedToken(name, normalized=False) for name in special])
    return spec_of(backend), lambda texts: [library.encode(text) for text in texts]


def _model(file: Any, unknown: int, symbols: list[str]) -> models.Model:
    settings, scores = file.trainer_spec, {piece.piece: piece.score for piece in file.pieces}
    if settings.model_type == settings.UNIGRAM:
        # SentencePiece ignores the saved score of a user's symbol, and gives it this one.
        scores |= {symbol: 0.1 * (len(symbol.encode()) - 1) for symbol in symbols}
        return models.Unigram(list(scores.items()), unknown, settings.byte_fallback)
    ordinary = [piece.piece for piece in file.pieces if piece.type == piece.NORMAL]
    # Of equal scores, as Llama's runs of spaces have, the leftmost merges. A token therefore grows before one starts.
    ordinary.sort(key=lambda name: (-scores[name], -len(name)))
    return models.BPE(
        {name: number for number, name in enumerate(scores)},
        list(merges_of(ordinary)) if settings.model_type == settings.BPE else [],
        unk_token=file.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=settings.byte_fallback,
        ignore_merges=bool(symbols) or settings.model_type == settings.WORD,  # These are looked up whole.
    )


def _normalizer(file: Any) -> normalizers.Normalizer:
    settings = file.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if settings.precompiled_charsmap:
        steps.append(normalizers.Precompiled(settings.precompiled_charsmap))
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if settings.add_dummy_prefix:
        at_end = file.trainer_spec.treat_whitespace_as_suffix
        steps.append(normalizers.Replace(Regex(r"(?<=[\s\S])\z"), MARKER) if at_end else normalizers.Prepend(MARKER))
    return normalizers.Sequence(steps + [normalizers.Replace(" ", MARKER)] * settings.escape_whitespaces)


_LINE = re.compile(rb"\s*([A-Za-z0-9+/]*=*)[ \t]+(\d+)[ \t\r]*$", re.MULTILINE)


def is_tiktoken(content: bytes) -> bool:
    return bool(_LINE.match(content))


def read_tiktoken(content: bytes, pattern: str | None) -> Spec:
    """Convert a tiktoken file, and check that tiktoken gives the same ids.

    Each line has a token in base64 and its rank, which is also its id. tiktoken's own loader is not used, since it
    would return a stale copy of a file that has changed.
    """
    import tiktoken

    regex, ranks = expression(pattern), _ranks(content)
    ids = {to_name(token): rank for token, rank in ranks.items()}
    merges = list(merges_of(sorted(ids, key=ids.__getitem__)))
    try:
        library = tiktoken.Encoding("", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
        backend = byte_level(models.BPE(ids, merges, ignore_merges=True), [for_tokenizers(regex)])
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise HchunkError(f"the pattern is not a regular expression that hchunk can use ({error}).") from error
    # The longest tokens, run together, make words that a pattern splits in many ways.
    longest = b"".join(sorted(ranks, key=len)[-500:]).decode(errors="ignore")
    for probe in (*PROBES, longest):
        if library.encode_ordinary(probe) != backend.encode(probe).ids:
            raise HchunkError("the pattern leaves some text out, or uses syntax that only tiktoken reads.")
    return spec_of(backend)


def _ranks(content: bytes) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(content.splitlines(), 1):
        if match := _LINE.fullmatch(line):
            ranks[base64.b64decode(match[1])] = int(match[2])
        elif line.strip():
            raise HchunkError(f"line {number} is not a token in base64 and its rank.")
    ranks.pop(b"", None)  # Whisper's files end with an empty token.
    if len(set(ranks.values())) < len(ranks) or any(bytes([value]) not in ranks for value in range(256)):
        raise HchunkError("a tiktoken file needs a token for each of the 256 bytes, and a rank of its own for each.")
    return ranks


SETTINGS = "tokenizer_config.json"
_ENDINGS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
# The classes of transformers that split words as the format's own, GPT-2's, does.
_LIKE_GPT2 = ("GPT2", "Roberta", "Bart", "CodeGen", "GPTNeoX", "Longformer", "LED", "Whisper")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def pair(path: Path) -> tuple[Path, Path] | None:
    """Return the paths of the vocabulary and the merges, if `path` names either, and is not really a tokenizer.json."""
    for endings in _ENDINGS:
        for ending in filter(path.name.endswith, endings):
            vocabulary, merges = (path.with_name(path.name.removesuffix(ending) + other) for other in endings)
            if path == merges or (path.is_file() and b'"added_tokens":' not in path.read_bytes()):
                return vocabulary, merges
    return None


def read_vocab_merges(vocabulary: Path, merges: Path, pattern: str | None) -> Spec:
    """Convert the files, with the prefix space and the added tokens of any tokenizer_config.json beside them."""
    if missing := next((path for path in (vocabulary, merges) if not path.is_file()), None):
        raise HchunkError(f"needs its {missing.name} beside it.")
    ids = json.loads(vocabulary.read_bytes())
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    made = {*specs.ALPHABET, *map("".join, pairs)}
    if not set("".join(made)).issubset(specs.ALPHABET) or any(name.endswith("</w>") for name in made):
        raise HchunkError(
            "is not a byte-level BPE, and does not say how its words are marked. Name its tokenizer.json."
        )
    settings = read_plain_json(path) if (path := merges.with_name(SETTINGS)).is_file() else {}
    kind = settings.get("tokenizer_class") or "GPT2"
    regex = expression(pattern or ("gpt2" if kind.startswith(_LIKE_GPT2) else "qwen" * kind.startswith("Qwen2")))
    spec = spec_of(byte_level(models.BPE(ids, pairs), [for_tokenizers(regex)]))
    # What no merge makes, such as <|endoftext|>, is special.
    added = {number: {"content": name, "special": True} for name, number in ids.items() if name not in made}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    spec["added_tokens"] = [_FLAGS | token | {"id": number} for number, token in sorted(added.items())]
    return PrefixSpace(start=bool(settings.get("add_prefix_space"))).written_into(specs.extended(spec, []))
