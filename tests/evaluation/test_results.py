import json

import pytest

from hchunk import migrations
from hchunk.evaluation.result_files import RunResults
from hchunk.evaluation.results import Comparison
from hchunk.report.breakdowns import breakdowns, mixture_table
from hchunk.report.verdict import pair_sentences
from tests.helpers import FORMATS, STORED


@pytest.mark.parametrize("version", FORMATS)
def test_the_results_of_every_stored_format_get_types_and_keep_their_keys(version):
    stored = json.loads((STORED / f"format-{version}/results.json").read_text())
    results = RunResults.parse(stored)
    assert json.dumps(results) == json.dumps(stored)
    assert results.arms["hnet"].parameters == stored["arms"]["hnet"]["parameters"]
    assert results.corpus.train.bytes == stored["corpus"]["train"]["bytes"]
    assert pair_sentences(results)[0].startswith("bpe is better than hnet" if version < 8 else "There is no verdict")
    assert [table.title for table in breakdowns(RunResults.parse(migrations.results(stored)))] == ["By group"] * (
        version > 1
    )
    assert len(mixture_table(results.get("mixture", [])).records) == len(stored.get("mixture", []))


def test_a_new_run_has_the_keys_of_a_stored_one_in_their_order(run):
    stored = STORED / "format-4"
    old, new = (json.loads((folder / "results.json").read_text()) for folder in (stored, run))
    for part in (
        lambda results: results,
        lambda results: results["arms"]["bpe"],
        lambda results: results["arms"]["hnet"],
        lambda results: results["comparisons"][0],
        lambda results: results["corpus"],
    ):
        assert [key for key in part(new) if key in part(old)] == list(part(old))


def test_swapping_a_pair_negates_its_difference_and_each_part():
    def comparison(a, b, difference, low, high):
        figures = {"difference": difference, "low": low, "high": high, "covers": "held-out sample"}
        return Comparison.parse({"a": a, "b": b, **figures, "by": {"noise": {"typos": figures}}})

    assert comparison("x", "y", 2, 1, 4).swapped() == comparison("y", "x", -2, -4, -1)
    assert comparison("x", "y", 2, None, None).swapped() == comparison("y", "x", -2, None, None)
