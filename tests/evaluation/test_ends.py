"""A window costs every arm the same event: that the text starts with its bytes."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import hchunk
from hchunk.config import ArmConfig, TokenizerConfig
from hchunk.evaluation.scoring import tally
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.tokenizers import Bytes, Codec, make_tokenizer
from tests.helpers import AWKWARD, prose, random_model


def letters(seed, size, alphabet="ab"):
    return "".join(random.Random(seed).choices(alphabet, k=size)).encode()


def model_of(texts, **keys):
    """Random weights, with nearly all the probability on the tokens that are made of the texts' letters."""
    tokenizer = make_tokenizer(settings := TokenizerConfig(**keys), texts)
    torch.manual_seed(0)
    arm = ArmConfig(layout=["T1"], width=[16], ngram_rows=11, frequent_units=None, tokenizer=settings)
    model = LanguageModel.build(arm, tokenizer, 256, "cpu")
    with torch.no_grad():
        for weight in model.network.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    foreign = torch.tensor([not set(piece) <= set(b"".join(texts)) for piece in tokenizer.pieces])
    model.network.head.register_forward_hook(lambda module, inputs, logits: logits - 30 * foreign)
    return model


def brute_force(model, text):
    """Tries every token of the vocabulary after every prefix of the text's tokens, with a pass for each."""
    (own,), pieces, total = model.tokenizer.encode([text]), model.tokenizer.pieces, 0
    spelled = model.tokenizer.prefix.add(text)
    for count, token in itertools.product(range(len(own)), range(len(pieces))):
        ids = np.append(own[:count], token)
        if b"".join(pieces[one] for one in ids).startswith(spelled):
            log_p = model.network(pack([ids])).logits.double().log_softmax(1)
            total += math.exp(sum(log_p[place, one].item() for place, one in enumerate(ids)))
    return -math.log2(total)


@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "kmer", "k": 3},
        {"kind": "bpe", "vocab_size": 268},
        {"kind": "unigram", "vocab_size": 268},
        {"kind": "bpe", "vocab_size": 268, "prefix_space": "start"},
    ],
    ids=str,
)
def test_the_cost_of_a_window_is_the_sum_over_the_tokens_that_can_cover_its_end(keys):
    model = model_of([letters(seed, 30, "aab ") for seed in range(40)], **keys)
    texts = [letters(size, size, "aab ") for size in range(1, 12)]
    assert tally(model, texts).bits == pytest.approx([brute_force(model, text) for text in texts], abs=1e-4)


@pytest.mark.parametrize("size", [3, 4, 5])
def test_the_texts_of_one_length_share_all_the_probability_of_a_model_of_whole_kmers(size):
    model = model_of([letters(seed, 30) for seed in range(40)], kind="kmer", k=3)
    short = torch.from_numpy(model.tokenizer.sizes < 3)
    model.network.head.register_forward_hook(lambda module, inputs, logits: logits - 30 * short)
    texts = [bytes(text) for text in itertools.product(b"ab", repeat=size)]
    assert (2 ** -tally(model, texts).bits).sum() == pytest.approx(1, abs=1e-4)


def test_no_token_costs_under_nothing_and_no_window_costs_more_than_its_own_tokens():
    model, scores = random_model(layout=["T1"], width=[16], tokenizer={}), []
    texts = [text[:90] for text in [*AWKWARD.values(), *(prose(seed).encode() for seed in range(9))]]
    bits = tally(model, texts, watch=scores.append).bits
    assert all((score.bits >= 0).all() for score in scores)
    own = np.array([score.bits.sum() for score in hchunk.Model(model, "float32").score(texts)])
    assert (bits <= own + 1e-4).all()
    assert (bits < own - 0.1).any()


def test_eval_sums_over_the_end_and_a_models_own_score_does_not(run):
    text, model = b"dnosi osio", hchunk.load(run / "bpe", device="cpu")
    scored = hchunk.evaluate(run / "bpe", [text]).arms["bpe"]
    assert scored.bits_per_byte * len(text) == pytest.approx(brute_force(model._inner, text), abs=1e-3)
    assert model.score(text).bits_per_byte > scored.bits_per_byte


def test_the_tokens_that_cover_some_bytes_are_those_that_begin_with_them():
    pieces = [bytes(piece) for size in (1, 2, 3) for piece in itertools.product(b"\0a\xfe\xff", repeat=size)]
    codec = Bytes()
    Codec.__init__(codec, pieces)
    for start in [b"", b"b", b"aaaa", *pieces]:
        assert sorted(codec.covering(start)) == [n for n, piece in enumerate(pieces) if piece.startswith(start)]
