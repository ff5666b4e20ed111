import gzip
import io
import sys

import pytest

from hchunk import HchunkError
from hchunk.data.cache import Cache
from hchunk.data.sources.find import absolute
from tests.data.helpers import COMPRESSORS, documents, read, write
from tests.helpers import AWKWARD

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_text_file_is_its_exact_bytes_and_json_lines_are_their_texts(tmp_path, suffix):
    compress, text = COMPRESSORS[suffix], b"\xef\xbb\xbf" + b"".join(AWKWARD.values())
    assert read(write(tmp_path / f"a.txt{suffix}", compress(text))) == [text]
    members = compress(b'{"text": "a\\r\\n"}\n') + compress(b'{"text": "b"}')
    assert read(write(tmp_path / f"a.JSONL{suffix}", members)) == [b"a\r\n", b"b"]


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2", ".zst"])
def test_a_truncated_archive_is_an_error(tmp_path, suffix):
    packed = COMPRESSORS[suffix](b"".join(b"%d " % n for n in range(5000)))
    with pytest.raises(HchunkError, match=rf"a.txt{suffix}: cannot be decompressed: it is truncated"):
        read(write(tmp_path / f"a.txt{suffix}", packed[: len(packed) // 2]))


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2"])
def test_a_later_stream_is_read_past_padding_and_is_an_error_if_damaged(tmp_path, suffix):
    texts, path = [b"a" * 3_000_000, b"", b"b"], tmp_path / f"a.txt{suffix}"
    first, empty, last = map(COMPRESSORS[suffix], texts)
    assert read(write(path, first + bytes(20_000) + empty + last + bytes(4))) == [b"".join(texts)]
    with pytest.raises(HchunkError, match="truncated or damaged"):
        read(write(path, last + b"?" + last[1:]))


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
    warnings = []
    assert read(write(tmp_path / "a.jsonl", b'{"text": null}\n{"text": "a"}\n{"text": ""}'), warnings=warnings) == [
        b"a"
    ]
    assert "skipped 2 of 3 documents" in warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a", "url": 1}', r'line 2: no field "text" \(it has: body, url\)'),
        ("a.jsonl", b'{"text": 7}', "line 1: .* not a string"),
        ("a.jsonl", b'["a"]', "line 1: not a JSON object"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "a.jsonl: is not UTF-8 text. Set data.encoding"),
        ("a.txt", b"", "a.txt: is empty"),
        ("a.zip", b"PK", "does not read .zip files"),
        ("a.jsonl", b'{"text": "\xe9"}', "line 1: not UTF-8. .* data.encoding"),
        ("a.txt", "some text".encode("utf-16"), "a.txt: is not UTF-8 text. Set data.encoding"),
        ("a.txt", "學而".encode("utf-16"), "data.encoding"),
        ("a.txt", "без метки, ".encode("utf-16-le") * 30, "data.encoding"),
        ("a.txt", "no byte-order mark".encode("utf-16-be"), "data.encoding"),
        ("a.txt", "wider".encode("utf-32"), "data.encoding"),
        ("a.txt", "wider".encode("utf-32-be"), "data.encoding"),
        ("a.csv.gz", gzip.compress("text\na".encode("utf-16"), mtime=0), "a.csv.gz: is not UTF-8"),
        *((name, POINTER, f"{name}: is a Git LFS pointer") for name in ("a.txt", "a.parquet", "a.jsonl.zst")),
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
    warnings = []
    assert read(tmp_path, tmp_path / "b.txt", warnings=warnings) == [b"a/z.txt", b"b.txt", b"c.md", b"x[1].txt"]
    assert "left out 2 " in warnings[0]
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
        texts = read("builtin:python")
        assert ours.read() in texts
        assert installed.read() not in texts


@pytest.mark.parametrize("name", [name for name in AWKWARD if name != "fe-ff"])  # That one starts as UTF-16 does.
def test_any_bytes_are_text(tmp_path, name):
    warnings = []
    assert read(write(tmp_path / "a.txt", AWKWARD[name]), warnings=warnings) == [AWKWARD[name]]
    assert ["do not look like text" in warning for warning in warnings] == [True] * (name == "nul")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252", "gb18030"])
def test_a_named_encoding_becomes_utf8_with_its_line_ends(tmp_path, encoding):
    text = "café\r\n" * 30_000
    assert read(write(tmp_path / "a.txt", text.encode(encoding)), encoding=encoding) == [text.encode()]
    table = write(tmp_path / "a.csv.gz", gzip.compress("id;text\n1;é".encode(encoding)))
    assert read(table, encoding=encoding) == ["é".encode()]


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ("cp1252", "ascii"),
        ("utf-8-sig", "utf-16"),
        ("utf-8-sig", "cp1252"),
        ("utf-16", "cp1252"),
        ("utf-16-be", "cp1252"),
        ("utf-16", "utf-16-be"),
    ],
)
def test_a_wrong_encoding_is_an_error(tmp_path, written, given):
    with pytest.raises(HchunkError, match=rf"a\.txt: .*not {given} .*data\.encoding"):
        read(write(tmp_path / "a.txt", "a cup of café".encode(written)), encoding=given)


def test_the_format_text_takes_suspect_files_as_they_are_and_says_so(tmp_path):
    contents, warnings = ["wide".encode("utf-16"), POINTER, gzip.compress(b"packed")], []
    for number, content in enumerate(contents):
        write(tmp_path / f"{number}.txt", content)
    assert read(tmp_path, format="text", warnings=warnings) == contents
    assert "2 files were taken byte for byte" in warnings[0]
    assert "2.txt is compressed" in warnings[1]


REPOSITORY = ["README.md", "build/a.py", "data.csv", "src/a.py", "src/a.min.js", "src/build/b.py", "x.json"]


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("*.min.js", ["src/a.min.js"]),
        ("build", ["build/a.py", "src/build/b.py"]),
        ("**/build/**", ["build/a.py", "src/build/b.py"]),
        ("src/*.py", ["src/a.py"]),
        ("./src/**/*.py", ["src/a.py", "src/build/b.py"]),
        (["src/build/", "*.md"], ["README.md", "src/build/b.py"]),
        ("repo/build/*", ["build/a.py"]),
        ("{root}/x.json", ["x.json"]),
        ("repo", []),
    ],
)
def test_a_repository_is_read_as_text_less_what_is_excluded(tmp_path, exclude, left_out):
    root, warnings = tmp_path / "build/repo", []
    for name in REPOSITORY:
        write(root / name, name.encode())
    exclude = exclude.format(root=root) if isinstance(exclude, str) else exclude
    for source in (root, root / "**"):
        found = read(source, format="text", exclude=exclude, warnings=warnings)
        assert found == sorted(name.encode() for name in REPOSITORY if name not in left_out)
    expected = f"left out {len(left_out)} files" if left_out else "matches no file"
    assert [expected in warning for warning in warnings] == [True] * 2


ODD_NAMES = ["!a", "#a", "^", "a", "a ", "a\n/b", "a\\b", "[a", "tests", "test/a", "test_", "学/x/y"]


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        *((name, [name]) for name in ["!a", "#a"]),
        (r"\[a", ["[a"]),
        ("a", ["a", "test/a"]),
        ("a/", ["a", "test/a"]),
        ("test[_s]", ["tests", "test_"]),
        ("学/*", ["学/x/y"]),
    ],
)
def test_a_glob_matches_odd_names(tmp_path, exclude, left_out):
    for name in ODD_NAMES:
        write(tmp_path / name, name.encode())
    assert set(read(tmp_path, exclude=exclude)) == {name.encode() for name in ODD_NAMES if name not in left_out}


def test_an_invalid_glob_is_named(tmp_path):
    with pytest.raises(HchunkError, match=r'data.exclude: "\[z-a\]" is not a valid glob'):
        read(write(tmp_path / "a.txt", b"a").parent, exclude="[z-a]")


@pytest.fixture
def languages(tmp_path, monkeypatch):
    for name in ("en/test.txt", "en/train.txt", "de/test.txt", "de/train.txt"):
        write(tmp_path / "x/corpus" / name, name.encode())
    monkeypatch.chdir(tmp_path / "x")
    return ["corpus/de", "corpus/en"]


@pytest.mark.parametrize("exclude", ["corpus/*/test.txt", "corpus/**/test.txt", "../x/corpus/??/test.txt"])
def test_a_glob_may_start_with_the_sources_path_in_any_spelling(languages, exclude):
    for sources in (languages, ["../x/corpus"]):
        assert read(*sources, exclude=exclude) == [b"de/train.txt", b"en/train.txt"]


def test_files_and_folders_of_different_sources_are_different_groups(languages):
    assert [document.group for document in documents(*languages, group="folder")] == ["de", "en"]
    assert all(document.group == document.text.decode() for document in documents(*languages, group="file"))


@pytest.mark.parametrize("cache", [".", "corpus", "corpus/de"])
def test_of_the_caches_folder_only_its_entries_are_left_out(languages, monkeypatch, cache):
    expected = read("corpus")
    monkeypatch.setenv("HCHUNK_CACHE", cache)
    Cache.shared().get("text", 1, lambda folder: {"size": (folder / "text").write_text("old")})
    assert read("corpus") == expected


def test_max_bytes_stops_between_characters_and_reads_no_further(tmp_path):
    path, warnings = write(tmp_path / "a.jsonl", '{"text": "abc"}\n{"text": "déf"}\nbroken'.encode()), []
    assert read(path, max_bytes=5, warnings=warnings) == [b"abc", b"d"]
    assert warnings == [f"{path}: read the first 4 bytes of text, as data.max_bytes asks, and left the rest."]
    assert read(path, max_bytes=3) == [b"abc"]


def test_a_dash_is_standard_input(monkeypatch):
    for content, keys, texts in [(b"a\r\n\xff", {}, [b"a\r\n\xff"]), (b"text\na\nb", {"format": "csv"}, [b"a", b"b"])]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert read("-", **keys) == texts


def test_a_group_is_a_field_or_the_file_or_its_folder(tmp_path):
    lines = b'{"text": "a", "meta": {"Lang": "de"}}\n{"text": "b", "meta": {"lang": 7}}\n{"text": "c", "meta": null}'
    path, warnings = write(tmp_path / "one/deep/a.jsonl", lines), []
    write(tmp_path / "b.txt", b"d")
    assert [document.group for document in documents(path, group="meta.lang", warnings=warnings)] == [
        "de",
        "7",
        "(none)",
    ]
    assert "1 documents have no group" in warnings[0]
    assert [document.group for document in documents(tmp_path, group="folder")] == [".", "one", "one", "one"]
    assert {document.group for document in documents(tmp_path / "**/*.*", group="file")} == {
        "b.txt",
        "one/deep/a.jsonl",
    }
    with pytest.raises(HchunkError, match=r'no field "language" to group by .*\(it has: text, meta\)'):
        read(path, group="language")


def test_a_glob_ends_in_a_folder_with_several_link_loops(tmp_path):
    for name in ("a/x.txt", "b/y.txt", "b/z.md"):
        write(tmp_path / name, name.encode())
    for name in ("a/up", "b/up", "here"):
        (tmp_path / name).symlink_to(tmp_path)
    assert read(tmp_path / "**/*.txt") == [b"a/x.txt", b"b/y.txt"]


def test_what_is_excluded_from_one_source_can_be_named_as_another(tmp_path):
    for name in ("a.txt", "b.txt", "held/c.txt"):
        write(tmp_path / name, name.encode())
    found = read(tmp_path, tmp_path / "held", tmp_path / "b.txt", exclude=["b.txt", f"{tmp_path}/held/*"])
    assert found == [b"a.txt", b"held/c.txt", b"b.txt"]
