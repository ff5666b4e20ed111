"""Tokenizers as arms of a run."""

import json
import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file

import hchunk
from hchunk import HchunkError, Model
from hchunk.config import ArmConfig, TokenizerConfig
from hchunk.config.resolve import resolve
from hchunk.data.corpus.documents import Document
from hchunk.data.corpus.token_ids import tokenizer_sample
from hchunk.model.language_model import LanguageModel
from tests.data.helpers import windows_of
from tests.helpers import AWKWARD, STORED, plan_of, prose, write_config, write_jsonl
from tests.tokenizers.cases import (
    LOSSLESS,
    VERBATIM,
    saved,
    sentencepiece,
    sentencepiece_model,
    stock_bpe,
    tiktoken_file,
    trained,
)

BODY = "layout: [T3], width: [32], ngram_rows: 1024"

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The usual tiny run, on a fifth of its text. The tests share it, and so what the cache makes of it."""
    path = write_config(tmp_path_factory.mktemp("arms"))
    write_jsonl(path.with_name("corpus.jsonl"), [prose(seed, 120) for seed in range(48)])
    return path


@pytest.fixture(autouse=True)
def small_dropout_jobs(monkeypatch):
    """A job of the usual size would hold this text many times over."""
    monkeypatch.setattr("hchunk.data.corpus.token_ids.DROPOUT_JOB_BYTES", 2**13)


def planned(config, *overrides):
    return plan_of(config, "arms.hnet=null", *overrides)


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_byte_is_charged_once(name):
    tokenizer, text = trained(**LOSSLESS[name]), b" one\n two\n\nQ\n" + b"\x01\n" * 40 + b"".join(AWKWARD.values())
    arm = ArmConfig.model_validate({"layout": ["T1"], "width": [8], "tokenizer": {}, "recipe": "plain"})
    model = LanguageModel.build(arm, tokenizer, 2048, "cpu")  # Its head is zero, so each token costs the same.
    score, (ids,) = Model(model, "float32").score(text), tokenizer.encode([text])
    assert score.bits.sum() == pytest.approx(len(ids) * math.log2(tokenizer.vocab_size))
    assert score.ends[-1] == len(text)
    assert (np.diff(score.ends, prepend=0) > 0).all()


def test_a_foreign_tokenizer_trains_and_its_folder_needs_no_source(config, tmp_path, monkeypatch):
    source = saved(sentencepiece("BPE", metaspace=True), tmp_path)
    monkeypatch.chdir(tmp_path)
    overrides = ["arms.hnet=null", "arms.bpe.tokenizer={source: tokenizer.json, dropout: 0.1}", "flops=2e8"]
    results = hchunk.train(config, overrides, out="run")
    assert results["arms"]["bpe"]["bytes_scored"] == results["corpus"]["validation"]["bytes"]
    assert resolve("run/config.yaml").arms["bpe"].tokenizer.source == str(source)
    source.unlink()
    model = hchunk.load("run/bpe")
    assert model.score(" ab <s>").ends.tolist() == [3, 4, 6, 7]
    assert model.boundaries(" ab <s>") == [[0, 3, 4, 6]]
    stock = tokenizers.Tokenizer.from_file("run/bpe/tokenizer.json")
    assert stock.encode(" ab a").ids == hchunk.load_tokenizer("run/bpe").encode(" ab a")


SOURCES = {
    "sentencepiece": lambda folder: str(sentencepiece_model(folder, vocab_size=150, **VERBATIM)),
    "tiktoken": lambda folder: f"{tiktoken_file(folder / 'ranks.tiktoken')}#cl100k_base",
    "vocab-merges": lambda folder: stock_bpe(all_bytes=False).model.save(str(folder))[0],
}


@pytest.mark.parametrize("name", SOURCES)
def test_an_arm_of_any_format_resumes_scores_generates_and_converts(name, config, tmp_path, crash_at):
    source, out, text = SOURCES[name](tmp_path), tmp_path / "run", prose(3, 9)[:-2]
    overrides = ["arms.hnet=null", f"arms.bpe.tokenizer={{source: '{source}'}}", "flops=2e8"]
    with crash_at(3):
        hchunk.train(config, [*overrides, "checkpoint_every=1"], out=out)
    results = hchunk.train(config, overrides, out=out)
    assert results["arms"]["bpe"]["bytes_scored"] == results["corpus"]["validation"]["bytes"]
    assert ("bpe: hchunk added a token for each of" in str(results["warnings"])) == (name != "tiktoken")
    whole = hchunk.train(config, overrides, out=tmp_path / "whole")
    assert results["arms"]["bpe"]["bits_per_byte"] == whole["arms"]["bpe"]["bits_per_byte"]
    model, ids = hchunk.load(out / "bpe"), hchunk.load_tokenizer(source).encode(text)
    assert hchunk.load_tokenizer(out / "bpe").encode(text) == ids
    assert model.score(b" \xff\0Z\n").ends[-1] == 5
    assert len(model.generate(text + " ", 12, seed=0)) == 12
    converted = hchunk.convert(out / "bpe", out=tmp_path / "hf", to="transformers")
    assert tokenizers.Tokenizer.from_file(str(converted / "tokenizer.json")).encode(text).ids[1:] == ids


@pytest.mark.parametrize("name", SOURCES)
def test_boundaries_are_compared_against_any_format(name, tmp_path):
    source, data = SOURCES[name](tmp_path), write_jsonl(tmp_path / "a.jsonl", [prose(3, 30)[:-2]])
    hchunk.train_tokenizer([], {"source": source}, out=tmp_path / "copy.json")
    model = hchunk.load(STORED / "format-2/hnet")
    own, copy = hchunk.compare_boundaries(model, data, against=[source, str(tmp_path / "copy.json")])["agreement"]
    assert own["exact"] == copy["exact"]
    assert own["exact"]["f1"] > 0


def test_a_tokenizer_that_loses_bytes_is_refused(config):
    with pytest.raises(HchunkError, match=r"arms\.bpe\.tokenizer: it loses bytes.*byte_fallback"):
        hchunk.plan(config, ["arms.bpe.tokenizer={kind: word, byte_fallback: false}"])


def test_dropout_resumes_exactly_differs_by_epoch_and_is_in_the_plan(config):
    plain, dropped = (planned(config, f"arms.bpe.tokenizer.dropout={rate}") for rate in (0, 0.2))
    tokenizer, count = plain.arms["bpe"].model.tokenizer, len(plain.corpus.train)
    stream = [window.ids.tolist() for window in islice(dropped.arms["bpe"].windows(0), 2 * count)]
    assert [window.ids.tolist() for window in islice(dropped.arms["bpe"].windows(777), 50)] == stream[777:827]
    assert list(map(tokenizer.decode, stream[:count])) == list(islice(plain.corpus.train.shuffled(0), count))
    assert len(set(map(tuple, stream))) > 1.8 * count
    rate = plain.corpus.train.total_bytes / sum(map(len, stream[:count]))
    assert dropped.arms["bpe"].bytes_per_unit == pytest.approx(rate, rel=0.01)
    assert dropped.arms["bpe"].flops_per_byte > 1.1 * plain.arms["bpe"].flops_per_byte


@pytest.mark.parametrize(("balance", "share"), [(1, 0.1), (0.5, 0.25), (0, 0.5)])
def test_a_language_s_share_goes_as_a_power_of_its_size(balance, share):
    windows = windows_of([Document(0, b"a" * 90_000, "big"), Document(1, b"b" * 10_000, "small")], 64)
    found = Counter(b"".join(tokenizer_sample(TokenizerConfig(balance=balance, max_bytes=80_000), windows)))
    assert found.total() == pytest.approx(80_000, abs=64)
    assert found[ord("b")] / found.total() == pytest.approx(share, abs=0.01)


def test_rebalancing_shortens_the_small_language(config, tmp_path):
    greek = str.maketrans("etaoinshrdlu", "εταωινσηρδλυ")
    small = write_jsonl(tmp_path / "greek.jsonl", [prose(seed, 60).translate(greek) for seed in range(3)])
    both, text = f"data.train=[{config.with_name('corpus.jsonl')}, {small}]", prose(99).translate(greek).encode()
    natural, equal = (
        planned(config, both, f"arms.bpe.tokenizer.balance={power}").arms["bpe"].model.bpe for power in (1, 0)
    )
    assert len(equal.encode([text])[0]) < 0.7 * len(natural.encode([text])[0])
    with pytest.raises(HchunkError, match="needs several languages"):
        planned(config, "arms.bpe.tokenizer.balance=0")


def test_new_embeddings_are_the_means_of_their_old_pieces(run):
    config = run.parent / "tiny.yaml"  # Only the same text gives the same tokenizer.
    plan = planned(
        config, "arms.bpe.tokenizer={kind: superbpe, vocab_size: 420}", f"arms.bpe.start_from.model={run / 'bpe'}"
    )
    new, old = plan.arms["bpe"].initial_model(), hchunk.load(run / "bpe", device="cpu")._inner
    parts = old.tokenizer.encode(new.tokenizer.pieces)
    assert max(map(len, parts)) > 2
    for rows in (
        lambda network: network.embedding.units[1:],
        lambda network: network.head.weight + network.groups.of_units(),
    ):
        torch.testing.assert_close(rows(new.network), torch.stack([rows(old.network)[ids].mean(0) for ids in parts]))
    assert not new.network.embedding.ngrams.any()
    same = planned(config, f"arms.bpe.start_from.model={run / 'bpe'}").arms["bpe"].initial_model()
    assert (
        Model(same, "float32").score("the same").bits.tolist() == Model(old, "float32").score("the same").bits.tolist()
    )
    with pytest.raises(HchunkError, match=r"arms\.bpe\.start_from: .* has layout \[T3\]"):
        planned(config, "arms.bpe.layout=[T2]", f"arms.bpe.start_from.model={run / 'bpe'}")


def test_a_head_start_trains_only_embeddings_if_asked_and_stands_beside_the_verdict(run, config, tmp_path):
    start = f"start_from: {{model: {run / 'bpe'}, embeddings_only: true}}"
    overrides = ["arms.hnet=null", f"arms.warm={{tokenizer: {{vocab_size: 380}}, {BODY}, {start}}}", "flops=2e8"]
    results = hchunk.train(config, overrides, out=tmp_path / "run")
    before, after = (load_file(folder / "model.safetensors") for folder in (run / "bpe", tmp_path / "run/warm"))
    assert all(torch.equal(after[name], weight) for name, weight in before.items() if name.startswith("stage."))
    assert after["embedding.ngrams"].any()
    spent = json.loads((run / "results.json").read_text())["arms"]["bpe"]["flops"]
    for result in (results, hchunk.evaluate(tmp_path / "run")):
        assert result["arms"]["warm"]["earlier_flops"] == spent
        assert any(cause.startswith("warm has a head start") for cause in result["withheld"])


def test_the_vocabulary_preset_has_a_larger_model_as_its_control():
    *sizes, control = resolve("vocabulary").arms.values()
    assert len({arm.tokenizer.vocab_size for arm in sizes}) == len(sizes) > 2
    assert len({arm.model_dump_json(exclude={"tokenizer", "ngrams", "ngram_rows"}) for arm in sizes}) == 1
    assert control.tokenizer == sizes[0].tokenizer
    assert control.width > sizes[0].width
