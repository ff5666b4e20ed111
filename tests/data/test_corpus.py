import hashlib
import random
import shutil
from itertools import groupby, islice
from pathlib import Path

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.config.resolve import resolve
from hchunk.data.corpus import store, table
from hchunk.data.corpus.windows import pieces
from tests.data.helpers import corpus_of, write, write_records
from tests.helpers import prose, write_jsonl


def plain_split(texts, max_bytes):
    """The split that docs/fairness.md describes, with everything in memory."""

    def draw(parts, min_count):
        chosen, size = set(), 0
        for text in sorted((text for part in parts for text in part), key=lambda text: hashlib.sha256(text).digest()):
            if size >= target and len(chosen) >= min_count:
                break
            chosen.add(text)
            size += len(text)
        return chosen

    target, parts = min(max_bytes, int(sum(map(len, texts)) * 0.05)), [[text] for text in texts]
    chosen = draw(parts, 10)
    if len(chosen) < 10 or sum(len(text) for text in texts if text in chosen) > 3 * target:
        parts = [pieces(text, max(target // 20, 64)) for text in texts]
        chosen = draw(parts, 1)
    runs = [(held, b"".join(run)) for part in parts for held, run in groupby(part, chosen.__contains__)]
    return [[text for held, text in runs if held == side] for side in (False, True)]


@pytest.mark.parametrize("seed", range(12))
def test_the_split_is_that_of_a_plain_loop_whatever_the_slab(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(table, "SLAB", 17)
    draw = random.Random(seed)
    count = [1, 3, 30, 400][seed % 4]
    texts = [prose(draw.randrange(2 * count), draw.choice([3, 6000 // count])) for _ in range(count)] + ["x" * 999]
    max_bytes = draw.choice([300, 10**9])
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", texts), holdout_bytes=max_bytes)
    found = [list(split.documents) for split in (corpus.train, corpus.validation)]
    assert found == plain_split([text.encode() for text in texts], max_bytes)


@pytest.mark.parametrize(("count", "words", "start"), [(300, 40, "22f29e33fb9d0ca7"), (3, 9000, "b068daff73672d25")])
def test_a_corpus_keeps_the_hash_that_stored_runs_know_it_by(tmp_path, count, words, start):
    assert corpus_of(write_jsonl(tmp_path / "a.jsonl", [prose(n, words) for n in range(count)])).hash.startswith(start)


def test_a_corpus_too_small_to_split_is_an_error(tmp_path):
    with pytest.raises(HchunkError, match="too little distinct text"):
        corpus_of(write(tmp_path / "a.txt", b"tiny"))


def grouped(tmp_path, sizes):
    records = [{"text": f"{n} {prose(at, 30)}", "repo": f"r{n}"} for n, size in enumerate(sizes) for at in range(size)]
    random.Random(0).shuffle(records)
    corpus = corpus_of(write_records(tmp_path / "a.jsonl", records), group="repo", holdout_groups=True)
    assert len(corpus.train.documents) + len(corpus.validation.documents) == sum(sizes)
    train, held = ({int(text.split()[0]) for text in split.documents} for split in (corpus.train, corpus.validation))
    assert not train & held
    return corpus, held


def test_groups_stay_on_one_side_and_a_huge_one_is_trained_on(tmp_path):
    corpus, held = grouped(tmp_path, [300] + [3] * 200)
    assert 0 not in held
    assert 0.05 <= corpus.validation.total_bytes / corpus.train.total_bytes < 0.06
    assert set(corpus.validation.documents.group_names(corpus.validation.groups.tolist()).values()) == {
        f"r{n}" for n in held
    }


def test_of_a_few_large_groups_the_smallest_is_held_out_with_a_warning(tmp_path):
    corpus, held = grouped(tmp_path, [40, 30, 50])
    assert held == {1}
    assert "validation is 1 of 3 groups (25." in corpus.warnings[0]
    with pytest.raises(HchunkError, match='only one group, "r0"'):
        grouped(tmp_path, [40])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([600, 400] + [1] * 12, "13 of 14 groups (39."), ([300, 200] + [3] * 12, "largest (5")],
)
def test_held_out_groups_that_are_unlike_the_corpus_are_given_by_their_share(tmp_path, sizes, message):
    assert message in grouped(tmp_path, sizes)[0].warnings[0]


def source(path, count, group=None, start=0, **keys):
    """Of distinct texts of 20 bytes, three to a repository."""
    records = [
        {"text": random.Random(start + n).randbytes(10).hex(), "repo": f"{path.stem}{n // 3}"} for n in range(count)
    ]
    return {"path": str(write_records(path, records)), "group": group, **keys}


@pytest.mark.parametrize("groups", [(None, None), (None, "repo"), ("repo", "repo")])
def test_validation_follows_the_weights_also_with_groups_and_a_small_source(tmp_path, groups):
    large, small = (
        source(tmp_path / "a.jsonl", 6000, groups[0]),
        source(tmp_path / "b.jsonl", 2400, groups[1], 10**6, weight=4),
    )
    corpus = corpus_of([large, small])
    assert [len(corpus.validation.documents.of_source(at)) for at in (0, 1)] == [30, 120]
    assert not corpus.warnings


def test_without_weights_a_source_with_no_groups_gives_its_share_of_the_bytes(tmp_path):
    corpus = corpus_of([source(tmp_path / "a.jsonl", 1800), source(tmp_path / "b.jsonl", 600, "repo", 10**6)])
    assert [len(corpus.validation.documents.of_source(at)) for at in (0, 1)] == [90, 30]


def test_validation_that_weights_make_small_or_unlike_the_mixture_is_flagged(tmp_path):
    small, unlike = (
        corpus_of(
            [source(tmp_path / "a.jsonl", 3000), source(tmp_path / "b.jsonl", 600, "repo", 10**6, weight=9)]
        ).warnings[0],
        corpus_of([source(tmp_path / "a.jsonl", 3000, weight=9), source(tmp_path / "b.jsonl", 3000)]).warnings[0],
    )
    assert "validation is only" in small
    assert "a.jsonl is 90% of the mixture but 50% of validation" in unlike


def test_copies_stay_on_one_side_with_weights_and_are_not_scored_where_groups_part_them(tmp_path):
    corpus = corpus_of([source(tmp_path / "a.jsonl", 900, weight=3), source(tmp_path / "b.jsonl", 1200)])
    assert not set(corpus.train.documents) & set(corpus.validation.documents)
    corpus = corpus_of([source(tmp_path / name, 900, "repo") for name in ("a.jsonl", "b.jsonl")])
    trained = set(corpus.train.documents)
    assert trained & set(corpus.validation.documents)
    assert trained.isdisjoint(corpus.unseen["validation"].windows) or corpus.unseen["validation"].was_trained_on


def test_a_group_field_may_first_come_in_a_later_job(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "JOB_BYTES", 200)
    records = [{"text": f"{n:020}"} | ({"repo": n} if n >= 20 else {}) for n in range(40)]
    assert (
        "20 documents have no group"
        in corpus_of(write_records(tmp_path / "a.jsonl", records), group="repo").warnings[0]
    )


def test_a_file_past_one_sources_max_bytes_is_left_to_the_next(tmp_path):
    for name in "abc":
        write(tmp_path / f"corpus/{name}.txt", name.encode() * 4)
    held = write(tmp_path / "held.txt", b"held")
    for limit, texts in [(4, [b"aaaa", b"bbbb", b"cccc"]), (5, [b"aaaa", b"b", b"cccc"])]:
        sources = [{"path": str(tmp_path / "corpus"), "max_bytes": limit}, str(tmp_path / "corpus/*")]
        assert list(corpus_of(sources, validation=held).train.documents) == texts


def test_a_glob_is_flagged_only_if_it_matches_in_no_split(tmp_path):
    for name in ("train/a.txt", "train/b.txt", "held/c.txt"):
        write(tmp_path / name, name.encode())
    warnings = corpus_of(tmp_path / "train", validation=tmp_path / "held", exclude=["b.txt", "typo"]).warnings
    assert warnings[1:] == ['data.exclude: "typo" matches no file, so it left nothing out.']


def test_eval_leaves_out_the_run_and_says_when_a_verdict_is_over_part_of_a_source(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "runs/a")
    files = [write(tmp_path / "a.txt", b"one"), write(tmp_path / "b.txt", b"other")]
    results = hchunk.evaluate(run / "bpe", [files[0], tmp_path], data_format="text", device="cpu")
    scored = {name: source["arms"]["bpe"]["bytes_scored"] for name, source in results["sources"].items()}
    assert scored == {str(files[0]): 3, f"{tmp_path} (less earlier sources)": 5}
    inside = write(run / "sample.txt", b"wanted")
    assert hchunk.evaluate(run / "bpe", inside, device="cpu")["arms"]["bpe"]["bytes_scored"] == 6


def test_weights_are_shares_of_bytes_and_epochs_are_each_sources_own(tmp_path):
    large = write_jsonl(tmp_path / "large.jsonl", [prose(seed, 200) for seed in range(300)])
    small = write_records(tmp_path / "small.jsonl", [{"body": prose(seed, 4).upper()} for seed in range(400)])
    corpus = corpus_of([str(large), {"path": str(small), "weight": 3, "field": "body"}], holdout_bytes=500)
    for windows in (list(islice(corpus.train.shuffled(0), 9000)), corpus.train.sample(50_000)):
        assert sum(len(window) for window in windows if window.isupper()) / sum(map(len, windows)) == pytest.approx(
            0.75, 0.01
        )
    sizes = [sum(len(text) for text in corpus.train.documents if text.isupper() == upper) for upper in (False, True)]
    assert corpus.train.epochs(1e6) == pytest.approx([0.25e6 / sizes[0], 0.75e6 / sizes[1]])
    held = sum(len(text) for text in corpus.validation.documents if text.isupper())
    assert held / corpus.validation.total_bytes == pytest.approx(0.75, abs=0.1)
    with pytest.raises(HchunkError, match="no text left to give its weight to"):
        corpus_of([str(large), {"path": str(large), "weight": 3}])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[{path: a, wieght: 2}]", 'data.train.0: unknown key "wieght". A source has: .*weight'),
        ("data.train=[a, {path: b, weight: 0}]", "data.train.1: weight: should be greater"),
        ("data.train=[[a]]", "should be a path, or a mapping"),
        ("data.test={path: a, weight: 2}", "only data.train takes a weight"),
        ("data.encoding=rot13", "not a text encoding"),
        ("data.fasta.uper=true", 'Did you mean "upper"'),
    ],
)
def test_a_mistake_in_a_source_is_named(override, message):
    with pytest.raises(HchunkError, match=message):
        resolve("quickstart", [override])
