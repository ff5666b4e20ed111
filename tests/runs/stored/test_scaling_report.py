import csv
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import yaml

import hchunk
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.plots import scaling_plots
from hchunk.runs.stored import ranking
from tests.evaluation.helpers import forged
from tests.helpers import prose

pytestmark = pytest.mark.usefixtures("no_figures")

IDS = ['=HYPERLINK("x")', "<script>é, \x1b", *(f"d{number}" for number in range(10))]
TEXTS = [prose(seed, 20) for seed in range(900, 912)]
SHAKES = {1e10: {"bpe": 0.2, "hnet": 0.4}, 1e11: {"bpe": 0.16, "hnet": 0}}


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(run, tmp_path_factory, no_figures, cli):
    """Two budgets and two seeds, in which the H-Net overtakes; and a worse setting of the H-Net at the larger."""
    folder = tmp_path_factory.mktemp("study")
    lines = (json.dumps({"id": name, "text": text}) + "\n" for name, text in zip(IDS, TEXTS, strict=True))
    (folder / "text.jsonl").write_text("".join(lines))
    for flops, shake in SHAKES.items():
        for seed in (0, 1):
            forged(run, folder / f"runs/{flops:.0e}-{seed}", seed, flops=flops, shake=shake)
    worse = forged(run, folder / "worse", 0, flops=1e11, shake=0.2, training={"batch_size": 4}) / "hnet"
    command = ["eval", worse, folder / "runs", "--data", folder / "text.jsonl", "--report", folder / "<b>"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hchunk.report.plots.scaling_plots", scaling_plots)  # This one report has its figures.
        done = cli(*command)
    return folder, done.stdout, json.loads((folder / "<b>/report.json").read_text())


def test_only_the_best_setting_on_validation_is_scored(study):
    _, _, results = study
    assert not any("worse" in name for name in results["arms"])
    assert [(point["trials"], point["seeds"]) for point in results["scaling"]["points"]["hnet"]] == [
        (1, [0, 1]),
        (2, [0, 1]),
    ]
    assert any("unequal numbers of trials: hnet 2, bpe 1" in warning for warning in results["warnings"])
    assert not any("equal FLOPs" in warning for warning in results["warnings"])


def test_arms_with_no_budget_in_common_keep_the_warning_of_unequal_flops(study, tmp_path):
    folder = study[0]
    arms = [folder / "runs/1e+10-0/bpe", folder / "runs/1e+11-0/hnet"]
    results = hchunk.evaluate(arms, folder / "text.jsonl", report=tmp_path)
    assert results.withheld[0].startswith("These models did not have equal FLOPs, but from 1e+10 to 1e+11.")
    assert results.answer.startswith("No verdict")


def test_two_budgets_of_one_size_give_no_crossover_though_the_lead_changes_and_the_trend_has_the_tables_gaps(study):
    folder, shown, results = study
    scores = rows(folder / "<b>/scores.csv")
    (b0, b1), (h0, h1) = (
        [float(row["bits per byte"]) for row in scores if row["arm"] == arm] for arm in ("bpe", "hnet")
    )
    verdicts = [float(row["difference"]) for row in rows(folder / "<b>/verdicts.csv")]
    assert verdicts == pytest.approx([h0 - b0, h1 - b1])
    assert verdicts[0] > 0 > verdicts[1]
    found = rows(folder / "<b>/crossovers.csv")[0]
    assert (found["in"], found["at"], found["ahead"]) == ("FLOPs", "", "hnet")
    assert "overt" not in shown
    assert " ".join(shown.split()).startswith(results["answer"])
    assert results["scaling"]["pairs"][0]["trend"]["gaps"] == pytest.approx([h0 / b0 - 1, 1 - b1 / h1])


def test_each_document_has_its_id_its_bytes_and_each_models_bits(study):
    folder, _, _ = study
    found, model = rows(folder / "<b>/documents.csv"), hchunk.load(folder / "runs/1e+10-1/hnet")
    assert [row["id"] for row in found] == [f"'{IDS[0]}", "<script>é, \\x1b", *IDS[2:]]
    assert [int(row["bytes"]) for row in found] == list(map(len, TEXTS))
    expected = [model.score(text).bits.sum() for text in TEXTS]
    assert [float(row["bits of 1e+10-1/hnet"]) for row in found] == pytest.approx(expected, rel=1e-4)


def test_the_folder_has_every_format_and_a_page_that_runs_nothing(study):
    out = study[0] / "<b>"
    for name in ("flops", "seconds", "flops-gap", "seconds-gap"):
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "</svg>" in (out / f"{name}.svg").read_text()
    assert r"$1 \times 10^{11}$" in (out / "verdicts.tex").read_text()
    page = (out / "index.html").read_text()
    assert (page.count("<img"), "<b>" in page, "<script" in page) == (4, False, False)


def test_one_run_gets_tables_and_the_ids_of_its_split_and_nothing_stale(run, tmp_path):
    hchunk.evaluate(run / "bpe", report=tmp_path)
    (tmp_path / "crossovers.csv").write_text("of an earlier report")
    results = hchunk.evaluate(run, report=tmp_path, overwrite=True)
    assert (results["scaling"]["pairs"], (tmp_path / "crossovers.csv").exists()) == ([], False)
    corpus = yaml.safe_load((run / "config.yaml").read_text())["data"]["train"][0]
    with open(corpus) as file:
        sizes = {record["id"]: len(record["text"]) for record in map(json.loads, file)}
    found = rows(tmp_path / "documents.csv")
    assert [int(row["bytes"]) for row in found] == [sizes[row["id"]] for row in found]
    bits = sum(float(row["bits of bpe"]) for row in found)
    assert bits / results["arms"]["bpe"]["bytes_scored"] == pytest.approx(results["arms"]["bpe"]["bits_per_byte"])


def test_a_setting_that_wins_on_fewer_seeds_gets_a_warning(run, tmp_path):
    shaken = [
        forged(run, tmp_path / f"s{seed}", seed, shake=0.3, training={"batch_size": 4}) / "bpe" for seed in (0, 1)
    ]
    warnings = hchunk.evaluate([*shaken, run / "bpe"], report=tmp_path / "out")["warnings"]
    assert any("fewer seeds than another (1 to 2)" in warning for warning in warnings)
    assert any("chosen on the text that is scored here" in warning for warning in warnings)


def test_a_winner_that_got_more_seeds_stays_the_winner_whatever_they_score(run, tmp_path):
    rival = forged(run, tmp_path / "rival", 0, shake=0.05, training={"batch_size": 4}) / "bpe"
    unlucky = forged(run, tmp_path / "unlucky", 1, shake=0.5) / "bpe"
    (point,) = hchunk.evaluate([rival, run / "bpe", unlucky], report=tmp_path / "out").scaling.points["bpe"]
    assert point.seeds == [0, 1]
    assert point.bits_per_byte > hchunk.evaluate(rival).arms["bpe"].bits_per_byte


def test_text_from_a_pipe_has_its_documents_numbered(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["some text"], daemon=True).start()
    results = hchunk.evaluate(run / "bpe", pipe, report=tmp_path / "out")
    assert [row["id"] for row in rows(tmp_path / "out/documents.csv")] == ["0"]
    assert "only once" in results["warnings"][-1]


@pytest.mark.parametrize("name", ["notes.txt", "report.json"])
def test_a_folder_with_other_files_is_refused(run, tmp_path, name):
    (tmp_path / name).write_text('{"tests": 3}')
    with pytest.raises(hchunk.HchunkError, match="holds no earlier report"):
        hchunk.evaluate(run, report=tmp_path)


def test_seeds_that_cannot_be_pooled_are_not_taken_for_settings(run, tmp_path):
    other = forged(run, tmp_path / "other", 1) / "bpe"
    loose = shutil.copytree(run / "bpe", tmp_path / "loose/bpe")
    with pytest.raises(hchunk.HchunkError, match=r"loose/bpe.*lies outside its run"):
        hchunk.evaluate([other, loose], report=tmp_path / "out")


@pytest.mark.parametrize("rise", [1.00001, 0.7])
def test_seconds_that_do_not_rise_with_the_budget_get_no_curve(run, tmp_path, rise):
    larger = forged(run, tmp_path / "larger", 0, flops=1e11, shake=0.3) / "bpe"
    config = json.loads((larger / "config.json").read_text())
    config["origin"]["seconds"] = rise * json.loads((run / "bpe/config.json").read_text())["origin"]["seconds"]
    (larger / "config.json").write_text(json.dumps(config | {"checksums": ModelFolder(larger).checksums(config)}))
    curves = hchunk.evaluate([run, larger, larger.with_name("hnet")], report=tmp_path / "out")["scaling"]["curves"]
    assert (list(curves["flops"]), list(curves["seconds"])) == (["bpe", "hnet"], [])


@pytest.mark.parametrize(
    ("ranked", "known"),
    [([200, 100, 400], True), ([400, 200, 100], False), ([100, 200], False), ([200, 199, 201], False)],
)
def test_a_size_is_the_best_only_between_a_smaller_and_a_larger_one(ranked, known, monkeypatch):
    monkeypatch.setattr(
        ranking.ModelFolder, "sizes", lambda one: SimpleNamespace(parameters=one.path + 999, embedding_parameters=999)
    )
    rows = [SimpleNamespace(arm="a", budget=1, models=[size]) for size in ranked]
    assert list(ranking._best_sizes(rows, {size: size for size in ranked})) == [("a", 1)] * known
