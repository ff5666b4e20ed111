import base64
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError
from hchunk.boundaries.marks import marked, split
from hchunk.boundaries.segmentation import Segmented
from hchunk.data.corpus.documents import Document
from hchunk.evaluation.results import Verdict
from hchunk.report.verdict import pair_sentences
from tests.helpers import prose

MARKUP = '<script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} [red]中文 🙂'


def test_the_report_is_one_file_with_the_verdict_and_the_plots(run, parsed):
    page, results = (
        parsed((run / "report.html").read_text(encoding="utf-8")),
        json.loads((run / "results.json").read_text()),
    )
    best, worst = sorted(arm["bits_per_byte"] for arm in results["arms"].values())
    assert f"No verdict: {results['withheld'][0]}" in page.text  # The shared run's arms differ in size.
    assert [row[2:4] for row in page.rows[1:3]] == [[f"{best:.4f}", ""], [f"{worst:.4f}", f"{worst / best - 1:+.1%}"]]
    plots = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True) for link in page.links]
    for plot, label in zip(plots, [b"training FLOPs", b"training seconds", b"bytes per chunk"], strict=True):
        assert all(text in plot for text in (label, b"bpe", b"hnet"))


@pytest.mark.parametrize(
    ("difference", "low", "high", "start"),
    [
        (0.1, 0.05, 0.15, "y is better than x: x - y = +0.1000 bits per byte (+5.0%), with a 95% interval of +0.0500"),
        (-0.1, -0.15, -0.05, "x is better than y"),
        (0.1, -0.01, 0.21, "There is no clear difference"),
        (0.1, None, None, "There is no clear difference"),
    ],
)
def test_the_verdict_follows_the_interval(difference, low, high, start):
    comparison = {"a": "x", "b": "y", "difference": difference, "low": low, "high": high, "covers": "held-out sample"}
    results = Verdict.parse({"arms": {"y": {"bits_per_byte": 2}}, "comparisons": [comparison]})
    assert pair_sentences(results)[0].startswith(start)


def cut(text, *starts):
    return Segmented(Document("", text), list(starts), [])


def test_marks_show_stages_and_starts_inside_characters():
    assert marked(cut("ab cd 中文".encode(), [0, 2, 5, 7, 9], [0, 5])) == "ab¦ cd‖ ┆中¦文"
    assert marked(cut("中文".encode(), [0, 1, 2, 3, 5])) == "┆中¦┆文"
    assert marked(cut(b"\x1b[2J\xff\x80\r\n\xc2\xa6\xe2\x80\xae", [0, 5])) == "\\x1b[2J\\xff¦\\x80\\x0d\n\\u00a6\\u202e"


@given(st.text(st.characters(categories=["L", "N", "So"]), min_size=1), st.sets(st.integers(0, 40)))
def test_pieces_join_back_to_the_text(text, starts):
    starts = sorted(at for at in starts | {0} if at < len(text.encode()))
    assert "".join(piece.text for piece in split(cut(text.encode(), starts))) == text


@pytest.fixture
def data(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text(
        json.dumps({"id": 7, "text": prose(1)}) + "\n" + json.dumps({"id": "<b>", "text": MARKUP})
    )
    (tmp_path / "in/b.txt").write_bytes(b"raw \xff\x1b bytes")
    return tmp_path / "in"


def test_jsonl_and_parquet_hold_the_models_boundaries(run, data, tmp_path):
    model = hchunk.load(run / "hnet")
    for name in ("out.jsonl", "out.parquet"):
        hchunk.export_boundaries(model, data, out=tmp_path / name, probabilities=True)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [line["id"] for line in lines] == [7, "<b>", str(data / "b.txt")]
    for line, row, text in zip(lines, rows, [prose(1).encode(), MARKUP.encode(), b"raw \xff\x1b bytes"], strict=True):
        assert list(line) == ["id", "length", "starts", "windows", "probabilities", "made_with"]
        del line["made_with"]
        assert (line["length"], line["starts"]) == (len(text), model.boundaries(text))
        assert [at for at, p in enumerate(line["probabilities"][0]) if p > 0.5] == line["starts"][0]
        assert row == line | {
            "id": str(line["id"]),
            "probabilities": [pytest.approx(line["probabilities"][0], abs=1e-7)],
        }


@pytest.mark.parametrize("arm", ["hnet", "bpe"])
def test_markup_and_control_bytes_stay_text(run, data, tmp_path, arm, parsed):
    for name in ("out.html", "out.txt"):
        hchunk.export_boundaries(hchunk.load(run / arm), data, out=tmp_path / name)
    page = parsed((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert not page.tags & {"img", "b"}
    assert "<script>alert" not in page.text
    text = (tmp_path / "out.txt").read_text(encoding="utf-8").replace("¦", "").replace("┆", "")
    assert f"==> <b> <==\n{MARKUP}\n" in text
    assert "\x1b" not in text


def test_a_failed_export_loses_nothing(run, data, tmp_path):
    model, out = hchunk.load(run / "hnet"), tmp_path / "out.jsonl"
    out.write_text("earlier")
    (data / "c.jsonl").write_text("{broken")
    with pytest.raises(HchunkError, match=r"c\.jsonl, line 1"):
        hchunk.export_boundaries(model, data, out=out, overwrite=True)
    with pytest.raises(HchunkError, match="is part of an input"):
        hchunk.export_boundaries(model, tmp_path, out=out, overwrite=True)
    assert out.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.jsonl"]


def test_a_notebook_shows_the_whole_text_as_text(run, parsed):
    model = hchunk.load(run / "hnet")
    for shown in (model.score(MARKUP + "\x1b"), model.boundaries(MARKUP + "\x1b")):
        page = parsed(shown._repr_html_())
        assert (page.text.strip().splitlines()[0], page.tags) == (MARKUP + "\\x1b", {"div", "span", "p"})
