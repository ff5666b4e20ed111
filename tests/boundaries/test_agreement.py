import gzip
import json
import re
import shutil
from collections import Counter
from itertools import combinations, pairwise
from statistics import median_low

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError, Model
from hchunk.boundaries.agreement import agreement
from hchunk.boundaries.segmentation import Segmented
from hchunk.data.corpus.documents import Document
from tests.helpers import arm_keys, prose, random_model, write_jsonl

TEXTS = [prose(5, 60), "學而 時習之\u3000不亦 <b> é\n" * 9]
GOLD = [{"text": "ab 中文好 cd", "segments": ["a", "b", " ", "中文", "好", " ", "cd"]}]


def row(text, ours, theirs):
    found, other = (Segmented(Document("", text), [sorted({0, *starts})], []) for starts in (ours, theirs))
    return agreement([found], {"x": lambda _: other})[0]


def scores(ours, theirs):
    both = len(ours & theirs)
    return {"precision": both / len(ours), "recall": both / len(theirs), "f1": 2 * both / (len(ours) + len(theirs))}


@pytest.fixture(scope="module")
def spaces():
    return Model(random_model(**arm_keys("C", 1, "space")), "float32")


@given(st.integers(1, 30).flatmap(lambda n: st.tuples(st.just(n), *[st.sets(st.integers(0, n - 1))] * 2)))
def test_each_shift_scores_as_a_plain_loop_does(case):
    size, ours, theirs = case
    found = row(b"x" * size, ours, theirs)
    free = set(range(1, size))
    for shift in range(-4, 5):
        pairs = [(at in ours, at + shift in theirs) for at in free if at + shift in free]
        either = sum(a + b for a, b in pairs)
        assert found["f1_by_shift"][str(shift)] == (2 * sum(map(all, pairs)) / either if either else None)
    assert (found["best_shift"]["f1"] or 0) == max(f1 or 0 for f1 in found["f1_by_shift"].values())


def test_the_random_chunkers_score_the_mean_over_every_choice_of_starts():
    text, theirs = "a中b文cé".encode(), {1, 2, 8}
    found = row(text, {3, 4}, theirs)
    for name, places in {"random": range(1, 11), "random_characters": [1, 4, 5, 8, 9]}.items():
        every = [scores(set(ours), theirs) for ours in combinations(places, 2)]
        assert found[name] == pytest.approx({key: np.mean([choice[key] for choice in every]) for key in every[0]})


def test_forced_starts_alone_score_nothing():
    assert row(b"x" * 9, (), ())["exact"] == {"precision": None, "recall": None, "f1": None}


def test_the_result_has_its_keys_and_a_score_that_is_none_keeps_its_key(spaces, tmp_path):
    result = hchunk.compare_boundaries(spaces, write_jsonl(tmp_path / "a.jsonl", ["x"]), against="words")
    assert " ".join(result) == "format_version documents bytes windows shift agreement stages warnings"
    stored = json.loads(json.dumps(result))
    assert stored["agreement"][0]["best_shift"] == {"shift": 0, "precision": None, "recall": None, "f1": None}
    assert stored["stages"][0]["commonest"] == [{"text": "x", "count": 1}]


def test_a_start_at_each_space_is_a_byte_before_each_word(spaces, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [prose(1, 200).rstrip(".\n")])
    (found,) = hchunk.compare_boundaries(spaces, data, against="words", shift=0)["agreement"]
    assert found["exact"]["f1"] == 0
    assert found["best_shift"] == {"shift": 1, "precision": 1, "recall": 1, "f1": 1}
    (shifted,) = hchunk.compare_boundaries(spaces, data, against="words")["agreement"]
    assert (shifted["exact"]["f1"], shifted["best_shift"]["shift"]) == (1, 0)


def test_the_command_shifts_the_export_and_the_comparison(spaces, tmp_path, cli, save_model):
    command = (
        "boundaries",
        save_model(spaces._inner),
        write_jsonl(tmp_path / "a.jsonl", ["one two three "]),
        "--shift",
        "1",
    )
    assert json.loads(cli(*command, "--chunks").stdout)["chunks"] == [["one ", "two ", "three "]]
    assert "after --shift 1" in " ".join(cli(*command, "--against", "words").stdout.split())


def test_every_kind_of_reference_gives_the_scores_of_its_own_starts(run, tmp_path):
    model, data = Model(random_model(**arm_keys("C", 2)), "float32"), write_jsonl(tmp_path / "a.jsonl", TEXTS)
    stock, other = tokenizers.Tokenizer.from_file(str(run / "bpe/tokenizer.json")), hchunk.load(run / "hnet")

    def tokens(text):
        starts = (start for start, _ in stock.encode(text).offsets)
        return [len(text[: at + bool(re.match(" [^ ]", text[at:]))].encode()) for at in starts]

    expected = {
        "words": lambda text: [len(text[: space.end()].encode()) for space in re.finditer(r"\s+(?=\S)", text)],
        "characters": lambda text: [len(text[:at].encode()) for at in range(len(text))],
        str(run / "bpe/tokenizer.json"): tokens,
        str(run / "bpe"): tokens,
        str(run / "hnet"): lambda text: other.boundaries(text)[0],
    }
    result = hchunk.compare_boundaries(model, data, against=list(expected))
    assert [(found["against"], found["stage"]) for found in result["agreement"]] == [
        (n, s) for n in expected for s in (1, 2)
    ]
    for found in result["agreement"]:
        ours, theirs = set(), set()
        for text in TEXTS:
            ours |= {(text, at) for at in model.boundaries(text)[found["stage"] - 1] if at}
            theirs |= {(text, at) for at in expected[found["against"]](text) if at}
        assert found["exact"] == pytest.approx(scores(ours, theirs))

    for stage, figures in enumerate(result["stages"]):
        chunks = [t.encode()[a:b] for t in TEXTS for a, b in pairwise([*model.boundaries(t)[stage], None])]
        assert dict(figures["lengths"]) == Counter(map(len, chunks))
        assert figures["mean"] == pytest.approx(result["bytes"] / len(chunks))
        assert figures["median"] == median_low(map(len, chunks))
        assert figures["inside_characters"] == 0
        raw = [t.encode()[at] for t in TEXTS for at in model.boundaries(t, shift=0)[stage]]
        inside = hchunk.compare_boundaries(model, data, shift=0).stages[stage].inside_characters
        assert inside == pytest.approx(np.mean([byte & 0xC0 == 0x80 for byte in raw]))
        assert [chunk["count"] for chunk in figures["commonest"]] == sorted(Counter(chunks).values())[::-1][:100]


def test_a_model_agrees_with_itself_stage_by_stage(run, save_model):
    folder = save_model(random_model(**arm_keys("C", 2)))
    rows = hchunk.compare_boundaries(hchunk.load(folder), run / "config.yaml", against=folder)["agreement"]
    assert {(found.stage, found.against_stage) for found in rows if found.exact.f1 == 1} == {(1, 1), (2, 2)}


def test_counts_stay_within_their_stated_error_when_rare_chunks_are_forgotten(spaces, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "a.jsonl", [prose(seed, 40) for seed in range(9)])
    exact = {chunk.text: chunk.count for chunk in hchunk.compare_boundaries(spaces, data).stages[0].commonest}
    monkeypatch.setattr("hchunk.boundaries.compare_boundaries.MAX_DISTINCT", 20)
    result = hchunk.compare_boundaries(spaces, data)
    missed = int(re.search(r"up to (\d+) too low", result["warnings"][0])[1])
    assert len(commonest := result["stages"][0]["commonest"]) <= 20
    assert all(0 <= exact[chunk["text"]] - chunk["count"] <= missed for chunk in commonest[:10])


def test_gold_segments_are_read_however_they_are_saved(spaces, tmp_path):
    line = json.dumps(GOLD[0], ensure_ascii=False)
    (tmp_path / "plain.jsonl").write_bytes(line.encode())
    (tmp_path / "windows.jsonl.gz").write_bytes(gzip.compress(f"\ufeff{line}\r\n\r\n".encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(GOLD), tmp_path / "table.parquet")
    ours = set(spaces.boundaries(GOLD[0]["text"])[0][1:])
    for gold in list(tmp_path.iterdir()):
        (found,) = hchunk.compare_boundaries(spaces, against=gold)["agreement"]
        assert found["exact"] == scores(ours, {1, 2, 3, 9, 12, 13})
    (tmp_path / "bare.jsonl").write_text(json.dumps(GOLD[0] | {"segments": ["a", "b", "中文", "好", "cd"]}))
    (found,) = hchunk.compare_boundaries(spaces, tmp_path / "plain.jsonl", against=tmp_path / "bare.jsonl")["agreement"]
    assert found["exact"] == scores(ours, {1, 3, 9, 13})


def test_gold_is_scored_up_to_where_max_bytes_cuts_its_text(spaces, tmp_path):
    (tmp_path / "gold.jsonl").write_text(json.dumps(GOLD[0]))
    result = hchunk.compare_boundaries(spaces, against=tmp_path / "gold.jsonl", max_bytes=12)
    ours = set(spaces.boundaries("ab 中文好")[0][1:])
    assert (result["bytes"], result["agreement"][0]["exact"]) == (12, scores(ours, {1, 2, 3, 9}))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "ab cd"}, 'record 2: has no "segments"'),
        ({"text": "ab cd", "segments": [0, 3]}, "a list of strings"),
        ({"text": "ab cd", "segments": ["ab", "d"]}, 'record 2: the segment "d" is not next in the text, "cd"'),
        ({"text": "ab cd", "segments": ["ab"]}, "the segments end before the text does"),
        ({"text": "ab cd", "segments": ["ab", "cd"]}, 'has no record with the text of "d0"'),
    ],
)
def test_gold_that_does_not_fit_its_text_is_refused(spaces, tmp_path, record, message):
    (tmp_path / "gold.jsonl").write_text(f"{json.dumps(GOLD[0])}\n{json.dumps(record)}\n")
    with pytest.raises(HchunkError, match=message):
        hchunk.compare_boundaries(spaces, write_jsonl(tmp_path / "a.jsonl", ["x"]), against=tmp_path / "gold.jsonl")


def test_the_command_prints_tables_or_what_the_call_gives(run, tmp_path, cli):
    data = write_jsonl(tmp_path / "a.jsonl", [*TEXTS, "\x1b[2J" * 50])
    command = "boundaries", run / "hnet", data, "--against", "words", "--against", "bpe", "--against", run / "bpe"
    result = json.loads(cli(*command, "--json").stdout)
    assert result == hchunk.compare_boundaries(hchunk.load(run / "hnet"), data, against=command[4::2])
    assert result["agreement"][1]["exact"] == result["agreement"][2]["exact"]
    printed = cli(*command).stdout
    assert f"{result['agreement'][1]['exact']['f1']:.3f}" in printed
    assert all(words in printed for words in ("best shift", "random bytes", "random characters", "The commonest: ["))
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name at least one file"),
        ("--against words", "Only a file of gold segmentations brings its own"),
        ("a.txt --json", "--json needs --against"),
        ("a.txt --against words --out x", "--out is for the export"),
        ("a.txt --against ./nothing", "--against takes words"),
        ("a.txt --against a.txt", 'has no "segments"'),
        ("a.txt --against lossy.json", "its tokens cannot be placed in the text"),
        ("a.txt --shift 5", "from -4 to 4"),
        ("a.txt --history", "--history needs the format html"),
        ("a.txt --chunks --format text", "need the format jsonl or parquet"),
    ],
)
def test_a_mistake_gets_one_message(run, tmp_path, monkeypatch, arguments, message, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copy(run / "config.yaml", "a.txt")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")).save("lossy.json")
    done = cli("boundaries", run / "hnet", *arguments.split())
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
