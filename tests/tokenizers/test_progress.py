import logging

import pytest

from hchunk.config import TokenizerConfig
from hchunk.support import progress
from hchunk.tokenizers import bpe as low_memory_bpe
from hchunk.tokenizers import make_tokenizer
from tests.helpers import prose

TEXTS = [prose(seed, 200).encode() for seed in range(5)]


@pytest.fixture
def shares(caplog, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    caplog.set_level(logging.INFO, "hchunk")
    return lambda task: [record.done for record in caplog.records if getattr(record, "task", "") == task]


def test_making_a_tokenizer_is_a_task_that_begins_and_ends(shares):
    make_tokenizer(TokenizerConfig(vocab_size=270), TEXTS)
    assert shares("making the tokenizer") == [0, 1]


def test_the_task_gives_a_size_only_where_one_was_asked_for(shares, caplog):
    make_tokenizer(TokenizerConfig(vocab_size=270), TEXTS)
    make_tokenizer(TokenizerConfig(kind="char"), TEXTS)
    assert {"bpe, of 270 tokens", "char"} <= set(caplog.messages)


def test_unigram_reports_each_round_of_pruning(shares):
    make_tokenizer(TokenizerConfig(kind="unigram", vocab_size=260), TEXTS)
    *rounds, last = shares("pruning tokens")
    assert len(rounds) > 1
    assert (rounds, last) == ([(number + 1) / len(rounds) for number in range(len(rounds))], 1)


def test_the_low_memory_trainer_reports_each_merge(shares):
    low_memory_bpe.learn(["abcdefgh"], 260)
    assert shares("merging pairs") == [0.25, 0.5, 0.75, 1, 1]
