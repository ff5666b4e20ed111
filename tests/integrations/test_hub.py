import errno
import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import STORED_RUN, prose

TEXT = "some text to score"


def bits(source):
    return hchunk.load(source).score(TEXT).bits.tolist()


def test_a_hub_name_gives_the_model_and_nothing_else_is_fetched(hub, tmp_path, cli):
    folder = shutil.copytree(STORED_RUN / "hnet", tmp_path / "upload")
    (folder / "modeling.py").write_text("raise SystemExit")
    (folder / "pytorch_model.bin").write_text("a pickle")
    hub.add("ann/model", folder)
    assert bits("ann/model") == bits(STORED_RUN / "hnet")
    assert sorted(hub.fetched) == ["config.json", "model.safetensors", "tokenizer.json"]

    (tmp_path / "a.txt").write_text(TEXT)
    exported = cli("boundaries", "ann/model", "a.txt").stdout
    assert exported.replace('"ann/model"', '"upload"') == cli("boundaries", folder, "a.txt").stdout != exported

    hub.down = True
    assert bits("ann/model") == bits(STORED_RUN / "hnet")


def test_a_revision_and_an_arm_can_be_named(hub):
    commit = hub.add("ann/model", STORED_RUN / "bpe", "v1")
    hub.add("ann/model", STORED_RUN / "hnet")
    hub.add("ann/run", STORED_RUN)
    assert bits("ann/model@v1") == bits(f"ann/model@{commit}") == bits(STORED_RUN / "bpe") != bits("ann/model")
    hub.fetched.clear()
    with pytest.raises(HchunkError, match=r"Name one of its models: ann/run:bpe, ann/run:hnet\."):
        hchunk.load("ann/run")
    assert bits("ann/run:hnet") == bits(STORED_RUN / "hnet")
    assert [file for file in hub.fetched if "safetensors" in file] == ["hnet/model.safetensors"]


@pytest.mark.parametrize(
    "path",
    [
        *("hnet", "trials/frist", "run/first/hnet", "./ann/model", "/ann/model", "ann b/c", "ann/model/", "trails/one"),
        *("runs/mine", "runs/mine:hnet", "out/model", "saved_models/a", "Checkpoints-2/a", "ann/model.safetensors"),
    ],
)
def test_a_mistyped_path_is_never_sent_to_the_hub(hub, tmp_path, path):
    (tmp_path / "trials/one").mkdir(parents=True)
    with pytest.raises(HchunkError, match=r"no such folder\.$"):
        hchunk.load(path)
    assert not hub.requests


@pytest.mark.parametrize(
    "name",
    ["gpt2", "openai-community/gpt2", "Qwen/Qwen2.5-0.5B", "ann/Mistral-7B-v0.1@v1.0:sub/tokenizer.json", "a/tiny.en"],
)
def test_the_hubs_usual_names_do_not_look_like_paths(hub, tmp_path, name):
    for folder in ("models/gpt2", "qwen2"):
        (tmp_path / folder).mkdir(parents=True)
    hub.refuse = lambda request: 404
    with pytest.raises(HchunkError, match="Hub"):
        hchunk.load_tokenizer(name)
    assert f"/{name.partition('@')[0]}/" in f"{hub.requests[0].url.path}/"


def test_main_or_a_commit_says_that_the_hub_is_meant(hub, tmp_path, caplog):
    commit = hub.add("runs/mine.v2", STORED_RUN / "hnet")
    (tmp_path / "runs").mkdir()
    assert bits("runs/mine.v2@main") == bits(f"runs/mine.v2@{commit}") == bits(STORED_RUN / "hnet")
    assert not caplog.messages


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("load", "use"),
    [(hchunk.load, lambda model: model.score(TEXT).bits.tolist()), (hchunk.load_tokenizer, lambda it: it.encode(TEXT))],
    ids=["model", "tokenizer"],
)
def test_a_short_refusal_is_waited_for_and_a_long_one_needs_the_cache(hub, clock, status, load, use):
    hub.add("ann/model", STORED_RUN / "bpe")
    hub.refuse = lambda request: status if clock[0] < 10 else None
    assert use(load("ann/model")) == use(load(STORED_RUN / "bpe"))
    hub.refuse = lambda request: status
    assert use(load("ann/model")) == use(load(STORED_RUN / "bpe"))
    with pytest.raises(HchunkError, match=f"^ann/other: .*{status}"):
        load("ann/other")


def test_a_cache_that_cannot_be_locked_is_named(hub, monkeypatch):
    def lock(*arguments, **keys):
        raise OSError(errno.ENOLCK, "No locks available")

    hub.add("ann/model", STORED_RUN / "hnet")
    monkeypatch.setattr("huggingface_hub.file_download.WeakFileLock", lock)
    with pytest.raises(HchunkError, match=r"^ann/model: .*Set HF_HOME to a folder on a local disk"):
        hchunk.load("ann/model")


@pytest.mark.parametrize("refused", ["/", "/resolve/"], ids=["private", "gated"])
@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("load", [hchunk.load, hchunk.load_tokenizer])
def test_the_error_for_a_closed_repository_says_to_log_in(hub, refused, status, load):
    hub.add(name := f"ann/{'long-' * 15}name", STORED_RUN / "hnet")
    hub.refuse = lambda request: status if refused in request.url.path else None
    with pytest.raises(HchunkError, match=f"{status}.*log in: hf auth login"):
        load(name)


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    hub.add("ann/model", STORED_RUN / "bpe")
    shutil.copytree(STORED_RUN / "hnet", tmp_path / "ann/model")
    assert bits("ann/model") == bits(STORED_RUN / "hnet")
    assert not hub.requests


@pytest.mark.parametrize(("down", "cause"), [(False, "404"), (True, "no route")])
def test_a_name_that_is_nowhere_costs_one_request_with_a_time_limit(hub, down, cause):
    hub.down = down
    with pytest.raises(
        HchunkError, match=f"^first/hnet: is not a local path, and cannot be read from the Hub .*{cause}"
    ):
        hchunk.load("first/hnet")
    (request,) = hub.requests
    assert request.extensions["timeout"]["connect"] is not None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "ann/other: is a transformers model.*hchunk eval hf:ann/other"),
        ({"format_version": 99}, r"Upgrade hchunk\.$"),
        (None, "has no config.json"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, config, message):
    (folder := tmp_path / "upload").mkdir()
    (folder / "model.safetensors").write_text("huge")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    hub.add("ann/other", folder)
    with pytest.raises(HchunkError, match=message):
        hchunk.load("ann/other")
    assert "model.safetensors" not in hub.fetched
    with pytest.raises(HchunkError, match="only `hchunk eval`"):
        hchunk.load("hf:ann/other")


def test_eval_takes_hub_names_and_never_reads_the_paths_in_them(hub, tmp_path, monkeypatch, cli):
    hub.add("ann/run", STORED_RUN)
    hub.add("ann/model", STORED_RUN / "hnet")
    (tmp_path / "a.txt").write_text(TEXT)
    expected = hchunk.evaluate(STORED_RUN, "a.txt")["arms"]
    monkeypatch.setattr("hchunk.runs.stored.text.read_split", lambda *_: pytest.fail("Its paths were read."))
    found = json.loads(cli("eval", "ann/run", "ann/model", "--data", "a.txt", "--json").stdout)["arms"]
    assert found == {"ann/run:bpe": expected["bpe"], "ann/run:hnet": expected["hnet"], "ann/model": expected["hnet"]}
    assert "Give --words" in " ".join(hchunk.evaluate("ann/model", "a.txt", by="frequency")["warnings"])
    with pytest.raises(HchunkError, match=r"ann/model: has no held-out text .* --data"):
        hchunk.evaluate("ann/model")


def test_against_tells_a_model_on_the_hub_from_another_makers_tokenizer(hub, tmp_path):
    (other := tmp_path / "upload").mkdir()
    shutil.copy(STORED_RUN / "hnet/tokenizer.json", other)
    (other / "config.json").write_text('{"model_type": "gpt2"}')
    for name, folder in {"ann/model": STORED_RUN / "hnet", "ann/run": STORED_RUN, "ann/other": other}.items():
        hub.add(name, folder)
    (tmp_path / "a.txt").write_text(prose(0, 50))
    against = ["ann/model", "ann/run:hnet", "ann/other@main", "bpe"]
    rows = hchunk.compare_boundaries(hchunk.load(STORED_RUN / "hnet"), "a.txt", against=against)["agreement"]
    model, arm, tokenizer, own = (row["exact"]["f1"] for row in rows)
    assert model == arm == 1 > tokenizer == own


def test_a_model_from_the_hub_never_has_its_corpus_paths_read(hub, tmp_path):
    hub.add("ann/model", STORED_RUN / "hnet")
    with pytest.raises(HchunkError, match="from the Hub comes without its training text"):
        hchunk.train_tokenizer(from_model="ann/model")
    (tmp_path / "a.txt").write_text(prose(0, 200))
    assert hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/model").vocab_size == 260


def test_distilling_an_arm_on_the_hub_can_replace_an_earlier_file(hub, tmp_path):
    hub.add("ann/run", STORED_RUN)
    (tmp_path / "a.txt").write_text(prose(0, 200))
    (tmp_path / "out.json").write_text("earlier")
    hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/run:hnet", out="out.json", overwrite=True)
    assert hchunk.load_tokenizer("out.json").vocab_size == 260


def test_an_export_never_looks_at_the_corpus_that_a_model_on_the_hub_names(hub, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("earlier")
    folder = shutil.copytree(STORED_RUN / "hnet", tmp_path / "upload")
    config = json.loads((folder / "config.json").read_text())
    config["origin"]["data"]["train"] = [str(out)]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(hchunk.HchunkError, match="a model's corpus"):
        hchunk.export_boundaries(hchunk.load(folder), [b"some text"], out=out, overwrite=True)
    hub.add("ann/model", folder)
    hchunk.export_boundaries(hchunk.load("ann/model"), [b"some text"], out=out, overwrite=True)
    assert json.loads(out.read_text())["length"] == 9
