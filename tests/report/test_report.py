"""A run's report, and users' text in the pages and files of an export."""

import base64
import json

import pyarrow.parquet
import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import prose

MARKUP = '<script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} [red]中文 🙂'


def test_the_report_is_one_file_with_the_verdict_and_the_plots(run, parsed):
    page, results = (
        parsed((run / "report.html").read_text(encoding="utf-8")),
        json.loads((run / "results.json").read_text()),
    )
    best, worst = sorted(arm["bits_per_byte"] for arm in results["arms"].values())
    assert results["withheld"] == []
    assert f"with {best:.4f} bits per byte" in page.text
    assert [row[2:4] for row in page.rows[1:3]] == [[f"{best:.4f}", ""], [f"{worst:.4f}", f"{worst / best - 1:+.1%}"]]
    plots = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True) for link in page.links]
    for plot, label in zip(plots, [b"training FLOPs", b"training seconds", b"bytes per chunk"], strict=True):
        assert all(text in plot for text in (label, b"bpe", b"hnet"))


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
