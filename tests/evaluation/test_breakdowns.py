import json
from html import unescape

import pandas as pd
import pytest

import hchunk
from tests.data.helpers import write, write_records
from tests.helpers import SMALL, prose, write_jsonl

RECORDS = [
    {"text": prose(900 + n, 30).upper() if n % 3 else prose(900 + n, 30), "lang": "<b>\x1b" if n % 3 else "en"}
    for n in range(36)
]


@pytest.fixture(autouse=True)
def no_training_plots(monkeypatch):
    """A run's report is written without its plots."""
    monkeypatch.setattr("hchunk.report.plots.training_plots", lambda *_: {})


def figures(verdict):
    (comparison,) = verdict["comparisons"]
    return [
        *(value for arm in verdict["arms"].values() for key, value in arm.items() if key != "units"),
        comparison["difference"],
    ]


def test_a_group_or_a_source_gets_the_scores_that_it_would_get_alone(run, tmp_path, cli):
    names = ["<b>\x1b", "en"]
    files = [write_records(tmp_path / f"{n}.jsonl", [r for r in RECORDS if r["lang"] == names[n]]) for n in range(2)]
    groups = hchunk.evaluate(run, write_records(tmp_path / "all.jsonl", RECORDS), group="lang")["groups"]
    sources = hchunk.evaluate(run, files)["sources"]
    assert (list(groups), list(sources)) == (names, list(map(str, files)))
    for name, file in zip(names, files, strict=True):
        alone = hchunk.evaluate(run, file)
        assert (alone["groups"], alone["sources"]) == ({}, {})
        assert figures(groups[name]) == pytest.approx(figures(alone), rel=1e-3, abs=1e-4)
        # A part had only its share of the steps, so seeds differ more on it.
        assert groups[name].comparisons[0].high > alone.comparisons[0].high
        assert figures(sources[str(file)]) == pytest.approx(figures(alone), rel=1e-3, abs=1e-4)

    shown = cli("eval", run, "--data", files[0], "--data", files[1], "--group", "lang").stdout
    assert shown.count(f"{groups['en']['arms']['hnet']['bits_per_byte']:.4f}") == 2
    assert "<b>\\x1b" in shown


@pytest.mark.slow
def test_every_format_and_standard_input_give_the_same_score(run, tmp_path, cli):
    files, frame = {name: tmp_path / name for name in ("a.jsonl", "excel.csv", "a.parquet")}, pd.DataFrame(RECORDS[:4])
    frame.to_json(files["a.jsonl"], orient="records", lines=True)
    frame.to_csv(files["excel.csv"], index=False, encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_parquet(files["a.parquet"])
    first, *others = (hchunk.evaluate(run / "hnet", file) for file in files.values())
    piped = cli(
        "eval", run / "hnet", "--data", "-", "--data-format", "parquet", "--json", input=files["a.parquet"].read_bytes()
    )
    assert [*others, json.loads(piped.stdout)] == [first] * 3
    assert json.loads(cli("boundaries", run / "hnet", "-", input=b"a\r\n\xff").stdout)["length"] == 4


def test_eval_flags_passages_of_the_training_text(run, tmp_path):
    copied = write(tmp_path / "a.txt", "".join(f"#{prose(seed, 120)[33:233]}" for seed in range(5)).encode())
    results = hchunk.evaluate(run / "bpe", copied)
    assert results["overlap"]["bpe"]["bytes"] > 700
    assert "of the scored text is also in the training text" in results["warnings"][0]


def test_a_run_reports_its_groups_and_its_mixture(config, tmp_path):
    held, extra = write_records(tmp_path / "held.jsonl", RECORDS), write_jsonl(tmp_path / "x.jsonl", [prose(300, 300)])
    plain = write(tmp_path / "plain.txt", prose(999, 20).encode())
    train = f"data.train=[{config.with_name('corpus.jsonl')}, {{path: {extra}, weight: 1}}]"
    overrides = [train, f"data.validation=[{{path: {held}, group: lang}}, {plain}]", "quote=true", *SMALL]
    results = hchunk.train(config, overrides, out=tmp_path / "run")
    arm, (_, small) = results["arms"]["bpe"], results["mixture"]
    assert arm["epochs"] == small["epochs"]["bpe"] == pytest.approx(arm["bytes_trained"] / 2 / len(prose(300, 300)))
    assert hchunk.evaluate(tmp_path / "run")["groups"] == results["groups"]
    assert list(results["groups"]) == ["(none)", "<b>\x1b", "en"]
    page = (tmp_path / "run/report.html").read_text()
    assert all(text in page for text in ("By group", "&lt;b&gt;\\x1b", "epochs of hnet", "50.0%"))
    assert f"No verdict: {results.withheld[0]}" in unescape(page)
