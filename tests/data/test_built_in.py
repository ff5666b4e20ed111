import random
import sysconfig
from itertools import groupby

import pytest

from hchunk.config.data import PYTHON, STDLIB, DataConfig
from hchunk.data.corpus.corpus import read_split
from hchunk.data.corpus.store import find_ids
from tests.data.helpers import corpus_of, write, write_records

# Of 64 bytes and more, so that some are found only at some offsets; and one that is too short to count.
SHARED = [random.Random(size).randbytes(size).hex()[:size].encode() for size in (40, 64, 65, 70, 200)]


def text_of(seed):
    rng = random.Random(seed)
    parts = [rng.choice([*SHARED, *[rng.randbytes(rng.randrange(1, 60)).hex().encode()] * 5]) for _ in range(6)]
    return b"".join([*parts[:3], b"<%d>" % seed, *parts[3:]])


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A small standard library, whose files share passages. Like Debian's, it has an empty file and a link."""
    root, get_path = tmp_path / "lib", sysconfig.get_path
    for seed in range(240):
        write(root / f"m{seed}.py", text_of(seed))
    write(root / "__init__.py", b"")
    (root / "z.py").symlink_to("m0.py")
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, **keys: root if name == "stdlib" else get_path(name, **keys)
    )
    return root


def as_first_read(train, **keys):
    return corpus_of(train, rules=1, **keys)


def plain_cut(texts, held_out):
    passages = {text[at : at + 64] for text in held_out for at in range(len(text) - 63)}
    for text in texts:
        cut = {at + step for at in range(len(text)) if text[at : at + 64] in passages for step in range(64)}
        for is_cut, offsets in groupby(range(len(text)), cut.__contains__):
            if not is_cut:
                yield bytes(text[at] for at in offsets)


def test_this_pythons_library_has_enough_held_out_text_that_was_not_trained_on():
    corpus = corpus_of(PYTHON, 4096)
    assert corpus.unseen["validation"].windows.total_bytes > 0.8 * corpus.validation.total_bytes
    assert len(corpus.validation.documents) >= 10


def test_a_stored_run_has_every_held_out_passage_cut_out_of_its_training_text_and_nothing_else(library):
    whole, cut = as_first_read(STDLIB), as_first_read(PYTHON)
    held_out = list(whole.validation.documents)
    assert list(cut.validation.documents) == held_out
    assert list(cut.train.documents) == list(plain_cut(whole.train.documents, held_out))


def test_the_library_is_split_as_any_folder_is(library):
    as_first_read(PYTHON)  # They share their text in the cache.
    assert corpus_of(STDLIB).hash == corpus_of(PYTHON).hash == corpus_of(str(library)).hash


def test_a_stored_run_finds_the_same_splits_and_their_ids(library):
    corpus, data = as_first_read(PYTHON), DataConfig(train=PYTHON, rules=1)
    held_out, train = (read_split(data, split, 64, []) for split in ("validation", "train"))
    assert (held_out.hash, train.hash) == (corpus.validation.hash, corpus.train.hash)
    ids = find_ids(held_out.documents, data.sources("train"), [])
    assert [(library / name).read_bytes()[offset:] for name, offset in ids] == list(held_out.documents)


def test_the_other_sources_of_a_mixture_are_not_cut(library, tmp_path):
    first, last = (
        str(write_records(tmp_path / f"{low}.jsonl", [{"text": text_of(low + at).decode()} for at in range(20)]))
        for low in (1000, 2000)
    )
    whole, cut = (as_first_read([first, name, last]) for name in (STDLIB, PYTHON))
    expected = [list(whole.train.documents.of_source(number)) for number in range(3)]
    expected[1] = list(plain_cut(expected[1], list(whole.validation.documents)))
    assert [list(cut.train.documents.of_source(number)) for number in range(3)] == expected
