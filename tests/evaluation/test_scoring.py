import math
import shutil

import numpy as np
import pytest
import torch

import hchunk
from hchunk import HchunkError, Model
from hchunk.data.corpus.windows import pieces
from tests.helpers import AWKWARD, STORED_RUN, arm_keys, prose, random_model, write_config, write_jsonl

KINDS = {"tokens": arm_keys("T", 0, tokenizer={}), "bytes": arm_keys("T", 0), "chunks": arm_keys("C", 2)}


@pytest.mark.parametrize(("kind", "vocabulary"), [("tokens", 320), ("bytes", 256), ("chunks", 256)])
def test_a_zeroed_head_costs_log2_of_the_vocabulary_a_unit(kind, vocabulary):
    model = random_model(**KINDS[kind])
    torch.nn.init.zeros_(model.network.head.weight)
    text = prose(1).encode()
    score = Model(model, "float32").score(text)
    np.testing.assert_allclose(score.bits, math.log2(vocabulary), rtol=1e-6)
    assert score.ends[-1] == len(text)
    assert (len(score.bits) == len(text)) == (kind != "tokens")


@pytest.mark.parametrize("kind", ["bytes", "chunks"])
def test_the_probabilities_of_all_next_bytes_sum_to_one(kind):
    scores = Model(random_model(**KINDS[kind]), "float32").score([b"ab c" + bytes([byte]) for byte in range(256)])
    assert sum(2 ** -score.bits[-1] for score in scores) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", AWKWARD)
def test_every_byte_is_scored_once(run, tmp_path, name):
    text = AWKWARD[name]
    (tmp_path / "text").write_bytes(text)
    for arm, result in hchunk.evaluate(run, tmp_path / "text", data_format="text")["arms"].items():
        score = hchunk.load(run / arm).score(text)
        assert result["bytes_scored"] == score.ends[-1] == len(text)
        assert result["bits_per_byte"] == pytest.approx(score.bits.sum() / len(text)) == score.bits_per_byte
        assert (np.diff(score.ends) > 0).all()


def test_documents_combine_by_bytes_not_by_averaging(run, tmp_path):
    texts = [prose(1000), "Z#Q"]
    for arm, result in hchunk.evaluate(run, write_jsonl(tmp_path / "two.jsonl", texts))["arms"].items():
        long, short = (hchunk.load(run / arm).score(text) for text in texts)
        assert short.bits_per_byte > 2 * long.bits_per_byte
        apart = [hchunk.evaluate(run / arm, [text.encode()]).arms[arm].bits_per_byte * len(text) for text in texts]
        assert result["bits_per_byte"] == pytest.approx(sum(apart) / (len(texts[0]) + 3))


@pytest.mark.parametrize("arm", ["bpe", "hnet"])
def test_an_empty_text_has_no_units(run, arm):
    model = hchunk.load(run / arm)
    assert (len(model.score("").bits), model.boundaries("")) == (0, [[]])


def test_scores_are_float32_unless_asked_otherwise(run):
    exact = hchunk.load(run / "hnet").score(prose(2))
    with torch.autocast("cpu", torch.bfloat16):
        assert hchunk.load(run / "hnet").score(prose(2)).bits.tolist() == exact.bits.tolist()
    rough = hchunk.load(run / "hnet", precision="bfloat16").score(prose(2))
    assert 0 < abs(rough.bits_per_byte - exact.bits_per_byte) < 0.02


def test_a_name_that_two_runs_share_gets_its_runs_in_front(run, tmp_path):
    shutil.copytree(run / "hnet", tmp_path / "other/hnet")
    results = hchunk.evaluate([run, tmp_path / "other", run / "bpe"])
    assert list(results["arms"]) == ["bpe", "run/hnet", "other/hnet"]
    pair = results["comparisons"][-1]
    assert (pair.a, pair.b, pair.difference, pair.low) == ("other/hnet", "run/hnet", 0, -pair.high)


def test_unlike_models_are_scored_on_the_same_windows_and_flagged(run, tmp_path, no_plots):
    keys = ["context=32", "arms.hnet=null", "flops=1e8", "data.max_bytes=10000", "data.holdout_bytes=500"]
    hchunk.train(write_config(tmp_path), keys, out=tmp_path / "other")
    with pytest.raises(HchunkError, match="held out different text"):
        hchunk.evaluate([run, tmp_path / "other"])
    results = hchunk.evaluate([run, tmp_path / "other"], write_jsonl(tmp_path / "new.jsonl", [prose(999)]))
    warnings = " ".join(results["warnings"])
    assert all(
        words in warnings for words in ("windows of 32 bytes", "not have equal FLOPs", "not trained on the same text")
    )

    write_jsonl(tmp_path / "corpus.jsonl", [prose(seed) for seed in range(50)])
    with pytest.raises(HchunkError, match="held-out text has changed"):
        hchunk.evaluate(tmp_path / "other")


def test_a_smaller_context_scores_smaller_windows_and_a_larger_one_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text := prose(0, 30).encode())
    model = hchunk.load(STORED_RUN / "hnet")
    expected = sum(model.score(window).bits.sum() for window in pieces(text, 16)) / len(text)
    assert hchunk.evaluate(STORED_RUN, path, context=16)["arms"]["hnet"]["bits_per_byte"] == pytest.approx(expected)
    assert model.score(text).bits_per_byte != pytest.approx(expected)
    with pytest.raises(hchunk.HchunkError, match="65 is more than the 64 bytes"):
        hchunk.evaluate(STORED_RUN, path, context=65)
