"""What `hchunk.evaluate` warns of: unequal aids, unused tables, routers off their rate, and uniform guessing."""

import math
import random
import re

import numpy as np
import pytest

import hchunk
from hchunk.data.corpus.windows import pieces
from hchunk.evaluation.fairness import collapse
from hchunk.evaluation.scoring import Tally
from hchunk.evaluation.warnings import about_router
from hchunk.model.embedding import MODULUS
from tests.data.helpers import write_records
from tests.helpers import STORED, arm_keys, make_uniform, prose, random_model


def test_eval_warns_of_models_that_differ_in_their_aids(tmp_path):
    (text := tmp_path / "text").write_text(prose(0, 50))

    def warned(*models):
        warnings = hchunk.evaluate([STORED / model for model in models], text, device="cpu").warnings
        return [
            aid for aid in ("copying", "selected") if any(f"Only hnet has {aid}" in warning for warning in warnings)
        ]

    assert warned("format-4/bpe", "format-5/hnet") == ["copying", "selected"]
    assert warned("format-5/bpe", "format-5/hnet") == []


@pytest.mark.parametrize(("free", "warned"), [(10, False), (1000, True)])
def test_a_table_that_the_text_cannot_fill_gets_a_warning(free, warned, save_model):
    model = random_model(**arm_keys("C", 0, ngrams=[2, 3, 4, 5], ngram_table="selected", ngram_rows=1200))
    model.network.embedding.keys[-free:] = MODULUS
    warnings = " ".join(hchunk.evaluate(save_model(model), [b"some text"]).warnings)
    assert re.findall(r"([\d,]+) of its parameters are unused", warnings) == [f"{16 * free:,}"] * warned


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([1000, 500, 255], None),
        ([1000, 500, 220], "off its target of 4.00"),
        ([1000, 990, 250], "collapsed: stage 1"),
        ([1000, 500, 10], "collapsed: stage 2"),
    ],
)
def test_a_router_that_collapsed_or_missed_is_flagged(positions, expected):
    arm, scored = random_model(**arm_keys("C", 2)).arm, Tally(np.zeros(1), 1000, positions, np.array(positions[-1:]))
    found = [*about_router(arm, scored), *filter(None, [collapse(arm, scored)])]
    assert [expected in warning for warning in found] == ([True] if expected else [])


DNA = "".join(random.Random(0).choices("ACGT", k=3000))


def warnings_of(results):
    return [warning for warning in results.warnings if "uniform" in warning]


@pytest.mark.parametrize(
    ("text", "bits"),
    [(DNA, 2), (DNA + "N", 2), (DNA + "N" * 30, math.log2(5)), (DNA + DNA.lower(), 3), (DNA[:50], 8), ("A" * 999, 1)],
    ids=range(6),
)
def test_a_uniform_guess_is_among_the_bytes_that_the_text_is_made_of(run, text, bits):
    model = make_uniform(hchunk.load(run / "hnet", device="cpu"))
    (warning,) = warnings_of(hchunk.evaluate(model, [text.encode()]))
    assert f"with 8.000 bits per byte against {bits:.3f} " in warning


def test_a_model_that_guesses_uniformly_gets_a_warning_and_a_trained_one_does_not(run):
    text, models = prose(900, 40), [hchunk.load(run / arm, device="cpu") for arm in ("bpe", "hnet")]
    assert warnings_of(hchunk.evaluate(models, [text])) == []
    results = hchunk.evaluate(map(make_uniform, models), [text])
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


@pytest.mark.parametrize(("size", "decides"), [(400, True), (0, False)])
def test_a_group_that_a_model_cannot_read_withholds_the_verdict_if_it_weighs_on_the_score(run, tmp_path, size, decides):
    records = [{"text": prose(900, 4000), "kind": "prose"}, {"text": DNA[:size] or "Q#", "kind": "other"}]
    results = hchunk.evaluate(run, write_records(tmp_path / "a.jsonl", records), group="kind")
    assert any("uniform on 1 of 2 groups" in warning for warning in results.warnings)
    assert any("uniform" in cause for cause in results.withheld) == decides
    assert [any("uniform" in cause for cause in group.withheld) for group in results.groups.values()] == [True, False]
