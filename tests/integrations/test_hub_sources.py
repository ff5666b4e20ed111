"""Data sets and tokenizers from the Hub, and its rate limit, through the real client."""

import itertools
import json
import logging
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import HfFileSystem
from huggingface_hub.hf_file_system import HfFileSystemFile

import hchunk
from hchunk import HchunkError
from tests.data.helpers import corpus_of, read, read_with_warning, write, write_records
from tests.helpers import STORED_RUN, TINY_BPE, prose

TEXTS = [prose(seed, 5000) for seed in range(12)]
GERMAN = [text.encode() for text in TEXTS[2:4]]
CARD = b"""---
configs:
- {config_name: en, data_files: en/*}
- {config_name: fr, data_dir: fr}
- {config_name: de, default: true, data_files: [{split: train, path: de/a-*}, {split: test, path: de/b.jsonl}]}
---
"""


@pytest.fixture
def data_set(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HCHUNK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(HfFileSystemFile, "DEFAULT_BLOCK_SIZE", 1000)
    HfFileSystem.clear_instance_cache()
    write_records(tmp_path / "files/train.jsonl", [{"text": text} for text in TEXTS])
    write_records(tmp_path / "files/test.jsonl", [{"text": "held out"}])
    hub.add("owner/set", tmp_path / "files")
    return tmp_path / "files"


def test_a_data_set_with_a_script_and_a_card_is_read_at_its_revision(hub, data_set, tmp_path):
    write(tmp_path / "old/set.py", b"raise SystemExit")
    write(tmp_path / "old/README.md", b"---\nconfigs:\n- config_name: de\n  sample_by: line\n---\n")
    write(tmp_path / "old/train.txt", b"a\nb\n")
    hub.add("owner/set", tmp_path / "old", "v1")
    assert read_with_warning("set.py, which was not run", "hub:owner/set@v1:de") == [b"a", b"b"]
    assert "set.py" not in hub.fetched
    assert read("hub:owner/set::test") == [b"held out"]


@pytest.fixture
def carded(hub, data_set, tmp_path):
    """A data set whose splits only its card tells apart."""
    write(tmp_path / "carded/README.md", CARD)
    for number, name in enumerate(["en/a", "fr/a", "de/a-0", "de/a-1", "de/b"]):
        write_records(tmp_path / f"carded/{name}.jsonl", [{"text": TEXTS[number]}])
    hub.add("owner/carded", tmp_path / "carded")
    return tmp_path / "carded"


def data_files(names):
    return sorted(name for name in names if name.endswith(".jsonl"))


@pytest.mark.parametrize("status", [429, 503, 403])
def test_a_card_that_cannot_be_fetched_is_an_error_and_no_list_is_remembered(hub, carded, clock, status):
    hub.refuse = lambda request: status if request.url.path.endswith("README.md") else None
    with pytest.raises(HchunkError, match=str(status)):
        read("hub:owner/carded")
    hub.down = True
    with pytest.raises(HchunkError, match="no route"):
        read("hub:owner/carded")
    hub.down, hub.refuse = False, lambda request: None
    assert read("hub:owner/carded") == GERMAN


def test_offline_a_data_set_has_the_files_of_its_last_commit(hub, carded, tmp_path, caplog):
    assert read("hub:owner/carded") == GERMAN
    newer = shutil.copytree(carded, tmp_path / "newer")
    (newer / "de/a-1.jsonl").unlink()
    hub.add("owner/carded", newer)
    assert read("hub:owner/carded") == GERMAN[:1]
    hub.down = True
    assert read("hub:owner/carded") == GERMAN[:1]
    assert "Using the files that it had last time" in caplog.text
    with pytest.raises(HchunkError, match="no route"):
        read("hub:owner/carded:en")


def test_files_are_fetched_only_up_to_max_bytes_and_the_corpus_then_works_offline(hub, data_set, tmp_path, clock):
    (folder := tmp_path / "shards").mkdir()
    for shard in range(2):
        table = pyarrow.table({"text": [prose(seed + 300 * shard, 20) for seed in range(300)]})
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=50, compression="none")
    hub.add("owner/shards", folder)
    online = corpus_of("hub:owner/shards", max_bytes=20_000)
    assert online.train.total_bytes + online.validation.total_bytes == 20_000
    assert set(hub.fetched) == {"0.parquet"}
    hub.down = True
    assert corpus_of("hub:owner/shards", max_bytes=20_000).hash == online.hash
    with pytest.raises(HchunkError, match=r"0\.parquet: cannot be fetched"):
        corpus_of("hub:owner/shards")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "card",
    [b"No configs.", b"---\nconfigs: [{config_name: default, data_files: [a/*/train-*, b/train.jsonl]}]\n---\n"],
    ids=["by names", "by card"],
)
def test_no_failed_request_changes_which_files_are_read(hub, data_set, tmp_path, clock, card, status):
    """Each URL in turn keeps failing. The read gives the whole split or an error, and after an error the next works."""
    folder = tmp_path / "nested"
    write(folder / "README.md", card)
    for name in ("a/x/train-0", "a/y/train-1", "b/train", "b/test"):
        write_records(folder / f"{name}.jsonl", [{"text": name}])

    def refuse(request):
        return status if len(hub.requests) >= failing and request.url == hub.requests[failing - 1].url else None

    for failing in itertools.count(1):
        hub.add(name := f"owner/nested{failing}", folder)
        hub.requests.clear()
        hub.refuse, message = refuse, str(status)
        try:
            texts = read(f"hub:{name}")
        except HchunkError as error:
            hub.refuse = lambda request: None
            message, texts = str(error), read(f"hub:{name}")
        assert texts == [b"a/x/train-0", b"a/y/train-1", b"b/train"], hub.requests[failing - 1]
        assert str(status) in message
        if len(hub.requests) < failing:
            break
    assert failing > 10


@pytest.mark.parametrize("max_bytes", [None, 10**6])
def test_finished_downloads_outlast_an_outage(hub, carded, clock, max_bytes):
    hub.refuse = lambda request: 503 if request.url.path.endswith("a-1.jsonl") else None
    with pytest.raises(HchunkError, match=r"a-1\.jsonl: cannot be fetched .*503"):
        corpus_of("hub:owner/carded", max_bytes=max_bytes)
    hub.refuse = lambda request: None
    corpus_of("hub:owner/carded", max_bytes=max_bytes)
    assert data_files(hub.fetched) == ["de/a-0.jsonl", "de/a-1.jsonl"]


@pytest.mark.parametrize("max_bytes", [None, 9000], ids=["downloaded", "streamed"])
def test_a_new_commit_costs_only_the_files_that_it_changes(hub, carded, tmp_path, max_bytes):
    def commit(name, content):
        folder = shutil.copytree(carded, tmp_path / f"with-{len(content)}")
        write(folder / name, content)
        hub.add("owner/carded", folder)
        hub.fetched.clear()
        return corpus_of("hub:owner/carded", max_bytes=max_bytes).hash

    before = corpus_of("hub:owner/carded", max_bytes=max_bytes).hash
    assert (commit("README.md", CARD + b"A typo mended."), hub.fetched) == (before, ["README.md"])
    assert commit("de/a-0.jsonl", json.dumps({"text": TEXTS[9]}).encode()) != before
    assert set(data_files(hub.fetched)) == {"de/a-0.jsonl"}


def test_a_config_lists_only_its_own_files_and_only_once(hub, carded):
    assert read("hub:owner/carded:de") == GERMAN
    assert {name.partition("/")[0] for name in data_files(hub.listed)} == {"de"}
    HfFileSystem.clear_instance_cache()  # As in a new process.
    hub.requests.clear()
    assert read("hub:owner/carded:de") == GERMAN
    assert len(hub.requests) == 1


def test_every_request_has_a_time_limit(hub, carded):
    hub.add("owner/model", STORED_RUN / "hnet")
    hchunk.load("owner/model")
    read("hub:owner/carded")
    assert sum("/tree/" in request.url.path for request in hub.requests) >= 2
    assert all(all(request.extensions["timeout"].values()) for request in hub.requests)


@pytest.mark.parametrize(
    "command",
    [
        "eval {} --data a.txt",
        "eval hf:{} --data a.txt",
        "eval MODEL --data hub:{}",
        "boundaries MODEL a.txt --against {}",
        "convert {} --out copy",
        "tokenizer inspect {}",
    ],
)
def test_every_command_announces_a_name_from_the_hub_and_sends_no_path(hub, data_set, tmp_path, caplog, command, cli):
    def run(name):
        words = (STORED_RUN / "hnet" if word == "MODEL" else word.format(name) for word in command.split())
        assert cli(*words).exit_code == 2

    write(tmp_path / "a.txt", b"some text")
    for path in ("runs/mine", "data/x.jsonl", "model.safetensors", "ann/tokenizer.model", "./x", "ann/set/"):
        run(path)
    assert not hub.requests
    caplog.set_level(logging.INFO, "hchunk")
    run("ann/nothing")
    assert sum("ann/nothing is not a local path" in message for message in caplog.messages) == 1


def test_a_data_set_whose_name_looks_like_a_path_is_told_how_to_say_so(hub, data_set):
    hub.add("data/set", data_set)
    with pytest.raises(HchunkError, match=r"write hub:data/set@main::test\.$"):
        read("hub:data/set::test")
    assert read("hub:data/set@main::test") == [b"held out"]


def test_a_tokenizer_may_have_a_revision_and_a_folder(hub, tmp_path):
    write(tmp_path / "files/sub/way/tokenizer.json", TINY_BPE.to_json().encode())
    hub.add("owner/many", tmp_path / "files", "v2")
    hub.add("owner/many", tmp_path / "files/sub/way", "v1")
    for name in ("owner/many@v1", "owner/many@v2:sub/way", "owner/many@v2:sub/way/tokenizer.json"):
        assert hchunk.load_tokenizer(name).vocab_size == TINY_BPE.vocab_size
    with pytest.raises(HchunkError, match=r"Not Found.*sub/tokenizer\.json"):
        hchunk.load_tokenizer("owner/many@v2:sub")
    with pytest.raises(HchunkError, match="OWNER/NAME:FOLDER"):
        hchunk.load_tokenizer("owner/many/sub")


@pytest.mark.parametrize("headers", [{"Retry-After": "60"}, {"RateLimit": '"api";r=0;t=60'}])
def test_the_wait_that_the_hub_asks_for_is_kept(hub, clock, headers):
    hub.add("owner/model", STORED_RUN / "hnet")
    asked_at = []
    hub.refuse = lambda request: asked_at.append(clock[0]) or (headers if clock[0] < 240 else None)
    assert list(hchunk.load("owner/model").score("a").ends) == [1]
    assert asked_at[:5] == pytest.approx(range(0, 300, 60), abs=5)


@pytest.mark.parametrize("max_bytes", [None, len("".join(TEXTS).encode())], ids=["downloaded", "streamed"])
def test_a_corpus_outlasts_a_limit_that_begins_at_any_request_for_a_file(hub, data_set, clock, max_bytes):
    lifted = {}

    def refuse(request):
        key = request.method, request.url.path, request.headers.get("range")
        if "/resolve/" in request.url.path and clock[0] < lifted.setdefault(key, clock[0] + 300):
            return {"RateLimit": '"resolvers";r=0;t=300'}
        return None

    hub.refuse = refuse
    assert read("hub:owner/set", max_bytes=max_bytes) == [text.encode() for text in TEXTS]
    assert (sum(bool(part) for _, _, part in lifted) > 2) == bool(max_bytes)


@pytest.mark.parametrize(
    ("load", "source"), [(hchunk.load, "owner/name"), (hchunk.load_tokenizer, "owner/name"), (read, "hub:owner/name")]
)
def test_a_limit_that_is_never_lifted_ends_in_an_error_that_says_what_to_do(hub, clock, load, source):
    hub.refuse = lambda request: {"RateLimit": '"api";r=0;t=300'}
    with pytest.raises(HchunkError, match=f"^{source}: .*429: too many requests. Try again later, or log in"):
        load(source)
    assert 1 < clock[0] / 300 < 10  # The client's tries are made once, and not again for each file.
