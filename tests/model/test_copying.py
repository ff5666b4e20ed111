import random

import numpy as np
import pytest
import torch

from hchunk.model.copying import Copier
from hchunk.model.sequences import START, Sequences, pack
from tests.helpers import arm_keys, random_model


def searched(read, orders):
    """The rank and the guess, after a start symbol and then `read`."""
    for rank, order in reversed(list(enumerate(orders, 1))):
        for end in range(len(read) - 1, order - 1, -1):
            if read[end - order : end] == read[-order:]:
                return rank, read[end]
    return 0, START


@pytest.mark.parametrize("seed", range(10))
def test_a_match_is_the_latest_occurrence_of_the_longest_ngram_in_its_own_window(seed):
    draw = random.Random(seed)
    orders = sorted(draw.sample(range(1, 9), draw.randint(1, 4)))
    windows = [draw.choices([0, 1, 70_000], k=draw.randint(1, 90)) for _ in range(3)] * 2
    ids = pack([np.array(window) for window in windows])
    match = Copier(8, orders).find(ids, Sequences.of(ids, ids == START, 99).position)
    expected = [searched(window[:at], orders) for window in windows for at in range(len(window))]
    assert list(zip(match.rank.tolist(), match.guess.tolist(), strict=True)) == expected


def test_trust_moves_the_logit_of_the_guess_and_no_other():
    network, ids = (
        random_model(**arm_keys("C", 1, copy_orders=[2])).network,
        pack([np.frombuffer(b"abcabd.", np.uint8)]),
    )
    with torch.no_grad():
        trusting = network(ids).logits
        network.copier.trust.zero_()
        assert (trusting - network(ids).logits).nonzero().tolist() == [[5, ord("c")]]
