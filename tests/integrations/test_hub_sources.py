"""Data sets and tokenizers from the Hub, and its rate limit, through the real client."""

import email.utils
import time

import pytest
from huggingface_hub import HfFileSystem
from huggingface_hub.hf_file_system import HfFileSystemFile

import hchunk
from hchunk import HchunkError
from tests.data.helpers import read, read_with_warning, write, write_records
from tests.helpers import TINY_BPE, prose
from tests.integrations.conftest import STORED

TEXTS = [prose(seed, 5000) for seed in range(12)]


@pytest.fixture
def data_set(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HCHUNK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(HfFileSystemFile, "DEFAULT_BLOCK_SIZE", 1000)
    HfFileSystem.clear_instance_cache()
    write_records(tmp_path / "files/train.jsonl", [{"text": text} for text in TEXTS])
    write_records(tmp_path / "files/test.jsonl", [{"text": "held out"}])
    hub.add("owner/set", tmp_path / "files")
    return tmp_path / "files"


@pytest.fixture
def clock(monkeypatch):
    """The seconds slept so far, in a list of one."""
    slept = [0]
    monkeypatch.setattr(time, "sleep", lambda seconds: slept.__setitem__(0, slept[0] + seconds))
    return slept


def test_a_data_set_with_a_script_and_a_card_is_read_at_its_revision(hub, data_set, tmp_path):
    write(tmp_path / "old/set.py", b"raise SystemExit")
    write(tmp_path / "old/README.md", b"---\nconfigs:\n- config_name: de\n  sample_by: line\n---\n")
    write(tmp_path / "old/train.txt", b"a\nb\n")
    hub.add("owner/set", tmp_path / "old", "v1")
    assert read_with_warning("set.py, which was not run", "hub:owner/set@v1:de") == [b"a", b"b"]
    assert "set.py" not in hub.fetched
    assert read("hub:owner/set::test") == [b"held out"]


def test_a_tokenizer_may_have_a_revision_and_a_folder(hub, tmp_path):
    write(tmp_path / "files/sub/way/tokenizer.json", TINY_BPE.to_json().encode())
    hub.add("owner/many", tmp_path / "files", "v2")
    hub.add("owner/many", tmp_path / "files/sub/way", "v1")
    for name in ("owner/many@v1", "owner/many@v2:sub/way", "owner/many@v2:sub/way/tokenizer.json"):
        assert hchunk.load_tokenizer(name).vocab_size == TINY_BPE.vocab_size
    with pytest.raises(HchunkError, match=r"the Hub gave no sub/tokenizer\.json"):
        hchunk.load_tokenizer("owner/many@v2:sub")
    with pytest.raises(HchunkError, match="OWNER/NAME:FOLDER"):
        hchunk.load_tokenizer("owner/many/sub")


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "60"},
        lambda: {"Retry-After": email.utils.formatdate(time.time() + 61, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=60'},
    ],
    ids=["seconds", "date", "the Hub's own"],
)
def test_the_wait_that_the_hub_asks_for_is_kept(hub, clock, headers):
    hub.add("owner/model", STORED / "hnet")
    asked_at = []
    hub.refuse = lambda request: asked_at.append(clock[0]) or (headers() if clock[0] < 600 else None)
    assert list(hchunk.load("owner/model").score("a").ends) == [1]
    assert asked_at[:11] == pytest.approx(range(0, 660, 60), abs=11)


def test_a_corpus_outlasts_a_limit_that_begins_at_any_request(hub, data_set, clock):
    """Each request is refused for ten minutes, with no word of how long."""
    lifted = {}

    def refuse(request):
        key = request.method, request.url.path, request.headers.get("range")
        return {} if clock[0] < lifted.setdefault(key, clock[0] + 600) else None

    hub.refuse = refuse
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hchunk.hub.MAX_WAIT_SECONDS", 10**6)
        assert read("hub:owner/set") == [text.encode() for text in TEXTS]
    assert sum(bool(part) for _, _, part in lifted) > 2


def test_a_limit_that_is_never_lifted_ends_in_an_error(hub, clock):
    hub.refuse = lambda request: {}
    with pytest.raises(HchunkError, match="owner/name: the Hub still answers 429"):
        hchunk.load_tokenizer("owner/name")
    assert 3000 < clock[0] < 5000
