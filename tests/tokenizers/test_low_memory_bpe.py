import json
import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from hchunk.tokenizers import bpe as low_memory_bpe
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
    assert low_memory_bpe.learn(words * 2 + words[:3], size) == by_the_library(words * 2 + words[:3], size)


@pytest.mark.parametrize("size", [1500, 40_000])
def test_the_merges_are_the_librarys_on_dna_and_words(size):
    draw = random.Random(0)
    words = ["".join(draw.choices("ACGT", k=256)) for _ in range(40)] + prose(0, 5000).split()
    assert low_memory_bpe.learn(words, size) == by_the_library(words, size)


def test_only_much_text_of_long_words_suits_it():
    cases = [(10**8, "ACGT" * 64), (10**8, " word"), (10**6, "ACGT" * 64)]
    assert [low_memory_bpe.suits(size, [word] * 9) for size, word in cases] == [True, False, False]
