import math
import random

import pytest
import torch

import hchunk
from hchunk.data.corpus.documents import Document
from hchunk.data.corpus.windows import pieces
from hchunk.evaluation.fairness import byte_guess
from hchunk.evaluation.results import RankedSetting
from hchunk.report.scaling import ranking_table
from tests.data.helpers import windows_of, write_records
from tests.helpers import prose

DNA = "".join(random.Random(0).choices("ACGT", k=3000))


def warnings_of(results):
    return [warning for warning in results.warnings if "uniform" in warning]


@pytest.mark.parametrize(
    ("text", "bits"),
    [(DNA, 2), (DNA + "N", 2), (DNA + "N" * 30, math.log2(5)), (DNA + DNA.lower(), 3), (DNA[:50], 8), ("A" * 999, 1)],
    ids=range(6),
)
def test_a_uniform_guess_is_among_the_bytes_that_the_text_is_made_of(text, bits):
    assert byte_guess(windows_of([Document("", text.encode())], 64), slice(None)).bits_per_byte == bits


def test_a_model_that_guesses_uniformly_gets_a_warning_and_a_trained_one_does_not(run):
    text, models = prose(900, 40), [hchunk.load(run / arm, device="cpu") for arm in ("bpe", "hnet")]
    assert warnings_of(hchunk.evaluate(models, [text])) == []
    with torch.no_grad():
        for model in models:
            model._inner.network.head.weight.zero_()
    results = hchunk.evaluate(models, [text])
    bpe, hnet = sorted(warnings_of(results))
    bits = math.log2(320) * (len(models[0].score(text).bits) - len(pieces(text.encode(), 64))) / len(text)
    assert f"against {bits:.3f} for a uniform guess among its 320 tokens" in bpe
    assert hnet.startswith("hnet is no better than uniform, with 8.000 bits per byte against 8.000")
    assert {bpe, hnet} <= set(results.withheld)


def test_a_group_that_a_model_knows_nothing_about_is_named(run, tmp_path):
    records = [{"text": prose(900, 2000), "kind": "prose"}, {"text": DNA[:400], "kind": "genome"}]
    (warning,) = warnings_of(hchunk.evaluate(run / "hnet", write_records(tmp_path / "a.jsonl", records), group="kind"))
    assert warning.startswith("hnet is no better than uniform on 1 of 2 groups: genome, with ")
    assert "against 2.000 for a uniform guess among the 4 byte values" in warning


def test_a_ranking_names_its_copies_and_the_settings_that_learned_nothing():
    shared = {"arm": "hnet", "budget": 1e9, "setting": "", "seed_deviation": None, "behind_best": None, "text": ""}
    shared |= {"bytes_per_unit": 4, "seconds": 1, "seeds": [0], "models": ["a"], "uniform_bits_per_byte": 2}
    rows = [RankedSetting(**shared, rank=rank, bits_per_byte=score, copies=7) for rank, score in ((1, 1.9), (2, 2.1))]
    *_, copies, uniform = ranking_table(rows).note.splitlines()
    assert copies.endswith("originals: 7.")
    assert uniform.endswith("uniform guess: hnet at 1e9 FLOPs, rank 2.")


@pytest.mark.parametrize(("size", "decides"), [(400, True), (0, False)])
def test_a_group_that_a_model_cannot_read_withholds_the_verdict_if_it_weighs_on_the_score(run, tmp_path, size, decides):
    records = [{"text": prose(900, 4000), "kind": "prose"}, {"text": DNA[:size] or "Q#", "kind": "other"}]
    results = hchunk.evaluate(run, write_records(tmp_path / "a.jsonl", records), group="kind")
    assert any("uniform on 1 of 2 groups" in warning for warning in results.warnings)
    assert any("uniform" in cause for cause in results.withheld) == decides
    assert [any("uniform" in cause for cause in group.withheld) for group in results.groups.values()] == [True, False]
