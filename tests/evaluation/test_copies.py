import random
import re

import numpy as np
import pytest

import hchunk
from hchunk.data.corpus.documents import Document
from hchunk.evaluation import fairness, intervals
from tests.data.helpers import corpus_of, windows_of, write_records
from tests.evaluation.helpers import margin
from tests.helpers import prose, write_jsonl


def windows(texts, groups=None, context=64):
    groups = groups or [None] * len(texts)
    return windows_of([Document("", text.encode(), group) for text, group in zip(texts, groups, strict=True)], context)


@pytest.mark.parametrize(
    ("count", "words", "groups"), [(12, 30, 0), (3, 300, 0), (1, 900, 0), (40, 20, 15), (12, 5, 4)]
)
def test_copies_join_the_clusters_that_the_text_has_without_them(count, words, groups):
    draw, texts = random.Random(0), [prose(seed, words) for seed in range(count)]
    names = [str(number % groups) for number in range(count)] if groups else None
    extra = draw.choices(range(count), k=30)
    # The copies lie in other groups than their originals.
    copied = windows(
        texts + [texts[at] for at in extra], names and names + [f"mirror {draw.randrange(9)}" for _ in extra]
    )
    plain = windows(texts, names)
    expected = np.concatenate([intervals.clusters(plain)[plain.owners == at] for at in [*range(count), *extra]])
    assert intervals.clusters(copied).tolist() == expected.tolist()
    assert (intervals.count_copies(plain), intervals.count_copies(copied)) == (0, 30)


@pytest.mark.parametrize(("own", "count"), [(2, 12), (4, 24)])
def test_a_group_that_is_largely_copied_from_another_is_resampled_with_it(own, count):
    texts, names = [], []
    for name in "abcdefghijkl":
        texts += [f"{name}0", f"{name}1", f"{name}0", *(f"{name}{2 + number}" for number in range(own))]
        names += [name] * 2 + [f"fork of {name}"] * (1 + own)
    found = intervals.clusters(windows(texts, names)).reshape(12, -1)
    assert (len(np.unique(found)), found[:, 0].tolist()) == (count, found[:, 2].tolist())


def test_a_document_that_every_group_has_leaves_the_groups_apart():
    texts = [text for name in "abcdefghijkl" for text in ("licence", name, name.upper())]
    found = intervals.clusters(windows(texts, [str(number // 3) for number in range(36)])).reshape(12, 3)
    assert (len(set(found[:, 0])), len(set(found[:, 1])), found[:, 1].tolist()) == (1, 12, found[:, 2].tolist())


def test_a_part_of_the_text_counts_only_its_own_copies():
    found = windows([*"abcdefghijkl", *"abcdefghijkl", "a"])
    assert (intervals.count_copies(found), intervals.count_copies(found, np.arange(12, 25))) == (13, 1)
    assert intervals.clusters(found, np.arange(12, 25)).tolist() == [*range(12), 0]


def test_held_out_pieces_are_copies_by_their_text_and_not_by_their_keys(tmp_path):
    held = corpus_of(write_jsonl(tmp_path / "a.jsonl", [prose(0, 9000), prose(0, 9000), prose(1, 9000)])).validation
    texts = list(held.documents)
    assert 0 < intervals.count_copies(held) == len(texts) - len(set(texts))


def test_the_interval_covers_the_truth_95_times_in_100_with_copies(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    draw, covered = np.random.default_rng(0), 0
    texts = draw.permutation(np.repeat(np.arange(12), draw.integers(10, 40, 12)))
    found = windows([f"text {number:02}" for number in texts])
    for _ in range(400):
        bits = found.sizes * draw.normal(0.1, 0.05, 12)[texts]
        covered += abs(bits.sum() / found.total_bytes - 0.1) <= margin(bits, found.sizes, intervals.clusters(found))
    assert 0.92 <= covered / 400 <= 0.98


def test_copying_every_document_changes_no_interval_and_is_reported(run, tmp_path, monkeypatch):
    # That allowance is measured on a sample, which the copies change.
    monkeypatch.setattr("hchunk.evaluation.scored_models.NoncanonicalLosses", lambda *_: None)
    records = [{"text": prose(900 + number, 12), "half": str(number % 2)} for number in range(12)]
    once, often = (
        hchunk.evaluate(
            run, write_records(tmp_path / f"{times}.jsonl", records * times), group="half", by="kind,frequency"
        )
        for times in (1, 25)
    )

    def ends(results):
        pairs = [verdict.comparisons[0] for verdict in (results, *results.groups.values())]
        return [pair[end] for pair in (*pairs, *pairs[0].by["frequency"].values()) for end in ("low", "high")]

    assert ends(often) == pytest.approx(ends(once), abs=1e-4)
    assert (once.copies, often.copies, [part.copies for part in often.groups.values()]) == (0, 288, [144, 144])
    assert "288 of the 300 scored documents are copies of another, which leaves 12 distinct" in repr(often)
    assert re.search(r"group +bytes +copies .*\n.*\n *0 +[\d,]+ +144 .*\n *1 +[\d,]+ +144 ", repr(often))
    assert often.xz_bits_per_byte == once.xz_bits_per_byte
    assert "opies of" not in repr(once)


def test_a_few_copies_get_a_note_and_many_a_warning(run):
    few, many = (hchunk.evaluate(run / "bpe", texts) for texts in ([prose(900), "x", "x"], [prose(900)] * 2))
    assert any(note.startswith("1 of the 3 scored documents is a copy of") for note in few.notes)
    assert any("50% of the bytes" in warning for warning in many.warnings)
    assert "scored documents" not in " ".join(few.warnings + many.notes)


@pytest.mark.parametrize("checked", [2**23, 2**16])
def test_repeats_that_are_no_whole_copies_get_a_warning(checked, monkeypatch):
    monkeypatch.setattr(fairness, "MAX_CHECKED", checked)
    monkeypatch.setattr(fairness, "STRETCHES", 16)
    texts = [prose(seed, 150) for seed in range(12)]
    near = [f"{text}{number}" for number in range(10) for text in texts]

    def warned(*arguments):
        return len(list(fairness.repeat_causes(windows(*arguments))))

    assert (warned(near), warned(["".join(near)])) == (1, 1)
    assert warned(texts) == warned(texts * 10) == warned([text * 10 for text in texts]) == 0
    assert warned(near, [str(number % 12) for number in range(120)]) == 0
