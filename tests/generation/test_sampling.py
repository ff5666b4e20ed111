"""The sampler against closed forms, and stop strings against a plain search."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hchunk.generation.batch import Continuation
from hchunk.generation.prediction import Settings, choose
from tests.helpers import Dtypes

P = np.array([0, 0.1, 0.4, 0, 0.2, 0.3, 0])


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({}, P),
        ({"temperature": 0}, P == 0.4),
        ({"temperature": 1e-300}, P == 0.4),
        ({"temperature": 0.5}, P**2),
        ({"temperature": 1e300}, P > 0),
        ({"top_k": 2}, P * (P > 0.25)),
        ({"top_k": 99}, P),
        ({"top_p": 0.71}, P * (P > 0.15)),
        ({"top_p": 0.69}, P * (P > 0.25)),
        ({"top_p": 1e-9}, P == 0.4),
        ({"top_k": 3, "top_p": 0.75}, P * (P > 0.25)),  # 0.7 of the 0.9 that top-k leaves
        ({"temperature": 0.5, "top_p": 0.8}, P**2 * (P > 0.25)),  # 0.25 of 0.3
    ],
    ids=str,
)
def test_even_draws_give_each_choice_its_share(keys, weights):
    draws = [*np.arange(1000) / 1000, 1 - 2**-53]
    chosen = choose(torch.tensor(P).float().log().expand(len(draws), -1), draws, Settings(max_bytes=1, **keys))
    shares = np.bincount(chosen, minlength=len(P)) / len(draws)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=2e-3)
    assert not shares[weights == 0].any()


def test_a_choice_too_rare_for_float32_sums_is_drawn_with_no_float64():
    with Dtypes() as seen:
        chosen = choose(torch.tensor([[1, 1e-8, 1]]).log().expand(3, -1), [0.4, 0.5, 0.6], Settings(max_bytes=1))
    assert chosen == [2, 1, 0]
    assert torch.float64 not in seen.found


LETTERS = st.text("abc", min_size=1, max_size=3).map(str.encode)


@given(st.lists(LETTERS, max_size=9), st.lists(LETTERS, max_size=2), st.integers(0, 20))
def test_the_text_ends_before_the_first_stop_string_to_be_complete_and_nothing_settled_is_taken_back(
    units, stops, limit
):
    new, shown = Continuation(Settings(max_bytes=limit, stop=stops)), []
    for unit in units:
        new.add(unit, 1)
        shown.append(bytes(new.text[: new.settled]))
    text = b"".join(units)[:limit]
    _, end = min(((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text), default=(0, None))
    assert new.text == text[:end]
    assert all(map(new.text.startswith, shown))
    assert not new.done or new.settled == len(new.text)
