"""No command replaces a file unasked, or an input or a model's file at all. A write that fails names its file."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import hchunk
from tests.helpers import prose, snapshot, write_jsonl

COMMANDS = [
    "boundaries run/hnet corpus --format jsonl",
    "tokenizer train corpus vocab_size=260",
    "tokenizer inspect run/bpe --data corpus",
    "tokenizer compare run/bpe --data corpus",
]


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "hchunk.tokenizers.inspect_tokenizers.inspection_page", lambda results: "<html>"
    )  # Plots are slow to draw.
    monkeypatch.setattr("hchunk.report.plots.scaling_plots", lambda *_: {})
    shutil.copytree(run, "run")
    os.mkdir("corpus")
    for seed, split in enumerate(["train", "test"], 700):
        write_jsonl(tmp_path / f"corpus/{split}.jsonl", [prose(seed, 60)])
    os.symlink("corpus/test.jsonl", "link")
    os.link("corpus/train.jsonl", "twin")
    os.symlink("run/hnet/config.json", "settings")
    Path("notes").write_text("mine")
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_is_replaced_only_on_request_and_some_never(folder, command, cli):
    before = snapshot(folder)
    never = dict.fromkeys(["corpus/train.jsonl", "corpus/test.jsonl", "link", "twin"], "is part of an input")
    models = ["run/hnet/model.safetensors", "run/bpe/tokenizer.json", "run/hnet/reference_tokenizer.json", "settings"]
    never |= dict.fromkeys(models, "is a file of a model") | dict.fromkeys(
        ["run/results.json", "run/report.html"], "is a file of a run"
    )
    for out, message in never.items():
        assert f"{out}: {message}" in cli(*command.split(), "--out", out, "--overwrite").stderr
    assert "notes: exists already" in cli(*command.split(), "--out", "notes").stderr
    assert snapshot(folder) == before

    assert cli(*command.split(), "--out", "notes", "--overwrite").exit_code == 0
    assert [path for path, content in snapshot(folder).items() if before[path] != content] == ["notes"]


def test_a_models_own_corpus_is_never_replaced(folder, cli):
    shutil.copy(corpus := json.loads(Path("run/hnet.paths.json").read_text())["paths"][0], "own.jsonl")
    Path("run/hnet.paths.json").write_text(
        Path("run/hnet.paths.json").read_text().replace(corpus, str(folder / "own.jsonl"))
    )
    for command in ("tokenizer train --from-model run/hnet", "boundaries run/hnet notes"):
        assert "a model's corpus" in cli(*command.split(), "--out", "own.jsonl", "--overwrite").stderr


def test_a_report_is_replaced_only_on_request_and_never_its_own_input(folder, cli):
    hchunk.evaluate("run", "corpus", report="report")
    Path("report/documents.csv").write_text(f"text\n{prose(702, 30)}")
    before = snapshot(folder)
    assert "report.json: exists already" in cli("eval", "run", "--data", "corpus", "--report", "report").stderr
    with pytest.raises(hchunk.HchunkError, match=r"documents\.csv: is part of an input"):
        hchunk.evaluate("run", "report/documents.csv", report="report", overwrite=True)
    assert snapshot(folder) == before
    assert cli("eval", "run", "--data", "corpus", "--report", "report", "--overwrite").exit_code == 0
    assert Path("report/documents.csv").read_text().startswith("id,")


@contextmanager
def files_of_at_most(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", ["jsonl", "parquet", "text", "html"])
def test_an_export_that_runs_out_of_room_names_its_file_and_keeps_the_old_one(folder, format):
    model, before = hchunk.load("run/hnet"), snapshot(folder)
    with pytest.raises(hchunk.HchunkError, match=r"^notes: cannot be written") as raised, files_of_at_most(200):
        hchunk.export_boundaries(model, "corpus", out="notes", format=format, overwrite=True)
    assert isinstance(raised.value, OSError)
    assert snapshot(folder) == before


@pytest.mark.parametrize("command", ["eval run", "train run/config.yaml --out run"])
@pytest.mark.parametrize("keys", [{}, {"arms": "of another shape"}])
def test_results_of_a_later_release_are_refused_and_kept(folder, command, keys, cli):
    results = Path("run/results.json")
    results.write_text(json.dumps(json.loads(results.read_text()) | {"format_version": 2} | keys))
    before = snapshot(folder)
    assert "results.json: has format_version 2; this hchunk reads 1" in cli(*command.split()).stderr
    assert snapshot(folder) == before
