"""The low-memory BPE trainer against the library's, and the progress that training a tokenizer reports."""

import json
import logging
import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import hchunk
from hchunk.support import progress
from hchunk.tokenizers import bpe
from tests.helpers import prose


def by_the_library(words, size):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        words, tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


@given(st.lists(st.text("aab 學", min_size=1, max_size=40), max_size=30), st.integers(256, 330))
@settings(max_examples=60)
def test_the_merges_are_the_librarys_ties_and_runs_included(words, size):
    assert bpe.learn(words * 2 + words[:3], size) == by_the_library(words * 2 + words[:3], size)


@pytest.mark.parametrize("size", [1500, 40_000])
def test_the_merges_are_the_librarys_on_dna_and_words(size):
    draw = random.Random(0)
    words = ["".join(draw.choices("ACGT", k=256)) for _ in range(40)] + prose(0, 5000).split()
    assert bpe.learn(words, size) == by_the_library(words, size)


def test_only_much_text_of_long_words_suits_it():
    cases = [(10**8, "ACGT" * 64), (10**8, " word"), (10**6, "ACGT" * 64)]
    assert [bpe.suits(size, [word] * 9) for size, word in cases] == [True, False, False]


TEXTS = [prose(seed, 200).encode() for seed in range(5)]


@pytest.fixture
def shares(caplog, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    caplog.set_level(logging.INFO, "hchunk")
    return lambda task: [record.done for record in caplog.records if getattr(record, "task", "") == task]


def test_making_a_tokenizer_is_a_task_that_begins_and_ends(shares):
    hchunk.train_tokenizer(TEXTS, ["vocab_size=270"])
    assert shares("making the tokenizer") == [0, 1]


def test_the_task_gives_a_size_only_where_one_was_asked_for(shares, caplog):
    hchunk.train_tokenizer(TEXTS, ["vocab_size=270"])
    hchunk.train_tokenizer(TEXTS, ["kind=char"])
    assert {"bpe, of 270 tokens", "char"} <= set(caplog.messages)


def test_unigram_reports_each_round_of_pruning(shares):
    hchunk.train_tokenizer(TEXTS, ["kind=unigram", "vocab_size=260"])
    *rounds, last = shares("pruning tokens")
    assert len(rounds) > 1
    assert (rounds, last) == ([(number + 1) / len(rounds) for number in range(len(rounds))], 1)


def test_the_low_memory_trainer_reports_each_merge(shares):
    bpe.learn(["abcdefgh"], 260)
    assert shares("merging pairs") == [0.25, 0.5, 0.75, 1, 1]
