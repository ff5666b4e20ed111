import json
import shutil
import time

import pandas
import pytest

import hchunk
from hchunk.boundaries.history import HistoryRecorder, read_history

pytestmark = pytest.mark.usefixtures("no_plots")

FILE = "hnet.history.jsonl"
KEYS = [
    "arms.bpe=null",
    "arms.hnet.layout=[C1, [T1], C1]",
    "arms.hnet.chunker.bytes_per_chunk=3",
    "flops=6e8",
    "data.max_bytes=10000",
    "curve={points: 6, max_bytes: 200}",
    "checkpoint_every=4",
]


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory, no_plots):
    hchunk.train(config, KEYS, out=(out := tmp_path_factory.mktemp("whole")))
    return out


def test_each_point_of_the_curve_is_recorded_and_the_last_is_the_saved_model(run):
    points = read_history(hchunk.load(run / "hnet")._inner, None)
    curve = pandas.read_csv(run / "hnet/metrics.csv").dropna(subset="validation_bits_per_byte").to_dict("records")
    assert [(point.step, point.flops) for point, _ in points] == [(row["step"], row["flops"]) for row in curve]
    last = points[-1][1]
    (final,) = hchunk.load(run / "hnet").boundaries(last.document.text)
    assert last.starts == [final]
    assert list(points[0][1].probabilities[0]) != list(last.probabilities[0])
    sample = json.loads((run / "results.json").read_text())["arms"]["hnet"]["sample"]
    assert sample.replace("¦", "").encode() == last.document.text
    assert not (run / "bpe.history.jsonl").exists()


def test_recording_changes_no_weight_and_costs_no_seconds(config, whole, tmp_path, monkeypatch):
    hours, clock = [], time.perf_counter
    monkeypatch.setattr(HistoryRecorder, "record", lambda *_: hours.append(3600))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(hours))
    results = hchunk.train(config, KEYS, out=tmp_path)
    assert len(hours) == 6
    assert results["arms"]["hnet"]["seconds"] < 3600
    assert (tmp_path / "hnet/model.safetensors").read_bytes() == (whole / "hnet/model.safetensors").read_bytes()


def test_a_resumed_run_has_each_point_once(config, whole, tmp_path, crash_at):
    with crash_at(8):
        hchunk.train(config, KEYS, out=tmp_path)
    steps = [json.loads(line)["step"] for line in (tmp_path / FILE).read_text().splitlines()[1:]]
    assert steps[0] <= 4 < steps[-1]
    with (tmp_path / FILE).open("a") as file:
        file.write('{"step":3,"flo')
    hchunk.train(config, KEYS, out=tmp_path)
    assert (tmp_path / FILE).read_bytes() == (whole / FILE).read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: text.replace('"text": "', '"text": "longer'),
        lambda text: text.replace('"starts":[[0,', '"starts":[[0,9999,'),
        lambda text: text.replace('"format_version": 1', '"format_version": 99'),
    ],
)
def test_a_damaged_record_is_named(whole, tmp_path, damage):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / FILE).write_text(damage((run / FILE).read_text()))
    with pytest.raises(hchunk.HchunkError, match=f"{FILE}: cannot be read"):
        hchunk.export_boundaries(hchunk.load(run / "hnet"), [b"some text"], out=tmp_path / "page.html", history=True)
