"""What a score must not depend on: later bytes, other windows and the batch."""

import itertools

import numpy as np
import pytest
import torch

from hchunk import Model
from hchunk.data.documents import Document
from hchunk.evaluation.boundaries import segment
from hchunk.evaluation.scoring import score_batch
from hchunk.layout import KINDS
from hchunk.models.blocks import BLOCKS
from hchunk.models.chunkers import CHUNKERS
from hchunk.models.sequences import pack
from tests.helpers import CONTROLLED, arm_keys, prose, random_reader

ARMS = {
    "-".join(map(str, choice)): arm_keys(*choice)
    for choice in [
        *itertools.product(BLOCKS, [0]),
        *itertools.product(BLOCKS, [1, 2, 3], CHUNKERS, ["select", "mean", "max"]),
    ]
    if choice[1] < 2 or choice[2] != "entropy"
} | {"paper": arm_keys("m", 2, recipe="paper"), "controlled": CONTROLLED}
TEXT = prose(1).encode()[:90]


def test_every_letter_of_a_layout_is_a_block():
    assert set(BLOCKS) == set(KINDS)


@pytest.mark.parametrize("arm", ARMS)
def test_a_later_byte_changes_no_earlier_score_or_boundary(arm):
    reader = random_reader(**ARMS[arm])
    model = Model(reader, "float32")

    def look(text):
        with torch.no_grad():
            return reader.network(pack(reader.tokenizer.encode([text]))).logits, model.boundaries(text)

    logits, starts = look(TEXT)
    assert len(starts[-1]) > 3
    for kept in (1, 22, 23, 64, 70):
        other_logits, other_starts = look(TEXT[:kept] + b"#Q 7" + TEXT[kept + 3 :][::-1][:-1])
        # The prediction of the changed byte itself must not move either.
        torch.testing.assert_close(other_logits[: kept + 1], logits[: kept + 1], rtol=1e-4, atol=1e-4)
        assert not torch.allclose(other_logits[kept + 1], logits[kept + 1], atol=1e-2)
        for ours, theirs in zip(starts, other_starts, strict=True):
            assert [at for at in ours if at < kept] == [at for at in theirs if at < kept]


@pytest.mark.parametrize("arm", [*ARMS, "tokens"])
def test_a_window_scores_the_same_alone_packed_and_at_any_batch_size(arm):
    reader = random_reader(**ARMS.get(arm, arm_keys("T", 0, tokenizer={}, ngrams=[2])))
    windows = [TEXT[:70], b"a", TEXT[5:8], TEXT[::-1], b" \xff\0 x"]
    ids = reader.tokenizer.encode(windows)

    def bits(size):
        return np.concatenate([score_batch(reader, ids[at : at + size], "float32")[0] for at in range(0, 5, size)])

    alone = bits(1)
    for size in (2, 5):
        np.testing.assert_allclose(bits(size), alone, atol=2e-4)
    packed = segment(reader, [Document("", window) for window in windows])
    assert [each.starts for each in packed] == [Model(reader, "float32").boundaries(window) for window in windows]
