import json
import math
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

import hchunk
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import ModelFolder
from hchunk.support.text import token_text
from tests.helpers import AWKWARD, STORED, prose
from tests.tokenizers.cases import HINDI, gpt2, saved, stock_bpe, trained


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bpe.json").write_text(trained().to_json())
    (tmp_path / "prose.txt").write_text(prose(7, 800))
    (tmp_path / "parallel").mkdir()
    (tmp_path / "parallel/eng.txt").write_text(prose(8, 6))
    (tmp_path / "parallel/amh.txt").write_text("የሰው ልጅ ሁሉ " + HINDI)
    return tmp_path


def test_a_trained_tokenizer_gives_any_bytes_back(folder, cli):
    assert (
        "a.json: 400 tokens"
        in cli(
            "tokenizer",
            "train",
            "prose.txt",
            "kind=superbpe",
            "vocab_size=400",
            "prefix_space=lines",
            "--out",
            "a.json",
        ).stdout
    )
    assert "300 tokens" in cli("tokenizer", "train", "source=a.json", "cut_to=300", "--out", "b.json").stdout
    text = b"".join(AWKWARD.values()) + prose(1).encode()
    (folder / "text").write_bytes(text)
    ids = cli("tokenizer", "encode", "b.json", "text").stdout
    assert json.loads(ids) == hchunk.load_tokenizer("b.json").encode(text)
    assert cli("tokenizer", "decode", "b.json", input=ids).stdout_bytes == text
    assert cli("tokenizer", "encode", "b.json", input="").stdout == "[]\n"


def test_no_command_waits_for_torch_unless_it_needs_a_model(folder):
    commands = [
        ["train", "prose.txt", "--out", "a.json"],
        ["encode", "a.json", "prose.txt"],
        ["inspect", "a.json", "--data", "prose.txt", "--out", "page.html"],
        ["compare", "a.json", "--data", "prose.txt"],
    ]
    script = f"""
import os, sys, hchunk.cli
os.chdir({str(folder)!r})
for command in {commands}:
    hchunk.cli.app(["tokenizer", *command], standalone_mode=False)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        (["decode", "bpe.json"], "[1, 600]", "600 is not an id"),
        (["decode", "bpe.json"], "[-1]", "-1 is not an id"),
        (["decode", "bpe.json"], "[1.5, true]", "standard input: not one JSON list"),
        (["decode", "bpe.json"], "1 2", "not one JSON list"),
        (["encode", "prose.txt"], "", "prose.txt: not a tokenizer.json"),
        (["encode", "bpe.json", "absent.txt"], "", "absent.txt"),
        (["train", "prose.txt", "vocab=300", "--out", "a.json"], "", 'Did you mean "vocab_size"'),
        (["train", "prose.txt", "dropout=0.1", "--out", "a.json"], "", "Set it in the arm"),
        (["train", "prose.txt", "--out", "prose.txt"], "", "is part of an input"),
        (["train", "--out", "a.json"], "", "Name at least one"),
        (["inspect", "bpe.json", "--out", "bpe.json"], "", "is part of an input"),
        (["compare", "bpe.json", "--parallel", "prose.txt"], "", "two or more languages"),
        (["compare", "bpe.json", "--parallel", "parallel", "--reference", "fra"], "", "not one of amh, eng"),
        (["compare", "bpe.json", "--size", "100"], "", "bpe.json: this BPE can be cut to between 256"),
    ],
)
def test_a_mistake_gets_one_message(folder, arguments, given, message, cli):
    done = cli("tokenizer", *arguments, input=given)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_gpt2_has_8536_tokens_that_repeat_another_behind_a_space(monkeypatch, cli):
    monkeypatch.setattr(
        "hchunk.tokenizers.inspect_tokenizers.open_tokenizer", {"gpt2.json": gpt2()}.get
    )  # It loads slowly.
    assert json.loads(cli("tokenizer", "inspect", "gpt2.json", "--json").stdout)["space_pairs"] == 8536


def test_inspect_counts_pairs_unused_tokens_and_imbalance(folder):
    (folder / "few.txt").write_text("ab ab Ab\n" * 5 + "<b>xyz")
    hchunk.train_tokenizer("few.txt", out="few.json")
    (found,) = hchunk.inspect_tokenizers("few.json", "few.txt", out="page.html")
    assert found["space_examples"] == [["ab", " ab"], ["Ab", " Ab"]]
    assert found["case_examples"][0] == [" ab", " Ab"]
    assert found["case_pairs"] == 26 + 2
    assert found["space_share"] == 2 / found["vocab_size"]
    stock = tokenizers.Tokenizer.from_file("few.json")
    counts = np.bincount(stock.encode((folder / "few.txt").read_text()).ids, minlength=found["vocab_size"])
    usage = found["usage"]
    assert usage["unused"] == (counts == 0).sum()
    assert usage["residues"] == (counts[256:] == 0).sum() > 0
    assert usage["gini"] == pytest.approx(np.abs(counts[:, None] - counts).mean() / 2 / counts.mean())
    assert [count for _, count in usage["curve"]] == sorted(counts[counts > 0], reverse=True)
    page = (folder / "page.html").read_text()
    assert "&lt;b" in page
    assert "[<b" not in page


def test_tokens_print_as_readable_text():
    pieces = ["学".encode(), "学".encode()[:2], b" a\n\x1b", b"\\xe5"]
    assert list(map(token_text, pieces)) == ["学", r"\xe5\xad", r" a\n\x1b", r"\\xe5"]


def test_a_model_s_pairs_are_set_against_all_other_pairings(folder, cli):
    stored = ModelFolder(STORED / "format-1/bpe").config()
    ModelFolder(folder).save(LanguageModel.build(stored.arm, trained(), 64, "cpu"), stored.origin)
    (found,) = hchunk.inspect_tokenizers(folder, out="page.html")
    ids = tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab()
    rows = load_file("model.safetensors")["embedding.units"][1:]
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    plain = [name for name in ids if "Ġ" + name in ids]
    cosines = np.array([[rows[ids[a]] @ rows[ids["Ġ" + b]] for b in plain] for a in plain])
    alike, own = found["embeddings"]["space"], np.eye(len(plain), dtype=bool)
    assert [alike["pairs"], alike["random_pairs"]] == pytest.approx(
        [cosines[own].mean(), cosines[~own].mean()], abs=1e-6
    )
    assert (folder / "page.html").read_text().count("<td style") == 2 * 16 * 16
    assert "reads bytes" in cli("tokenizer", "inspect", STORED / "format-1/hnet").stderr


def test_compare_agrees_with_counting_by_hand(folder):
    lossy = str(saved(stock_bpe(all_bytes=False), folder))
    found = hchunk.compare_tokenizers(
        ["bpe.json", lossy], ["prose.txt", "parallel/amh.txt"], parallel="parallel", sizes=[280]
    )
    assert list(found["tokenizers"]) == ["bpe.json@280", "bpe.json", lossy]
    stock, row = tokenizers.Tokenizer.from_file("bpe.json"), found["tokenizers"]["bpe.json"]
    texts = {name: (folder / name).read_bytes() for name in ("prose.txt", "parallel/amh.txt", "parallel/eng.txt")}
    home, amh, eng = (stock.encode(text.decode()).ids for text in texts.values())
    size = len(texts["prose.txt"])
    assert row["texts"]["prose.txt"] == pytest.approx(
        {
            "bytes": size,
            "tokens": len(home),
            "bytes_per_token": size / len(home),
            "unigram_bits_per_byte": sum(-n * math.log2(n / len(home)) for n in Counter(home).values()) / size,
            "unknown_rate": 0,
            "domain_cost": 1,
        }
    )
    away = row["texts"]["parallel/amh.txt"]
    assert away["domain_cost"] == pytest.approx(size / len(home) / away["bytes_per_token"])
    assert (found["reference"], row["languages"]["amh"]["premium"]) == ("eng", len(amh) / len(eng))
    lost = found["tokenizers"][lossy]["texts"]
    assert lost["parallel/amh.txt"]["unknown_rate"] > 0.9
    assert lost["parallel/amh.txt"]["unigram_bits_per_byte"] is None
    assert lost["prose.txt"]["unigram_bits_per_byte"] > 0


def test_an_hnet_stands_in_with_its_chunks(run, folder, cli):
    done = cli(
        "tokenizer",
        "compare",
        run / "hnet",
        "bpe.json",
        "--data",
        "parallel",
        "--group",
        "file",
        "--parallel",
        "parallel",
        "--out",
        "page.html",
    )
    text = (folder / "parallel/eng.txt").read_bytes()
    rate = len(text) / len(hchunk.load(run / "hnet").boundaries(text)[-1])
    assert "parallel: eng.txt" in done.stdout
    assert re.search(rf"hnet .* {rate:.3f} *\n", done.stdout)
    assert (folder / "page.html").read_text().count("<img") == 1  # Neither has several sizes to plot.


def test_a_curve_of_sizes_is_plotted_on_an_axis_that_shows_its_values(folder, monkeypatch):
    figures = []
    monkeypatch.setattr("hchunk.report.plots.svg", lambda figure: figures.append(figure) or b"")
    (folder / "flat.txt").write_text("Z" * 2000 + " " + prose(0, 1))
    hchunk.compare_tokenizers("bpe.json", "flat.txt", sizes=[256], out="page.html")
    assert len(figures) == 2
    figures[0].draw_without_rendering()
    (axes,) = figures[0].axes
    assert 1 == axes.lines[0].get_ydata()[0] < axes.lines[0].get_ydata()[1] < 1.01
    labels = [float(label.get_text()) for label in axes.get_yticklabels()]
    assert 0.9 < min(labels) < 0.97 < 1.03 < max(labels) < 1.1


def test_cutting_away_every_token_of_several_words_is_flagged_and_blanks_are_no_words(folder):
    hchunk.train_tokenizer("prose.txt", ["kind=superbpe", "vocab_size=400", "transition=350"], out="super.json")
    (folder / "blanks.txt").write_text(prose(0) + "\xa0 \xa0 \xa0 \xa0 x" * 3)
    hchunk.train_tokenizer("blanks.txt", ["pretokenizer=gpt2"], out="plain.json")
    assert len(hchunk.load_tokenizer("plain.json").encode("\xa0 \xa0 \xa0 \xa0")) == 1
    warnings = hchunk.compare_tokenizers(["super.json", "plain.json"], "prose.txt", sizes=[260])["warnings"]
    assert [warning.split(":")[0] for warning in warnings if "several words" in warning] == ["super.json@260"]
