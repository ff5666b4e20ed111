"""The n-gram table and the choice of its entries, against dictionaries of tuples."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from hchunk.model.embedding import MODULUS, PRIOR_COUNT, hashes, most_informative
from hchunk.model.sequences import START, Sequences, pack
from tests.helpers import LEXICON, arm_keys, plan_of, prose, random_model, write_jsonl


def ending(window, at, order):
    """What position `at` has read last. Before the window, it is all start symbols."""
    return tuple([START] * order + list(window[:at]))[-order:]


def key(ngram):
    return int(hashes(torch.tensor(ngram), torch.arange(len(ngram)), [len(ngram)])[0, -1])


def gains(windows, orders):
    places = [(window.tolist(), at) for window in windows for at in range(len(window))]
    units = Counter(window[at] for window, at in places)
    p, found = [units[window[at]] / len(places) for window, at in places], Counter()
    for order in (1, *orders):
        pairs = [(ending(window, at, order), window[at]) for window, at in places]
        seen, followed = Counter(ngram for ngram, _ in pairs), Counter(pairs)
        for number, pair in enumerate(pairs):
            better = (followed[pair] - 1 + PRIOR_COUNT * p[number]) / (seen[pair[0]] - 1 + PRIOR_COUNT)
            found[pair[0]] += math.log(better / p[number])
            p[number] = better
    return {key(ngram): gain for ngram, gain in found.items() if len(ngram) > 1}


@pytest.mark.parametrize("seed", range(4))
def test_ngrams_are_ranked_by_the_nats_that_they_save(seed):
    draw = random.Random(seed)
    windows = [np.frombuffer(prose(seed + n, draw.randint(1, 40)).encode(), np.uint8) for n in range(8)]
    orders, count = sorted(draw.sample(range(2, 7), 2)), draw.randint(5, 60)
    chosen, expected = most_informative(windows, orders, count).tolist(), gains(windows, orders)
    assert len(set(chosen)) == count
    assert [expected[one] for one in chosen] == pytest.approx(sorted(expected.values())[::-1][:count], abs=1e-5)


def test_a_common_ngram_that_predicts_nothing_loses_to_a_rare_one_that_does():
    draw = random.Random(0)
    text = b"".join(b"xab" if draw.random() < 0.02 else draw.choice([b"aa", b"ac", b"ca", b"cc"]) for _ in range(3000))
    assert text.count(b"aa") > 10 * text.count(b"xa")
    assert most_informative([np.frombuffer(text, np.uint8)], [2], 1).tolist() == [key(tuple(b"xa"))]


@pytest.mark.parametrize("table", ["hashed", "selected"])
@pytest.mark.parametrize(("orders", "slices"), [([2, 3], 1), ([2, 3], 4), ([2, 3, 4, 6], 3)])
@pytest.mark.parametrize("rows", [20, 5000])
def test_the_embedding_and_its_gradient_equal_a_loop(table, orders, slices, rows):
    keys = arm_keys("T", 0, ngrams=orders, ngram_table=table, ngram_slices=slices, ngram_rows=rows)
    embedding, width = random_model(**keys).network.embedding, 16 // slices
    windows = [np.frombuffer(text, np.uint8) for text in (prose(0, 9).encode(), b"x", b"\0\0\xff")]
    known = [] if embedding.keys is None else embedding.keys.tolist()
    assert (MODULUS in known) == (table == "selected" and rows == 5000), "a large table has free entries"
    expected = []
    for window in windows:
        for at in range(len(window)):
            x = embedding.units[int(window[at - 1]) + 1 if at else 0].clone()
            for number, order in enumerate(orders):
                hashed, first = key(ending(window.tolist(), at, order)), number % slices * width
                if table == "hashed" or hashed in known:
                    x[first : first + width] += embedding.ngrams[
                        known.index(hashed) if known else hashed % (rows * slices)
                    ]
            expected.append(x)
    ids = pack(windows)
    both, direction = (embedding(Sequences.of(ids, ids == START, 96)), torch.stack(expected)), torch.randn(len(ids), 16)
    torch.testing.assert_close(*both)
    gradients = [torch.autograd.grad(x, embedding.ngrams, direction)[0] for x in both]
    torch.testing.assert_close(*gradients)
    assert gradients[0].any()


def test_ngrams_are_selected_on_the_training_split_alone_whatever_the_seed(config, tmp_path):
    held_out = write_jsonl(tmp_path / "held-out.jsonl", ["QXZ " * 500])

    def keys(*overrides):
        chosen = plan_of(config, "arms.hnet.ngram_rows=50000", "arms.hnet.ngrams=2", *overrides)
        return set(chosen.arms["hnet"].initial_model().network.embedding.keys.tolist())

    found = keys(f"data.validation={held_out}")
    assert keys(f"data.validation={held_out}", "seed=1") == found
    assert (key(tuple(LEXICON[0][:2].encode())) in found, key(tuple(b"QX")) in found) == (True, False)


@pytest.mark.parametrize("flops", [1e10, 3e14, 1e16])
def test_tables_of_any_size_are_selected_on_the_same_text(flops):
    keys = [f"flops={flops}", "arms.hnet.ngram_rows=1e6", "arms.bpe.tokenizer.max_bytes=4e5", "arms.unigram=null"]
    tokens, hnet = plan_of("quickstart", *keys).arms.values()
    assert tokens.selection_bytes == hnet.selection_bytes > 0
