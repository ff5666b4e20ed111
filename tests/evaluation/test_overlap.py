import pytest

import hchunk
from tests.data.helpers import corpus_of
from tests.helpers import prose, write_jsonl


@pytest.mark.parametrize(("shared", "warned"), [(["ok"], False), (["ok"] * 4, False), (["ok"] * 6, True)])
def test_shared_documents_get_a_warning_from_a_ten_thousandth_of_the_text_on(tmp_path, shared, warned):
    train = write_jsonl(tmp_path / "a.jsonl", ["ok", prose(0)])
    corpus = corpus_of(train, validation=write_jsonl(tmp_path / "b.jsonl", ["x" * 100_000, *shared]))
    assert [warning[:27] for warning in corpus.warnings] == ["6 of 7 validation documents"] * warned


@pytest.mark.parametrize(("short", "warned"), [("", False), ("y" * 40, True)])
def test_short_documents_and_passages_count_together(tmp_path, short, warned):
    passage = prose(0)[:80]
    train = write_jsonl(tmp_path / "a.jsonl", [passage, "y" * 40])
    held = write_jsonl(tmp_path / "b.jsonl", ["x" * 1_000_000, passage, short or "z"])
    corpus = corpus_of(train, 4096, validation=held)
    assert (corpus.overlaps["validation"].passages, len(corpus.warnings)) == (1, warned)


def test_eval_names_the_documents_that_were_trained_on(run):
    (warning, *_) = hchunk.evaluate(run / "bpe", [prose(seed, 120) for seed in (1, 2, 900)]).warnings
    assert warning.startswith("2 of 3 scored documents are also in the training text")
