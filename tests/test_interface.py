"""The public functions take what a Python program has at hand, and name an argument that they cannot take."""

import copy
import inspect
import json
import pickle
import re
from itertools import count
from types import SimpleNamespace
from typing import get_args, get_type_hints

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import hchunk
from hchunk import HchunkError
from hchunk.config import Reading
from hchunk.data.arguments import as_sources
from hchunk.data.corpus.documents import read_documents
from tests.helpers import AWKWARD, SMALL, make_uniform, prose, write_jsonl

TEXTS = [prose(seed, 120) for seed in range(240)]  # those of the tests' config
SHORT = ["one text", "007", "2020-01-01", "a\r\0", "学"]


@pytest.fixture(scope="module", params=["bpe", "hnet"])
def model(run, request):
    return hchunk.load(run / request.param, device="cpu")


@pytest.mark.usefixtures("no_plots")
def test_dicts_give_the_config_that_a_file_and_strings_give(config, tmp_path):
    strings = ["flops=1e8", "training.muon_lr=0.01", "arms.hnet.width=[8,16]", "arms.bpe.ngrams=[]", "compile=false"]
    keys = {"flops": 1e8, "training": {"muon_lr": np.float64(0.01)}, "arms.hnet": {"width": (8, np.int64(16))}}
    keys |= {"arms": {"bpe": {"ngrams": []}}, "compile": False, "data.train": config.parent / "corpus.jsonl"}
    tree = yaml.safe_load(config.read_text())
    hchunk.train(tree, keys, out=tmp_path / "dicts")
    hchunk.train(config, strings, out=tmp_path / "strings")
    assert (tmp_path / "dicts/config.yaml").read_text() == (tmp_path / "strings/config.yaml").read_text()
    assert tree == yaml.safe_load(config.read_text())


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        pd.Series,
        lambda texts: [text.encode() for text in texts],
        lambda texts: ({"text": text, "path": "a"} for text in texts),
        lambda texts: pd.DataFrame({"Text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts[::-1]}).select([4, 3, 2, 1, 0]).with_format("numpy"),
        lambda texts: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(),
    ],
)
def test_texts_of_every_form_are_read_back_whole_from_one_file(form):
    sources = as_sources(form(SHORT), Reading(), "data", strings_are_texts=True)
    assert [document.text.decode() for document in read_documents(sources, Reading())] == SHORT
    assert sources == as_sources(SHORT, Reading(), "data", strings_are_texts=True)


def test_records_keep_their_bytes_ids_and_groups_and_an_endless_iterable_stops_at_max_bytes():
    how = Reading(field="a.b", group="kind")
    records = [{"a": {"b": text}, "kind": len(name), "id": name} for name, text in AWKWARD.items()]
    found = read_documents(as_sources(records, how, "data"), how)
    assert [(one.id, one.text, one.group) for one in found] == [(a, b, str(len(a))) for a, b in AWKWARD.items()]
    how = Reading(max_bytes=5000, format="csv")
    found = read_documents(as_sources((f"{number}\n" for number in count()), how, "data"), how)
    assert b"".join(one.text for one in found) == "".join(f"{number}\n" for number in range(2000)).encode()[:5000]


def test_strings_that_could_be_paths_are_never_taken_for_texts_where_paths_were_taken(config, run):
    corpus = str(config.parent / "corpus.jsonl")
    for paths in ([corpus], [corpus, "a typo"], ["books/val*.xz", "my tset.txt", "code/", "hub:owner/name"]):
        assert as_sources(paths, Reading(), "data", strings_are_texts=True) == paths
    with pytest.raises(HchunkError, match=r"my tset\.txt: no such file"):
        hchunk.evaluate(run, ["my tset.txt"])
    with pytest.raises(HchunkError, match=r"this is no file: no such file.* If it is a text"):
        hchunk.plan(config, {"data": {"test": ["this is no file"]}})


@pytest.mark.usefixtures("no_plots")
def test_a_run_on_texts_is_the_run_on_their_file_and_can_be_repeated_and_scored_again(config, tmp_path):
    on_file = hchunk.train(config, SMALL, out=tmp_path / "file")
    tree = {key: value for key, value in yaml.safe_load(config.read_text()).items() if key != "data"}
    on_texts = hchunk.train(tree, SMALL, data=iter(TEXTS), out=tmp_path / "texts")
    assert (on_texts.corpus.hash, on_texts.comparisons) == (on_file.corpus.hash, on_file.comparisons)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS}))
    assert hchunk.train(tree, SMALL, data=splits, out=tmp_path / "texts") == on_texts
    assert hchunk.train(tree | {"data": {"train": TEXTS}}, SMALL, out=tmp_path / "texts") == on_texts
    assert hchunk.evaluate(tmp_path / "texts").comparisons == on_file.comparisons
    plan = hchunk.plan(tree, data={"train": TEXTS, "test": SHORT}, timed=False)
    assert plan.corpus.test.bytes == len("".join(SHORT).encode())


def test_a_sweep_takes_dicts_and_texts(config, tmp_path, no_figures):
    grid = {"flops": 5e7, "curve.points": 1, "arms": {"hnet": None, "bpe.layout": [["C1"]]}, "seed": range(2)}
    result = hchunk.sweep(
        yaml.safe_load(config.read_text()), grid, data=TEXTS, trials=[{"arms.bpe.width": [16]}], out=tmp_path / "out"
    )
    assert result.to_pandas()[["arm", "seeds"]].values.tolist() == [["bpe", [0, 1]]]
    assert f"{result.ranking[0].bits_per_byte:.4f}" in repr(result)


def test_a_list_is_read_in_batches_and_gives_what_each_text_gives(model):
    texts = [prose(1, 40), "", *AWKWARD.values(), bytearray(b"ab")]
    alone = [(model.score(text), model.boundaries(text), model.embed(text)) for text in texts]
    passes = []
    with model.module.embedding.register_forward_hook(lambda *_: passes.append(1)):
        together = zip(model.score(texts), model.boundaries(iter(texts)), model.embed(tuple(texts)), strict=True)
    assert len(passes) <= 4  # An H-Net's vectors take two.
    for (score, starts, found), (own_score, own_starts, own) in zip(together, alone, strict=True):
        assert (score.ends.tolist(), starts) == (own_score.ends.tolist(), own_starts)
        np.testing.assert_allclose(score.bits, own_score.bits, atol=1e-3)
        np.testing.assert_allclose(found.vectors, own.vectors, atol=1e-3)
        assert found.spans[:, 0].tolist() == starts[-1]
        assert b"".join(score.text[start:end] for start, end in found.spans) == score.text
        assert all(shown._repr_html_() and repr(shown) for shown in (score, starts, found))
    assert model.score([]) == model.boundaries([]) == []


def test_a_token_models_vectors_are_what_its_head_reads(run):
    model, text = hchunk.load(run / "bpe", device="cpu"), prose(1, 8)
    model.module.copier.trust.data.zero_()  # Copying adds to what the head gives, and so do the groups.
    model.module.groups = None
    log_p = model.module.head(torch.from_numpy(model.embed(text).vectors[:-1])).log_softmax(1).detach()
    ids = hchunk.load_tokenizer(run / "bpe").encode(text)[1:]
    np.testing.assert_allclose(-log_p[range(len(ids)), ids] / np.log(2), model.score(text).bits[1:], atol=1e-4)


def test_evaluate_scores_a_loaded_model_as_it_is_now(run, tmp_path):
    kept, changed = (hchunk.load(run / "hnet", device="cpu") for _ in range(2))
    make_uniform(changed)
    arms = (results := hchunk.evaluate([kept, changed, run / "bpe"], TEXTS[:3])).arms
    assert set(results.scale) == {"hnet", "bpe"}
    assert [text[:8] for text in results.warnings if "weights have changed" in text] == ["hnet (2)"]
    stored = hchunk.evaluate(run, write_jsonl(tmp_path / "text.jsonl", TEXTS[:3])).arms
    assert (arms["hnet"], arms["bpe"]) == (stored["hnet"], stored["bpe"])
    assert arms["hnet (2)"].bits_per_byte == pytest.approx(8)
    assert hchunk.evaluate(changed, split="validation").arms["hnet"].bits_per_byte == pytest.approx(8)


def test_a_model_loaded_from_the_hub_has_no_text_of_its_own(hub, run):
    hub.add("owner/name", run / "hnet")
    with pytest.raises(HchunkError, match="owner/name: has no held-out text on this machine"):
        hchunk.evaluate(hchunk.load("owner/name"))


def test_frames_hold_the_same_numbers(model, run):
    text = "one 学"
    frame = model.score(text).to_pandas()
    assert (frame.bits.sum(), frame.end.iloc[-1]) == (pytest.approx(model.score(text).bits.sum()), 7)
    assert "".join(frame.text) == r"one \xe5\xad\xa6"
    starts = model.boundaries(text)
    assert starts.to_pandas().start.tolist() == model.embed(text).to_pandas().start.tolist() == starts[0]
    assert model.to_pandas().parameters.sum() == sum(weight.numel() for weight in model.module.parameters())
    plain = [list(stage) for stage in starts]
    for copied in (pickle.loads(pickle.dumps(starts)), copy.deepcopy(starts), starts.copy()):
        assert (copied, copied.text) == (plain, text.encode())
    assert (repr(starts), json.dumps(starts), yaml.safe_dump(starts)) == (
        repr(plain),
        json.dumps(plain),
        yaml.dump(plain),
    )
    results = hchunk.evaluate(run, TEXTS[:2])
    assert results.to_pandas().bits_per_byte.to_dict() == {
        name: arm.bits_per_byte for name, arm in results.arms.items()
    }
    assert pickle.loads(pickle.dumps(results)).arms["bpe"].bits_per_byte == results.arms["bpe"].bits_per_byte
    assert results.to_pandas("comparisons").difference.tolist() == [results.comparisons[0].difference]
    assert all(warning in " ".join(repr(results).split()) for warning in results.warnings)
    del results["arms"]
    assert repr(results) == repr(dict(results))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.model.score(5), "score: text should be bytes, a string or a list, not 5."),
        (lambda it: it.model.score(["a", None]), "score: text[1] should be"),
        (lambda it: it.model.score(np.arange(3)), "score: text[0] should be"),
        (lambda it: it.model.score({"text": ["a"]}), "score: text should be bytes, a string or a list, not a dict"),
        (
            lambda it: it.model.embed(pd.DataFrame({"text": ["a"]})),
            "embed: text should be bytes, a string or a list, not a DataFrame",
        ),
        (lambda it: it.model.boundaries("a", shift=0.5), "boundaries: shift should be a whole number"),
        (lambda it: it.model.embed("a", 1), "stage should be from -1 to 0"),
        (lambda it: it.model.generate("a", max_tokens=3), 'no argument "max_tokens". Did you mean "max_bytes"?'),
        (lambda it: it.model.generate("a", "3"), "generate: max_bytes should be a whole number, not '3'."),
        (lambda it: it.model.stream(["a"]), "stream: prompt should be"),
        (lambda it: hchunk.export_boundaries("a/path"), "export_boundaries: model should be a loaded Model"),
        (lambda it: hchunk.export_boundaries(it.model), 'the argument "data" is missing'),
        (lambda it: hchunk.evaluate([it.model.module]), "evaluate: models[0] should be"),
        (lambda it: hchunk.evaluate(it.model, {"test": ["a"]}), "data should be a path, or a list of paths or texts"),
        (lambda it: hchunk.evaluate(it.model, report="out"), "report: is made of stored runs"),
        (lambda it: hchunk.evaluate(it.model).to_pandas("nothing"), "table should be one of arms"),
        (lambda it: hchunk.train(it.config, [], "out"), "These go by name: out, data."),
        (lambda it: hchunk.plan({}), 'config: the key "data" is missing'),
        (lambda it: hchunk.plan(it.config, {"flop": 1}), 'Did you mean "flops"'),
        (lambda it: hchunk.plan(it.config, ["a." * 3000 + "b=1"]), "no key has more than 32 parts"),
        (lambda it: hchunk.sweep(it.config, {"a." * 3000 + "b": [1, 2]}, out="out"), "no key has more than 32 parts"),
        (lambda it: hchunk.plan(it.config, {"seed": print}), "seed: a config cannot hold"),
        (lambda it: hchunk.plan(it.config, data=["a", 3.5]), "data[1] should be a string or bytes, not 3.5."),
        (lambda it: hchunk.plan(it.config, data=[{"body": "a"}]), 'data[0]: no field "text" (it has: body)'),
        (lambda it: hchunk.plan(it.config, data=iter([])), "data: holds no text"),
        (lambda it: hchunk.plan(it.config, data={"dev": ["a"]}), '"dev" is not one of the splits'),
        (lambda it: hchunk.plan(it.config, ["data.train=a"], data=["a"]), "data.train: is given twice"),
        (lambda it: hchunk.plan(it.config, {"data.train": "a"}, data=["a"]), "data.train: is given twice"),
        (lambda it: hchunk.sweep(it.config, {"seed": []}, out="out"), "seed: has no values to sweep"),
    ],
)
def test_a_wrong_argument_is_named(call, message, run):
    with pytest.raises(HchunkError, match=re.escape(message)):
        call(SimpleNamespace(model=hchunk.load(run / "hnet"), config=run.parent / "tiny.yaml"))


def annotations(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from get_type_hints(get_args(parameter.annotation)[0]).items()
        else:
            yield name, parameter.annotation


def test_every_argument_of_every_public_function_refuses_another_type(run):
    model, tokenizer = hchunk.load(run / "hnet"), hchunk.load_tokenizer(run / "bpe")
    functions = [getattr(hchunk, name) for name in hchunk.__all__ if name.islower() and name != "register"]
    functions += [model.score, model.boundaries, model.embed, model.generate, tokenizer.encode, tokenizer.decode]
    for function in functions:
        for name, hint in annotations(function):
            wrong = [object()]
            if hint in (bool, bool | None):
                wrong += ["false", 1]
            if hint in (int, float, int | None):
                wrong += ["7", True]
            for value in wrong:
                with pytest.raises(HchunkError, match=f"^{function.__name__}: {name} should be") as raised:
                    function(**{name: value})
                assert isinstance(raised.value, TypeError)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("arm", ["bpe", "hnet"])
def test_fine_tuning_takes_all_from_the_model_and_improves_on_new_text(run, arm, tmp_path):
    texts = [text.upper() for text in TEXTS[:60]]
    keys = {"start_from": run / arm, "flops": 1e9, "curve.points": 1, "device": "cpu"}
    tuned = hchunk.train("finetune", keys, data=texts, out=tmp_path).arms["tuned"]
    before = json.loads((run / "results.json").read_text())["arms"][arm]
    assert (tuned.parameters, tuned.earlier_flops) == (before["parameters"], before["flops"])
    arms = (results := hchunk.evaluate([tmp_path, run / arm], [TEXTS[-1].upper()])).arms
    assert any(cause.startswith("tuned has a head start") for cause in results.withheld)
    assert arms["tuned"].bits_per_byte < arms[arm].bits_per_byte - 1
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["context"] == 64
