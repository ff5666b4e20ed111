import json
import shutil
from html import unescape

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hchunk.evaluation.result_files import RunResults
from hchunk.report.card import write_cards
from tests.helpers import STORED

HOSTILE = "<img src=x onerror=a()> [a](b) *c* `d` a|b www.e.org &amp;\n---\n# f\x1b: {g"


@pytest.fixture
def stored(tmp_path):
    run = shutil.copytree(STORED / "format-2", tmp_path / "run")
    return run, RunResults.parse(json.loads((run / "results.json").read_text()))


def card_with(stored, *warnings, **data):
    run, results = stored
    config = json.loads((run / "hnet/config.json").read_text())
    config["origin"]["data"] |= data
    (run / "hnet/config.json").write_text(json.dumps(config))
    write_cards(run, results.replace(warnings=list(warnings)))
    return ModelCard.load(run / "hnet/README.md")


def test_the_hub_s_own_parser_finds_each_arm_s_result(stored):
    run, results = stored
    write_cards(run, results)
    for name, arm in results["arms"].items():
        card = ModelCard.load(run / name / "README.md")
        (result,) = card.data.eval_results
        assert (card.data.library_name, card.data.model_name, result.dataset_split) == ("hchunk", name, "validation")
        assert result.metric_value == pytest.approx(arm["bits_per_byte"], abs=5e-5)
        assert all(f"{other.bits_per_byte:.4f}" in card.text for other in results["arms"].values())
        assert f"hnet - bpe = {results['comparisons'][0]['difference']:+.4f}" in card.text
        assert arm["sample"][:20] not in card.content


def test_users_text_stays_text(stored):
    card = card_with(stored, HOSTILE, train=[f"/data/{HOSTILE}"])
    page = MarkdownIt().enable("table").render(card.text)
    assert not any(tag in page for tag in ("<img", "<a ", "<em", "<hr", "<code>d", "\x1b"))
    assert (page.count("<h1"), page.count("<table")) == (1, 1)
    assert unescape(page).count(HOSTILE.replace("\n", " ").replace("\x1b", "\\x1b")) == 2
    assert card.data.eval_results[0].dataset_name.endswith(HOSTILE.replace("\x1b", "\\x1b"))


def test_no_private_path_is_shown(stored):
    sources = [
        "/home/secret dir/books.jsonl",
        {"path": "/home/secret/code/", "weight": 2},
        "C:\\Users\\secret\\notes.txt",
        "https://me:secret@example.org/a/web.txt?token=secret/secret",
        "s3://me:secret@bucket",
        "hub:/home/secret/set:de",
        "hub:owner/set:de",
    ]
    card = card_with(stored, "/home/secret dir: skipped 2 documents.", "hnet: only 9 steps.", train=sources)
    assert "secret" not in card.content
    assert "books.jsonl, code, notes.txt, web.txt, bucket, set:de, hub:owner/set:de" in card.text
    assert "results.json: 2." in card.text


def test_sources_of_one_name_are_told_apart(stored):
    card = card_with(stored, train=["/secret/en/a.txt", "/secret/de/a.txt"], validation=["/secret/held/a.txt"])
    assert ("on en/a.txt, de/a.txt" in card.text, "secret" in card.content) == (True, False)
    assert card.data.eval_results[0].dataset_name == "held/a.txt"


@pytest.mark.parametrize(
    "edit",
    [lambda old: old + b"Mine.", lambda old: old.replace(b"tags:", b"license: mit\ntags:"), lambda old: b"caf\xe9"],
)
def test_only_a_card_that_nobody_edited_is_brought_up_to_date(stored, edit, caplog):
    run, results = stored
    write_cards(run, results)
    edited, untouched = run / "bpe/README.md", run / "hnet/README.md"
    edited.write_bytes(mine := edit(edited.read_bytes()))
    untouched.write_bytes(untouched.read_bytes().replace(b"\n", b"\r\n"))  # as git checks it out on Windows
    write_cards(run, results.replace(warnings=["new"] * 17))
    assert edited.read_bytes() == mine
    assert "results.json: 17." in untouched.read_text()
    assert f"{edited} has been edited" in caplog.text


def test_a_run_writes_its_cards(run):
    for name, arm in json.loads((run / "results.json").read_text())["arms"].items():
        card = ModelCard.load(run / name / "README.md")
        assert card.data.eval_results[0].metric_value == round(arm["bits_per_byte"], 4)
        assert str(run.parent) not in card.content
