import json
import os
import subprocess
import sys
import time

import pytest

import hchunk
from hchunk.cli import main
from hchunk.config import Reading
from hchunk.data import cache as cache_module
from hchunk.data import pruning
from hchunk.data.arguments import as_sources
from hchunk.data.cache import Cache
from tests.data.helpers import write

USER = """
from hchunk.data.cache import Cache
print(Cache.shared().find("ids", 5).folder.name, flush=True)
input()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Three entries of 10 kB that were last used 1, 5 and 9 days ago, by a process that has ended."""
    cache = Cache(tmp_path / "cache")
    cache.root.mkdir()
    for days in (1, 5, 9):
        entry = cache.get("ids", days, lambda at: {"size": (at / "ids").write_bytes(bytes(10_000))}, f"{days} days")
        for path in (entry.folder, *entry.folder.iterdir()):
            os.utime(path, (time.time() - days * 86_400,) * 2)
    monkeypatch.setenv("HCHUNK_CACHE", str(cache.root))
    return cache


def sources(entries):
    return sorted(entry.source for entry in entries)


def test_the_list_has_every_byte_and_pruning_leaves_only_the_users_own_files(cache, capsys):
    write(cache.root / f"text-{'0' * 32}.{'1' * 32}.partial/text", bytes(500))
    on_disk = sum(file.stat().st_size for file in cache.root.glob("*/*"))
    own = {write(cache.root / name, b"mine") for name in ("notes.txt", "text-book", "ids-1/a")}
    with pytest.raises(SystemExit, match="0"):
        main(["cache", "--json"])
    assert sum(entry["bytes"] for entry in json.loads(capsys.readouterr().out)["entries"]) == on_disk
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "--older-than", "3"])
    with pytest.raises(SystemExit, match="0"):
        main(["cache", "--prune"])
    assert f"Removed {on_disk / 1000:.1f} kB in 4 entries." in capsys.readouterr().out
    assert {file for file in cache.root.rglob("*") if file.is_file()} == own


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"older_than": 6}, ["1 days", "5 days"]),
        ({"keep_bytes": 15_000}, ["1 days"]),
        ({"keep_bytes": 15_000, "older_than": 6}, ["1 days", "5 days"]),
    ],
)
def test_what_was_used_longest_ago_goes_first(cache, limits, left):
    assert sources(hchunk.prune_cache(**limits).entries) == left


def test_a_live_process_keeps_its_entries_and_a_killed_one_does_not(cache):
    with subprocess.Popen([sys.executable, "-c", USER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        name = user.stdout.readline().decode().strip()
        assert [(entry.name, entry.in_use) for entry in hchunk.prune_cache().entries] == [(name, True)]
        user.kill()
    assert sources(hchunk.prune_cache(older_than=0.5).entries) == ["5 days"]
    assert hchunk.prune_cache().entries == list(cache.root.iterdir()) == []


def test_an_entry_that_is_found_after_the_listing_is_spared(cache, monkeypatch):
    remove = pruning._remove
    monkeypatch.setattr(pruning, "_remove", lambda *given: cache.find("ids", 9) and remove(*given))
    assert sources(hchunk.prune_cache().removed) == ["1 days", "5 days"]
    assert cache.find("ids", 9)


def test_texts_from_python_go_only_when_that_is_asked_for(cache):
    (path,) = as_sources(["one\n", "two\n"], Reading(), "data")
    assert [entry.kind for entry in hchunk.prune_cache(texts=True).entries] == ["texts"]
    cache_module._pin_lists[cache.root, os.getpid()].drop()
    loose = write(cache.root / f"texts-{'0' * 32}.arrow", b"with no folder")
    assert hchunk.prune_cache().removed == []
    hchunk.prune_cache(texts=True)
    assert (os.path.exists(path), loose.exists()) == (False, False)
