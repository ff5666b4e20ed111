import pytest
import torch

from hchunk import Model
from hchunk.boundaries.agreement import bpe_agreement
from hchunk.boundaries.segmentation import segment
from hchunk.config import TokenizerConfig
from hchunk.data.documents import Document
from hchunk.data.windows import pieces
from hchunk.tokenizers import make_tokenizer
from tests.helpers import AWKWARD, arm_keys, prose, random_model

TEXT = prose(3, 60).encode() + b"".join(AWKWARD.values())


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_starts_are_the_bytes_whose_own_position_the_model_keeps(stages):
    model = random_model(**arm_keys("C", stages))
    (found,) = segment(model, [Document("", TEXT)])
    expected, at = [set() for _ in range(stages)], 0
    for window in pieces(TEXT, 96):
        kept = torch.tensor([at, *range(at, at + len(window))])
        for stage, chunks in enumerate(model.network(torch.tensor([-1, *window])).chunks):
            kept = kept[chunks.starts]
            expected[stage] |= set(kept.tolist())
        at += len(window)
    assert found.starts == [sorted(starts) for starts in expected]
    assert set(found.windows) < set(found.starts[-1])

    candidates = range(len(TEXT))
    for starts, probabilities in zip(found.starts, found.probabilities, strict=True):
        assert starts == [at for at, p in zip(candidates, probabilities, strict=True) if p > 0.5]
        candidates = starts


@pytest.mark.parametrize("shift", [-4, -1, 1, 4])
def test_a_shift_moves_each_unforced_start_within_its_window(shift):
    model = Model(random_model(**arm_keys("C", 2)), "float32")
    expected, at = [set(), set()], 0
    for window in pieces(TEXT, 96):
        for stage, (forced, *starts) in zip(expected, model.boundaries(window), strict=True):
            stage |= {at + forced, *(at + start + shift for start in starts if 0 <= start + shift < len(window))}
        at += len(window)
    assert model.boundaries(TEXT, shift=shift) == [sorted(stage) for stage in expected]
    assert model.boundaries(b"", shift=shift) == [[], []]


def test_a_token_model_starts_where_its_scores_end():
    model = Model(random_model(**arm_keys("T", 0, tokenizer={})), "float32")
    assert model.boundaries(TEXT) == [[0, *model.score(TEXT).ends[:-1]]]


def test_agreement_is_f1_without_the_forced_starts():
    model = random_model(**arm_keys("C", 1, "space"))
    model = type(model)(model.arm, model.network, make_tokenizer(TokenizerConfig(), [b"aa bb cc"]))
    # The chunker starts at 2 and 5; the BPE, which has not seen " xy", at 2, 5, 6 and 7.
    assert bpe_agreement(model, [b"aa bb xy"]) == pytest.approx(2 * 2 / (2 + 4))
