"""A model's folder is safe to upload whole, and a page or a table is safe to share."""

import json
import shutil
from html import unescape
from pathlib import Path

import pytest
import tokenizers

import hchunk
from hchunk.data.languages import is_language
from hchunk.model.storage.private_paths import without_paths
from tests.helpers import TINY_BPE, Inline, prose, write_config

FOLDER, ADDRESS = "hidden-ward", "Elm Street"
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A run whose every path has FOLDER in it, and whose groups are addresses. One arm starts from a model."""
    (home := tmp_path_factory.mktemp("private") / FOLDER).mkdir()
    config, data = write_config(home), home / "data"
    (data / FOLDER).mkdir(parents=True)
    records = ({"text": prose(seed, 60), "address": f"{seed % 4} {ADDRESS}"} for seed in range(120))
    (data / "notes.jsonl").write_text("\n".join(map(json.dumps, records)))
    (data / FOLDER / "draft.txt").write_text("left out")
    (home / "mine.json").write_text(TINY_BPE.to_json())
    start = shutil.copytree(STORED / "format-8/hnet", home / "start")
    keys = {"data": {"train": str(data), "group": "address", "holdout_groups": True, "exclude": f"{FOLDER}/"}}
    keys |= {"flops": 2e8, "arms.bpe.tokenizer": {}, "arms.bpe.tokenizer.source": home / "mine.json"}
    keys |= {"arms.tuned": {"start_from": start}}
    hchunk.train(config, keys, out=home / "run")
    return home / "run"


def secrets(run):
    excerpt = json.loads((run / "hnet.history.jsonl").read_text().splitlines()[0])["text"]
    return [FOLDER, ADDRESS, excerpt[:30]]


def leaks(run, *files):
    texts = {file: unescape(file.read_bytes().decode(errors="ignore")) for file in files}
    assert texts
    # A report puts each chunk in an element of its own.
    texts = {file: text.replace("</span><span>", "") for file, text in texts.items()}
    return [(file.name, secret) for file, text in texts.items() for secret in secrets(run) if secret in text]


def test_only_the_runs_own_files_hold_its_paths_groups_and_text(private):
    assert leaks(private, private / "report.html", *private.glob("*/*")) == []
    assert {file.name for file in private.glob("*/*.safetensors")} == {"model.safetensors"}
    assert FOLDER in (private / "commands.jsonl").read_text()
    assert {secret for _, secret in leaks(private, *private.glob("*.json*"))} == set(secrets(private))


def test_a_model_finds_its_text_in_its_run_under_any_name_and_says_why_not_elsewhere(private, tmp_path):
    run = shutil.copytree(private, tmp_path / "run")
    expected = json.loads((run / "results.json").read_text())["arms"]["hnet"]["bits_per_byte"]
    renamed = shutil.copytree(run / "hnet", run / "renamed")
    assert hchunk.evaluate(renamed).arms["renamed"].bits_per_byte == pytest.approx(expected)
    with pytest.raises(hchunk.HchunkError, match=r"give --data\. Only its run knows where that text is"):
        hchunk.evaluate(shutil.move(renamed, tmp_path))

    for name in ("bpe", "hnet", "tuned"):
        (run / f"{name}.paths.json").unlink()
    hchunk.train(run / "config.yaml", out=run)
    assert all(file.read_bytes() == (private / file.name).read_bytes() for file in run.glob("*.paths.json"))
    assert hchunk.evaluate(run).arms["hnet"].bits_per_byte == pytest.approx(expected)


def test_a_page_quotes_other_text_only_on_request(private, tmp_path):
    model, run = hchunk.load(private / "hnet"), shutil.copytree(private, tmp_path / "run")
    (text := private.parent / "shown.txt").write_text("some text")
    hchunk.export_boundaries(model, text, out=tmp_path / "plain.html")
    hchunk.export_boundaries(model, text, out=tmp_path / "history.html", history=True)
    assert leaks(private, *tmp_path.glob("*.html")) == [("history.html", secrets(private)[-1])]

    hchunk.train(run / "config.yaml", ["quote=true"], out=run)
    assert [secret for _, secret in leaks(private, run / "report.html")] == secrets(private)[1:]
    (starts,) = model.boundaries(
        excerpt := json.loads((run / "hnet.history.jsonl").read_text().splitlines()[0])["text"]
    )
    assert (
        f"<span>{excerpt[starts[1] : starts[2]]}</span><span>{excerpt[starts[2] : starts[3]]}<"
        in (run / "report.html").read_text()
    )
    hchunk.train(run / "config.yaml", out=run)
    assert leaks(private, run / "report.html") == []


@pytest.mark.parametrize("quote", [False, True])
def test_a_reports_page_and_tables_hold_no_path(private, tmp_path, monkeypatch, quote):
    monkeypatch.setattr("hchunk.report.plots.scaling_plots", lambda *_: {})
    texts = [private.parent / name for name in ("a.txt", "b.jsonl")]
    texts[0].write_text(prose(700, 60))
    texts[1].write_text(json.dumps({"text": prose(701, 60), "address": ADDRESS}))
    hchunk.evaluate(private, texts, report=tmp_path, quote=quote)
    published = [file for file in tmp_path.iterdir() if file.name != "report.json"]
    assert leaks(private, *published) == [("index.html", ADDRESS)] * quote
    assert "\na.txt," in (tmp_path / "documents.csv").read_text()


def test_the_first_tokenizer_that_a_pipeline_loads_gives_the_ids_that_an_h_net_reads(private):
    text = "one 学"
    loaded = tokenizers.Tokenizer.from_file(str(private / "hnet/tokenizer.json"))
    assert loaded.encode(text, add_special_tokens=False).ids == list(text.encode())
    assert hchunk.load_tokenizer(private / "hnet/reference_tokenizer.json").vocab_size == TINY_BPE.vocab_size


def test_converting_an_earlier_folder_gives_one_that_is_safe_to_upload(tmp_path):
    earlier = STORED / "format-8/hnet"
    copy = hchunk.convert(earlier, out=tmp_path / "copy")
    assert ["/data/" in (folder / "config.json").read_text() for folder in (earlier, copy)] == [True, False]
    assert (list(tmp_path.iterdir()), (copy / "history.jsonl").exists()) == ([copy], False)
    agreements = (
        hchunk.compare_boundaries(hchunk.load(folder), [b"a few words"], against="bpe") for folder in (earlier, copy)
    )
    assert next(agreements) == next(agreements)


def test_only_the_whole_name_of_a_language_is_known_to_be_public():
    assert all(map(is_language, ["en", "zho_Hans", "pt-BR", "deu.txt", "Bengali", "fra.jsonl.gz"]))
    assert not any(
        map(
            is_language,
            ["12 Elm St", "ann@example.org", "john_de", "ward/eng.txt", "Smith", "en 7", "ben.smith", "kim.com"],
        )
    )


def test_a_name_on_the_hub_stays_in_a_models_config_and_no_path_or_address_does():
    public, hidden = ["hub:owner/set:de:train", "builtin:python"], ["/a/b", "hub:/a/b", "https://me:word@host/a"]
    kept = without_paths({"origin": {"data": {"train": public + hidden}}})["origin"]["data"]["train"]
    assert kept == public + ["(private)"] * 3
    for source, is_kept in {"gpt2": 1, "owner/name@main:bpe": 1, "/a/b.json": 0, "C:\\a\\b.json": 0, "~/a": 0}.items():
        assert (
            without_paths({"arm": {"tokenizer": {"source": source}}})["arm"]["tokenizer"]["source"] == source
        ) == is_kept


@pytest.mark.usefixtures("no_plots")
def test_copies_of_models_with_unlike_starts_get_no_verdict_and_a_copy_borrows_anothers_text(private, run, tmp_path):
    keys = {"data.train": "builtin:python", "data.max_bytes": 20_000, "flops": 2e8, "curve.points": 1}
    for name, start in (("little", private / "bpe"), ("much", run / "bpe")):
        hchunk.train("finetune", keys | {"start_from": start}, out=tmp_path / "runs" / name)
        shutil.copytree(tmp_path / "runs" / name / "tuned", tmp_path / name)
    withheld = hchunk.evaluate([tmp_path / "little", tmp_path / "much"]).withheld
    assert any("much has a head start" in cause for cause in withheld)

    copy = shutil.copytree(run / "bpe", tmp_path / "copy")
    for data in ((), [prose(700).encode()]):
        assert not any("cannot be read" in cause for cause in hchunk.evaluate([copy, run / "hnet"], data).withheld)


def test_a_sweep_over_paths_shows_none_in_its_names_tables_or_plots(private, tmp_path, monkeypatch):
    monkeypatch.chdir(private.parents[1])
    monkeypatch.setattr("hchunk.runs.results.report_page", lambda *_: "</html>")
    monkeypatch.setattr("hchunk.sweeps.dispatch.Worker", Inline)
    other = shutil.copy(private.parent / "mine.json", private.parent / "other.json")
    grid = {"arms.bpe.tokenizer": {}, "arms.bpe.tokenizer.source": [f"{FOLDER}/mine.json", other], "flops": 2e8}
    hchunk.sweep(private.parent / "tiny.yaml", grid | {"arms.hnet": None}, out=tmp_path, jobs=1)
    published = [tmp_path / "ranking.csv", *(file for file in tmp_path.glob("report/*") if file.name != "report.json")]
    assert leaks(private, *published) == list(tmp_path.glob(f"*{FOLDER}*")) == []
    assert "tokenizer.source=other.json" in (tmp_path / "report/flops.svg").read_text()


@pytest.mark.parametrize("quote", [False, True])
def test_a_comparison_of_tokenizers_names_groups_only_on_request(private, tmp_path, monkeypatch, quote):
    monkeypatch.chdir(private.parents[1])
    page, text = tmp_path / "page.html", f"{FOLDER}/data/notes.jsonl"
    hchunk.compare_tokenizers(f"{FOLDER}/mine.json", text, group="address", out=page, quote=quote)
    assert leaks(private, page) == [("page.html", ADDRESS)] * quote
    assert ("notes.jsonl: group 4" in page.read_text()) != quote
