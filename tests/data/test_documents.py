import bz2
import gzip
import lzma

import pyarrow
import pytest

from hchunk import HchunkError
from hchunk.config import STDLIB, Reading
from hchunk.data.documents import read_documents
from hchunk.data.sources import absolute
from tests.helpers import AWKWARD

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(*sources, notices=None, **keys):
    found = read_documents(list(map(str, sources)), Reading(**keys), [] if notices is None else notices)
    return [document.text for document in found]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_text_file_is_its_exact_bytes_and_json_lines_are_their_texts(tmp_path, suffix):
    compress, text = COMPRESSORS[suffix], b"\xef\xbb\xbf" + b"".join(AWKWARD.values())
    assert read(write(tmp_path / f"a.txt{suffix}", compress(text))) == [text]
    members = compress(b'{"text": "a\\r\\n"}\n') + compress(b'{"text": "b"}')
    assert read(write(tmp_path / f"a.JSONL{suffix}", members)) == [b"a\r\n", b"b"]


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2", ".zst"])
def test_a_truncated_archive_is_an_error(tmp_path, suffix):
    packed = COMPRESSORS[suffix](b"".join(b"%d " % n for n in range(5000)))
    with pytest.raises(HchunkError, match=rf"a.txt{suffix}: cannot be decompressed"):
        read(write(tmp_path / f"a.txt{suffix}", packed[: len(packed) // 2]))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (b'\xef\xbb\xbf{"text": "a"}\r\n\r\n  \n{"Text": "b"}\r\n', [b"a", b"b"]),
        (b'{"text": "1999-12-31", "n": 1}\n{"text": "007", "n": []}', [b"1999-12-31", b"007"]),
        ('{"text": "a\u2028b\x85c"}'.encode(), ["a\u2028b\x85c".encode()]),
        (b'{"text": "x\\ud83e"}', [b"x\xed\xa0\xbe"]),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content, texts):
    assert read(write(tmp_path / "a.jsonl", content)) == texts


def test_records_without_text_are_counted(tmp_path):
    notices = []
    assert read(write(tmp_path / "a.jsonl", b'{"text": null}\n{"text": "a"}\n{"text": ""}'), notices=notices) == [b"a"]
    assert "skipped 2 of 3 documents" in notices[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a", "url": 1}', r'line 2: no field "text" \(it has: body, url\)'),
        ("a.jsonl", b'{"text": 7}', "line 1: .* not a string"),
        ("a.jsonl", b'["a"]', "line 1: not a JSON object"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1: not UTF-8"),
        ("a.txt", b"", "a.txt: is empty"),
        ("a.csv", b"text\na", "does not read .csv files"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(HchunkError, match=message):
        read(write(tmp_path / name, content))


def test_the_format_and_the_field_can_be_chosen(tmp_path):
    assert read(write(tmp_path / "a.csv", b"x,y"), format="text") == [b"x,y"]
    assert read(write(tmp_path / "a.dat", b'{"body": "b"}'), format="jsonl", field="body") == [b"b"]


def test_folders_and_globs_give_each_file_once_in_sorted_order(tmp_path):
    for name in ("b.txt", "a/z.txt", "c.md", ".git/HEAD", "x[1].txt"):
        write(tmp_path / name, name.encode())
    (tmp_path / "a/loop").symlink_to(tmp_path)
    notices = []
    assert read(tmp_path, tmp_path / "b.txt", notices=notices) == [b"a/z.txt", b"b.txt", b"c.md", b"x[1].txt"]
    assert "left out 2 " in notices[0]
    assert read(tmp_path / "*.txt") == [b"b.txt", b"x[1].txt"]
    assert read(tmp_path / "x[1].txt") == [b"x[1].txt"]
    assert read(tmp_path / "**/z.txt") == [b"a/z.txt"]
    with pytest.raises(HchunkError, match="nothing: no such file or folder"):
        read(tmp_path / "nothing")


def test_a_relative_glob_still_matches_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "odd[1]/a.txt", b"a").parent)
    sources = absolute("*.txt"), absolute("a.txt")
    monkeypatch.chdir("/")
    assert [read(source) for source in sources] == [[b"a"], [b"a"]]


def test_the_built_in_corpus_is_the_standard_library():
    with open(gzip.__file__, "rb") as ours, open(pytest.__file__, "rb") as installed:
        texts = read(STDLIB)
        assert ours.read() in texts
        assert installed.read() not in texts
