import sysconfig
from pathlib import Path

import pytest

from hchunk.config import DataConfig
from hchunk.data.corpus.corpus import read_split
from hchunk.data.corpus.store import find_ids
from tests.data.helpers import corpus_of, write
from tests.helpers import prose

PYTHON = "builtin:python"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A small standard library. Like Debian's, it has an empty file and a link."""
    root, get_path = tmp_path / "lib", sysconfig.get_path
    for seed in range(240):
        write(root / f"m{seed}.py", prose(seed, 60).encode())
    write(root / "__init__.py", b"")
    (root / "z.py").symlink_to("m0.py")
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, **keys: root if name == "stdlib" else get_path(name, **keys)
    )
    return root


def test_this_pythons_library_has_enough_held_out_text_that_was_not_trained_on():
    corpus = corpus_of(PYTHON, 4096)
    assert corpus.unseen["validation"].windows.total_bytes > 0.8 * corpus.validation.total_bytes
    assert len(corpus.validation.documents) >= 10


def test_the_library_is_split_as_any_folder_is_but_with_no_warnings(library):
    corpus = corpus_of(PYTHON)
    assert (corpus.hash, corpus.warnings) == (corpus_of(str(library)).hash, [])


def test_a_stored_run_finds_the_same_splits_and_their_ids(library):
    corpus, data = corpus_of(PYTHON), DataConfig(train=PYTHON)
    held_out, train = (read_split(data, split, 64) for split in ("validation", "train"))
    assert (held_out.hash, train.hash) == (corpus.validation.hash, corpus.train.hash)
    ids = find_ids(held_out.documents, data.sources("train"), [])
    assert [Path(name).read_bytes()[offset:] for name, offset in ids] == list(held_out.documents)
