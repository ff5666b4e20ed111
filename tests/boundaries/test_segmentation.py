import math
import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hchunk import Model
from hchunk.boundaries.agreement import bpe_agreement
from hchunk.boundaries.segmentation import segment
from hchunk.config import TokenizerConfig
from hchunk.data.formats.base import DocumentPart
from hchunk.model.language_model import LanguageModel
from hchunk.tokenizers import make_tokenizer
from tests.helpers import AWKWARD, CONTROLLED, TINY_BPE, arm_keys, prose, random_model

TEXT = prose(3, 60).encode() + b"".join(AWKWARD.values())
SHORT = "ab 學而時習 é🙂 cd".encode() + b"\xff\x80 efg hij"


def fronts(text):
    """For each byte, where its character starts."""
    sizes = [len(character.encode("utf-8", "surrogateescape")) for character in text.decode("utf-8", "surrogateescape")]
    return [sum(sizes[:number]) for number, size in enumerate(sizes) for _ in range(size)]


def kept_positions(model, text):
    """For each stage, the positions that one pass over the whole text keeps. The start symbol's is -1."""
    kept, found = torch.arange(-1, len(text)), []
    for chunks in model.network(torch.tensor([-1, *text])).chunks:
        found.append((kept := kept[chunks.starts]).tolist())
    return found


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("shift", [None, 0, -4, -1, 1, 4])
def test_starts_follow_from_the_positions_that_the_model_keeps(stages, shift):
    model, front = random_model(**arm_keys("C", stages)), fronts(SHORT)
    (found,) = segment(model, [DocumentPart("", SHORT, None)], "float32", shift)
    for starts, kept in zip(found.starts, kept_positions(model, SHORT), strict=True):
        moved = [at + (1 if shift is None else shift) for at in kept[1:]]
        assert starts == sorted({0, *(at if shift == 0 else front[at] for at in moved if 0 <= at < len(SHORT))})

    candidates = range(len(SHORT))
    for starts, probabilities in zip(found.starts, found.probabilities, strict=True):
        assert starts == [at for at, p in zip(candidates, probabilities, strict=True) if p > 0.5]
        candidates = starts
    assert Model(model, "float32").boundaries(b"", shift=shift) == [[]] * stages


def test_a_chunks_vector_has_read_the_text_before_it_and_none_of_its_own():
    model, text = Model(random_model(**arm_keys("C", 1)), "float32"), prose(1, 12)
    whole = model.embed(text)
    for (start, _), vector in zip(whole.spans, whole.vectors, strict=True):
        other = model.embed(text[:start] + "#")
        assert other.spans[-1, 0] == start
        np.testing.assert_allclose(other.vectors[-1], vector, atol=1e-4)


@pytest.mark.parametrize("chunker", ["learned", "space"])
def test_windows_leave_no_trace_where_the_router_sees_less_than_their_overlap(chunker):
    model = random_model(192, **arm_keys("C", 1, chunker))
    (kept,) = kept_positions(model, TEXT)
    assert Model(model, "float32").boundaries(TEXT, shift=0) == [sorted({max(0, at) for at in kept})]


def test_a_passage_keeps_its_starts_wherever_it_lies_even_if_the_router_sees_the_whole_window():
    model, text = Model(random_model(**arm_keys("T", 1)), "float32"), prose(5, 1200)
    (whole,) = model.boundaries(text)
    for dropped in (1, 37, 200):
        (rest,) = model.boundaries(text[dropped:])
        assert [at + dropped for at in rest if at + dropped > 2000] == [at for at in whole if at > 2000] != []


def test_no_chunk_outgrows_max_length_where_windows_meet():
    keys = arm_keys("T", 1) | {"chunker": {"kind": "stride", "bytes_per_chunk": 99, "max_length": 7}}
    (starts,) = Model(random_model(**keys), "float32").boundaries(prose(0, 600))
    assert max(np.diff(starts)) == 7


MODELS = [
    random_model(8, **CONTROLLED),
    random_model(40, **arm_keys("C", 2)),
    random_model(24, **arm_keys("T", 0, tokenizer={})),
]
mixed = st.lists(st.binary(max_size=3) | st.text(" a學🙂é", max_size=9).map(str.encode), max_size=40).map(b"".join)


@settings(max_examples=60)
@given(
    st.sampled_from(MODELS),
    st.lists(mixed.filter(bool), min_size=1, max_size=3),
    st.integers(1, 50),
    st.integers(1, 40),
    st.none() | st.integers(-4, 4),
)
def test_neither_the_parts_that_come_in_nor_the_sections_that_go_out_change_a_start(model, texts, block, size, shift):
    parts = [
        DocumentPart(n, text[at : at + block], None, at > 0)
        for n, text in enumerate(texts)
        for at in range(0, len(text), block)
    ]
    sections = list(segment(model, parts, "float32", shift, size))
    wholes = segment(model, [DocumentPart(n, text, None) for n, text in enumerate(texts)], "float32", shift, math.inf)
    for (number, text), whole in zip(enumerate(texts), wholes, strict=True):
        own = [section for section in sections if section.document.id == number]
        assert b"".join(section.document.text for section in own) == whole.document.text == text
        assert sum(len(section.characters) for section in own) == len(set(fronts(text)))
        for stage, starts in enumerate(whole.starts):
            assert [section.document.offset + at for section in own for at in section.starts[stage]] == starts
            assert starts[0] == 0
            assert shift == 0 or set(starts) <= set(fronts(text))


def test_every_core_takes_batches_and_the_starts_are_those_of_one(monkeypatch):
    model, text, threads = Model(random_model(**arm_keys("C", 2)), "float32"), prose(0, 3000), set()
    monkeypatch.setattr("hchunk.boundaries.stitching.batch_bytes", lambda model: 400)
    alone = model.boundaries(text), model.embed(text).vectors.tolist()
    torch.set_num_threads(3)
    try:
        with model.module.embedding.register_forward_hook(lambda *_: threads.add(threading.get_ident())):
            assert model.boundaries(text) == alone[0]
        np.testing.assert_allclose(model.embed(text).vectors, alone[1], atol=1e-4)
        assert (len(threads) > 2, torch.get_num_threads()) == (True, 3)
    finally:
        torch.set_num_threads(1)


def test_a_token_model_gives_the_tokens_of_the_whole_text():
    model = Model(random_model(**arm_keys("T", 0, tokenizer={})), "float32")
    tokens = [TINY_BPE.pieces[token] for token in TINY_BPE.encode([TEXT])[0]]
    (starts,) = model.boundaries(TEXT, shift=0)
    assert [TEXT[a:b] for a, b in pairwise([*starts, None])] == tokens
    assert model.boundaries(TEXT) == [sorted({fronts(TEXT)[at] for at in starts})]


def test_k_mers_keep_their_step_from_window_to_window():
    text = bytes(np.random.default_rng(0).choice(list(b"ACGT"), 2000).tolist())
    arm = random_model(**arm_keys("T", 0, tokenizer={"kind": "kmer", "k": 3})).arm
    model = Model(LanguageModel.build(arm, make_tokenizer(arm.tokenizer, [text]), 64, "cpu"), "float32")
    assert model.boundaries(text) == [list(range(0, 2000, 3))]


def test_agreement_is_f1_without_the_forced_starts():
    model = random_model(**arm_keys("C", 1, "space"))
    model = type(model)(model.arm, model.network, make_tokenizer(TokenizerConfig(), [b"aa bb cc"]))
    # The chunks start at 3 and 6. The BPE has not seen " xy", so with spaces last its tokens start at 3, 6 and 7.
    assert bpe_agreement(model, [b"aa bb xy"]) == pytest.approx(2 * 2 / (2 + 3))


@pytest.mark.parametrize("keys", [arm_keys("T", 0, tokenizer={}), arm_keys("T", 0), arm_keys("C", 2)])
def test_every_chunk_has_a_vector_at_every_shift(keys):
    model = Model(random_model(**keys), "float32")
    for shift in range(-4, 5):
        found = model.embed(SHORT + TEXT[:250], shift=shift)
        assert found.spans[:, 0].tolist() == model.boundaries(SHORT + TEXT[:250], shift=shift)[-1]
        assert len(np.unique(found.vectors, axis=0)) > 0.5 * len(found)
