import random
import re
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.support.text import decoded
from hchunk.tokenizers import load_tokenizer, make_tokenizer
from hchunk.tokenizers.dropout import Dropout, split_in_two
from hchunk.tokenizers.edits import cut, residues
from hchunk.tokenizers.making import about_cut
from tests.helpers import AWKWARD, prose
from tests.tokenizers.cases import ANY_BYTES, LOSSLESS, TEXTS, saved, sentencepiece, stock_bpe, trained

shared_dropout = cache(Dropout)


def merged(tokenizer):
    return {piece for piece in tokenizer.pieces if len(piece) > 1}


def test_a_cut_bpe_is_the_one_that_training_to_that_size_gives():
    assert trained(cut_to=400).to_json() == trained(vocab_size=400).to_json()


def test_a_foreign_bpe_keeps_its_special_token_when_cut(tmp_path):
    small = cut(load_tokenizer(saved(stock_bpe(), tmp_path)), 270)
    assert (small.vocab_size, small.loses, small.pieces[0], len(small.merges)) == (270, None, b"<|endoftext|>", 13)
    with pytest.raises(HchunkError, match="between 257 and 270 tokens, not 256"):
        cut(small, 256)
    with pytest.raises(HchunkError, match="no merges"):
        cut(trained(kind="word"), 300)


@pytest.mark.parametrize("spare", [-9, -1, 0, 1])
def test_a_source_is_said_to_be_cut_only_if_it_is_larger_than_the_budgets_vocabulary(spare, tmp_path):
    stock = stock_bpe()
    asked = TokenizerConfig(source=str(saved(stock, tmp_path)), vocab_size=stock.get_vocab_size() + spare)
    assert len(list(about_cut(asked, make_tokenizer(asked, [])))) == (spare < 0)


def test_trimming_keeps_the_steps_to_a_common_token_unless_residues_go_too():
    texts = [b"abc"] * 9 + [b"xy"] * 3 + [b"xyz"] * 2
    whole, trimmed, bare = (
        make_tokenizer(TokenizerConfig(**keys), texts) for keys in ({}, {"trim": 4}, {"trim": 4, "trim_residues": True})
    )
    assert merged(whole) == {b"ab", b"abc", b"xy", b"xyz"}
    assert [whole.pieces[token] for token in residues(whole, whole.counts(texts)[0])] == [b"ab"]
    assert merged(trimmed) == {b"ab", b"abc", b"xy"}  # With the uses of xyz, xy has five.
    assert merged(bare) == {b"abc", b"xy"}
    assert [len(ids) for ids in bare.encode([b"abc", b"xyz", b"ab"])] == [1, 2, 2]


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "word"])
def test_other_kinds_lose_just_their_rare_tokens(kind):
    whole, trimmed = trained(kind=kind), trained(kind=kind, trim=10)
    counts = whole.counts(TEXTS).uses
    assert merged(trimmed) == {piece for piece in merged(whole) if counts[whole.ids[piece]] >= 10} != merged(whole)
    assert trimmed.loses is None


@pytest.mark.parametrize("name", ["bpe", "superbpe", "unsplit"])
@settings(max_examples=25)
@given(st.lists(ANY_BYTES, min_size=1, max_size=3))
def test_dropout_keeps_the_text_and_runs_from_canonical_to_bytes(name, texts):
    tokenizer = trained(**LOSSLESS[name])
    never, some, always = (shared_dropout(tokenizer, rate).encode(texts, 0, 0) for rate in (0, 0.3, 1))
    for text, ids, canonical in zip(texts, never, tokenizer.encode(texts), strict=True):
        # Dropout takes a run of bytes that are not UTF-8 for a word, and may merge them, which `encode` never does.
        assert ids.tolist() == canonical.tolist() or re.search("[\udc80-\udcff]{2}", decoded(text))
    assert [tokenizer.decode(ids) for ids in some] == texts
    assert all((tokenizer.sizes[ids] == 1).all() for ids in always)


def test_dropout_depends_on_the_seed_and_the_place_alone(tmp_path):
    dropout, texts = Dropout(trained(), 0.2), [prose(seed, 50).encode() for seed in (0, 1, 2, 2)]
    together = [ids.tolist() for ids in dropout.encode(texts, 7, 100)]
    assert [dropout.encode([text], 7, 100 + n)[0].tolist() for n, text in enumerate(texts)] == together
    assert together[2] != together[3]
    assert dropout.encode(texts, 8, 100)[0].tolist() != together[0]
    llama = load_tokenizer(saved(sentencepiece("BPE", metaspace=False), tmp_path))
    assert [llama.pieces[token] for token in Dropout(llama, 1).encode([b"ab"], 0, 0)[0]] == [b" ", b"a", b"b"]


def test_dropout_draws_from_the_distribution_of_the_paper_s_loop():
    tokenizer, chance, draws = trained(), random.Random(0), 4000
    word = max(piece for piece in tokenizer.pieces if len(piece) == 6 and piece[1:].isalpha())
    ranks = {(tokenizer.pieces[a], tokenizer.pieces[b]): n for n, (a, b, _) in enumerate(tokenizer.merges)}

    def plain():
        parts = [bytes([value]) for value in word]
        while left := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks and chance.random() >= 0.3]:
            _, at = min(left)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return tuple(parts)

    expected = Counter(plain() for _ in range(draws))
    found = Counter(
        tuple(tokenizer.pieces[i] for i in ids) for ids in Dropout(tokenizer, 0.3).encode([word] * draws, 0, 0)
    )
    assert len(expected) > 4
    assert (expected - found).total() / draws < 0.04


def dropped_one_word_at_a_time(tokenizer, text, rate, seed, number):
    """Stored runs resume on exactly these draws."""
    ranks = {(tokenizer.pieces[a], tokenizer.pieces[b]): n for n, (a, b, _) in enumerate(tokenizer.merges)}
    ((ids, starts),) = tokenizer.encode_words([text])
    words = [[tokenizer.pieces[token] for token in ids[a:b]] for a, b in pairwise([*starts, len(ids)])]
    words = [part for word in words for part in (word if len(b"".join(word)) > 32 else [b"".join(word)])]
    keys = iter(np.random.default_rng([seed, number]).bit_generator.random_raw(len(b"".join(words))).tolist())
    for word in words:
        parts, states = [bytes([value]) for value in word], [next(keys) for _ in word]
        while True:
            states = [(state * 6364136223846793005 + 1442695040888963407) % 2**64 for state in states]
            pairs = enumerate(pairwise(parts))
            if not (left := [(ranks[p], at) for at, p in pairs if p in ranks and (states[at] >> 11) / 2**53 >= rate]):
                break
            _, at = min(left)
            parts[at] += parts.pop(at + 1)
            del states[at + 1]
        yield from parts


@pytest.mark.parametrize("name", ["bpe", "superbpe", "unsplit"])
@pytest.mark.parametrize(("rate", "slots"), [(0.1, 32), (0.6, 1)])
def test_dropout_gives_the_very_tokens_of_a_plain_loop_also_where_hashes_collide(name, rate, slots, monkeypatch):
    monkeypatch.setattr("hchunk.tokenizers.dropout._SLOTS_PER_MERGE", slots)
    tokenizer, texts = trained(**LOSSLESS[name]), [b"", prose(5, 200).encode(), b"a", *AWKWARD.values(), b""]
    for number, (text, ids) in enumerate(zip(texts, Dropout(tokenizer, rate).encode(texts, 7, 40), strict=True), 40):
        expected = dropped_one_word_at_a_time(tokenizer, text, rate, 7, number)
        assert [tokenizer.pieces[token] for token in ids] == list(expected)


def test_splitting_tokens_keeps_the_text():
    tokenizer, text = trained(kind="unigram"), prose(4).encode()
    (ids,) = tokenizer.encode([text])
    none, some, most = (split_in_two(tokenizer, ids, share, np.random.default_rng(0)) for share in (0, 0.3, 1))
    assert len(ids) == len(none) < len(some) < len(most) <= 2 * len(ids)
    assert tokenizer.decode(some) == tokenizer.decode(most) == text
