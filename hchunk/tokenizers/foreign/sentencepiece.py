"""Reads a SentencePiece model of any of its four types."""

import re
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from hchunk.tokenizers.foreign.merges import merges_of
from hchunk.tokenizers.spec import MARKER, Spec, spec_of
from hchunk.tokenizers.subwords import Encoder


def recognises(content: bytes) -> bool:
    """The file is a protocol buffer. It opens with its first piece, which has a name and then a score."""
    return bool(re.match(rb"\n.\n.{2,128}\x15", content, re.DOTALL))


def read(content: bytes) -> tuple[Spec, Encoder]:
    """The model as a tokenizer.json, and its own encoder. The two can break a Unigram's ties differently."""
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
