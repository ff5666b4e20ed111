"""Files whose names do not say what they hold, or that hold more than their documents."""

import gzip
import io
import json
import random
import re
import tarfile
import zipfile
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from warcio.warcwriter import BufferWARCWriter

from hchunk import HchunkError
from hchunk.config import DataConfig
from hchunk.data.corpus import store
from hchunk.data.corpus.corpus import read_corpus, with_own_splits
from hchunk.data.formats import text
from hchunk.data.streams import zstd
from tests.data.helpers import (
    COMPRESSORS,
    WRITERS,
    arrow,
    corpus_of,
    documents,
    read,
    read_with_warning,
    tar,
    write,
    write_records,
)
from tests.helpers import prose

TEXTS = [b"one\r\n\r\n", b"WARC/1.0\r\n\xff", "三".encode() * 30_000]
MEMBERS = {f"./d/{number}.txt": content for number, content in enumerate(TEXTS)}
LINES = b'{"n": 1, "text": "a", "body": "b"}\n{"n": 2, "text": "c", "body": "d"}\n'


def wet(texts, kind="conversion", **keys):
    writer = BufferWARCWriter(**{"gzip": False} | keys)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "ours"}))
    for number, content in enumerate(texts):
        headers = {"WARC-Identified-Content-Language": "xy"[number % 2]}
        record = writer.create_warc_record(f"urn:{number}", kind, io.BytesIO(content), warc_headers_dict=headers)
        writer.write_record(record)
    return writer.get_contents()


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_an_archive_gives_its_members_whatever_its_name(tmp_path, suffix):
    for name, kind in {"a.tar": tarfile.PAX_FORMAT, "a_data": tarfile.GNU_FORMAT}.items():
        packed = COMPRESSORS[suffix](tar(MEMBERS, format=kind))
        assert read_with_warning(None, write(tmp_path / f"{name}{suffix}", packed)) == TEXTS
        assert read(write(tmp_path / "no suffix", packed)) == TEXTS


def test_members_are_read_as_files_in_a_folder_are(tmp_path):
    inner = COMPRESSORS[".xz"](tar({"a.txt": b"deep", "._a.txt": b"a fork"}))
    members = {"x/part.xz": inner, "b.jsonl": LINES, "c.parquet": WRITERS["a.parquet"]([{"text": "e"}]), "z.md": b"z"}
    path, warnings = write(tmp_path / "a.tgz", gzip.compress(tar(members))), []
    found = documents(tmp_path, exclude="*.md", group="file", warnings=warnings)
    assert [document.text for document in found] == [b"deep", b"a", b"c", b"e"]
    assert (found[0].id, found[0].group) == (f"{path}/x/part.xz/a.txt", "a.tgz/x/part.xz/a.txt")
    assert [warning.rpartition("/")[2] for warning in warnings[:2]] == ["._a.txt.", "z.md."]


def test_packing_without_end_is_refused(tmp_path):
    content = b"a"
    for _ in range(4):
        content = gzip.compress(tar({"a": content}))
    with pytest.raises(HchunkError, match="over 6 times"):
        read(write(tmp_path / "a", content))


def test_an_archive_that_is_cut_or_damaged_anywhere_is_an_error(tmp_path):
    whole = tar({"a": b"a" * 600, "b": b"b" * 10}, format=tarfile.USTAR_FORMAT)
    damaged = whole[:1536] + b"?" + whole[1537:]  # The second header.
    for content in (*(whole[:end] for end in (100, 512, 700, 1536, 1600, 2050, 2560)), damaged, whole + whole):
        with pytest.raises(HchunkError, match=r"a\.tar.*cut short or damaged"):
            read(write(tmp_path / "a.tar", content))


@pytest.mark.parametrize(("name", "packed"), [("a.warc.wet.gz", True), ("a.wet", False), ("part-0", True)])
def test_wet_gives_its_payloads(tmp_path, name, packed):
    found = documents(write(tmp_path / name, wet(TEXTS, gzip=packed)), group="warc-identified-content-language")
    expected = [(f"urn:{number}", content, "xy"[number % 2]) for number, content in enumerate(TEXTS)]
    assert [(document.id, document.text, document.group) for document in found] == expected


def test_wet_that_is_cut_inside_a_record_or_is_not_text_is_an_error(tmp_path):
    first, whole = len(wet([b"one"])), wet([b"one", b"two"])
    for end in range(first + 1, len(whole) - 2, 5):
        with pytest.raises(HchunkError, match="record 3"):
            read(write(tmp_path / "a.wet", whole[:end]))
    with pytest.raises(HchunkError, match="truncated"):
        read(write(tmp_path / "a.wet.gz", wet([b"one", b"two"], gzip=True)[:-60]))
    with pytest.raises(HchunkError, match="is a metadata record"):
        read(write(tmp_path / "a.wat", wet([b"{}"], "metadata")))


@pytest.mark.parametrize(
    ("name", "content", "keys", "texts", "warning"),
    [
        ("RC_2020.zst", COMPRESSORS[".zst"](LINES), {"field": "body"}, [b"b", b"d"], None),
        ("part.00001", LINES, {}, [b"a", b"c"], None),
        ("a.txt", LINES, {"field": "body"}, [b"b", b"d"], None),
        ("a.txt", LINES, {}, [LINES], "may be JSON"),
        ("a.map", b'{"version": 3}', {}, [b'{"version": 3}'], "may be JSON"),
        ("a.gz", gzip.compress(b' [\n{"text": "a"}]'), {}, [b"a"], None),
        ("a.jsonl", gzip.compress(LINES), {}, [b"a", b"c"], None),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES)), {}, [b"a", b"c"], None),
        ("table.gz", gzip.compress(b"n,body\n1,a"), {"field": "body"}, [b"n,body\n1,a"], "field plays no part"),
        ("0000", WRITERS["a.parquet"]([{"text": "a"}]), {"encoding": "cp1252"}, [b"a"], None),
        ("0000", WRITERS["stream.arrow"]([{"text": "a"}]), {}, [b"a"], None),
        ("a.fq", b"@a x\r\nACGT\r\n+\r\n@III\r\n\r\n@b\nAC\ngt\n+b\n+@\n@I\n", {}, [b"ACGT", b"ACGT"], None),
        ("reads", b"@a\nACNNGT\n+\nIIIIII", {"fasta": {"split_at_n": 2}}, [b"AC", b"GT"], "left out 2 bases"),
        ("a.fa", b"# made by\n>a\n;b\nAC\n# c > d\nGT", {}, [b"ACGT"], None),
        ("a.faa", b";x\n>a\nMKV*", {}, [b"MKV*"], None),
        ("chr1.seq", b";x\n>a\nACGTACGT\nAC\n", {}, [b"ACGTACGTAC"], None),
        ("a.txt", b">a\nACGTACGT\n", {}, [b">a\nACGTACGT\n"], "may be FASTA"),
        ("a.fa", b">a\n1 ACGT", {}, [b"1ACGT"], "1 characters .* no bases"),
        ("notes", b"> a\nACGTACGT\nand so, on", {}, [b"> a\nACGTACGT\nand so, on"], None),
        ("a.nb", b'{\n "cells": [{"text": "a"}]}', {}, [b'{\n "cells": [{"text": "a"}]}'], None),
        ("a.log.gz", gzip.compress(b'{"level": 1} up'), {}, [b'{"level": 1} up'], None),
        ("long", b'{"text": "%s"}' % (b"a" * 70_000), {}, [b"a" * 70_000], None),
        ("g.tar", tar({"README": b"a", "g.fa.fai": b"a", "g.fa": b">a\nAC"}), {}, [b"AC"], "2 files that are about"),
        ("a.txt", b"<s>a</s><s>b</s>", {}, [b"<s>a</s><s>b</s>"], "markers"),
        ("a.csv", b"text\nHi, text\nme, ok", {}, [b"Hi, text", b"me, ok"], None),
        ("a.csv", b'messages\n"[{""content"": ""a""}]"', {"field": "messages"}, [b"a"], "1 conversations"),
        ("a.tgz", gzip.compress(b"a", mtime=0), {"format": "text"}, [gzip.compress(b"a", mtime=0)], "is compressed"),
        ("mail", b"> Is it?\nAbsolutely\n", {}, [b"> Is it?\nAbsolutely\n"], None),
        ("a.txt", b"a\n</s>\nb", {}, [b"a\n</s>\nb"], "markers, such as </s>"),
        ("a.txt", b"a<|endoftext|>b<|endoftext|>", {}, [b"a<|endoftext|>b<|endoftext|>"], "--separator"),
        ("a.py", b'f("<|endoftext|>")\n' * 2, {}, [b'f("<|endoftext|>")\n' * 2], None),
        ("a.txt", b"\xef\xbb\xbf%\r\n5%\r\n% \r\n%\r\nb\n%", {"separator": "%"}, [b"5%\r\n", b"b\n"], None),
        ("a.txt", b"a<e>b\n<e>\nc<e>\n", {"separator": "<e>"}, [b"a", b"b\n", b"c", b"\n"], None),
        ("a.txt", b"a -- b", {"separator": "--"}, [b"a -- b"], "no text file has a line"),
        ("a.txt", "a\r\n\nb\u2028c\rd".encode(), {"format": "lines"}, [b"a", "b\u2028c".encode(), b"d"], None),
        ("a.txt", "é".encode("utf-8-sig"), {"encoding": "utf-8"}, ["é".encode()], None),
        ("a.txt", "é".encode("utf-16"), {"encoding": "utf-16-le"}, ["é".encode()], None),
        ("a.txt", "ÿþ café".encode("cp1252"), {"encoding": "cp1252"}, ["ÿþ café".encode()], "as data.encoding says"),
        ("a.csv", "text\r\né".encode("utf-8-sig"), {"encoding": "utf-8"}, ["é".encode()], None),
        ("a.csv", b"text\nn,text\n1,a\n2,b", {}, [b"a", b"b"], "skipped 1 lines above"),
        ("a.csv", b"Mine;\nText;\n;\nn;text\n1;a", {}, [b"a"], "skipped 2 lines above"),
        ("a.tsv", b"text\t\ntext\tn\na\t1", {}, [b"a"], "skipped 1 lines above"),
        ("a.csv", b"text\nwell, text\nb\nc", {}, [b"well, text", b"b", b"c"], None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_read_as_what_it_holds(tmp_path, name, content, keys, texts, warning):
    assert read_with_warning(warning, write(tmp_path / name, content), **keys) == texts


def test_a_large_compressed_file_with_a_plain_name_is_not_divided(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "JOB_BYTES", 100)
    plain = write_records(tmp_path / "a.jsonl", [{"text": f"{number**9} and so on"} for number in range(300)])
    assert corpus_of(write(tmp_path / "b.jsonl", gzip.compress(plain.read_bytes()))).hash == corpus_of(plain).hash


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gz", gzip.compress(b'{"body": "a"}'), r'no field "text" \(it has: body\)'),
        ("a.fastq", b"@a\nACGT\n+\nIIII\n@b\nAC", "record 2: lacks one quality"),
        ("a.fastq", b"@a\nACGT\n+\nII", "record 1: lacks one quality"),
        ("a.fastq", b">a\nACGT", "not FASTQ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(HchunkError, match=message):
        read(write(tmp_path / name, content))


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"--", b"-"]), min_size=1, max_size=60), st.integers(1, 9))
@settings(max_examples=60)
def test_separators_are_found_across_blocks(tmp_path_factory, pieces, block):
    content, expected = b"a" + b"".join(pieces), [b""]
    for line in content.splitlines(keepends=True):
        expected[-1:] = [expected[-1], b""] if line.strip() == b"--" else [expected[-1] + line]
    path = write(tmp_path_factory.getbasetemp() / "a.txt", content)
    with mock.patch.object(text, "BLOCK", block):
        assert read(path, separator="--") == list(filter(None, expected))
        assert read(path, format="lines") == list(filter(None, content.splitlines()))


def test_a_file_that_is_not_text_is_left_out_or_named(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(9))
    with zipfile.ZipFile(tmp_path / "sheet.ods", "w") as file:
        file.writestr("a", "b")
    with pytest.raises(HchunkError, match=r"is not text: .*ids\.npy \(token ids or other numbers\).*data\.format=text"):
        read(tmp_path / "ids.npy")
    write(tmp_path / "a.txt", b"a")
    assert read_with_warning(r"left out 2 files that are not text: .*ids\.npy .*sheet\.ods", tmp_path) == [b"a"]
    assert len(read_with_warning("2 files were taken byte for byte", tmp_path, format="text")) == 3
    for content in (random.Random(0).randbytes(2000), b"\0".join([b"a word"] * 300)):
        assert read_with_warning("do not look like text", write(tmp_path / "noise", content)) == [content]


def token_ids(vocabulary, dtype, count=3000):
    return (np.random.default_rng(0).zipf(1.1, count) % vocabulary).astype(dtype).tobytes()


@pytest.mark.parametrize("name", ["train.bin", "shard_0001", "part-0.dat.gz"])
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(4, "<u2"), (65, "<u2"), (50257, "<u2"), (32000, ">u2"), (200_000, "<u4"), (50257, "<i8")]
)
def test_token_ids_of_any_width_are_refused_whatever_their_name(tmp_path, name, vocabulary, dtype):
    ids = token_ids(vocabulary, dtype)
    path = write(tmp_path / name, gzip.compress(ids) if name.endswith(".gz") else ids)
    with pytest.raises(HchunkError, match="token ids"):
        read(path)
    assert read(path, format="text") == [ids]


@pytest.mark.parametrize(
    "content", [token_ids(65, "u1"), b"464 2068 7586\n21831 18045\n", "letters".encode("utf-16-le") * 9]
)
def test_ids_that_only_their_name_gives_away_are_refused(tmp_path, content):
    with pytest.raises(HchunkError, match="token ids"):
        read(write(tmp_path / "train.ids", content))


def test_text_is_not_taken_for_token_ids(tmp_path):
    text = "Some words, 一些文字.\n" * 99
    assert read(write(tmp_path / "wiki.train.tokens", text.encode())) == [text.encode()]
    for encoding in ("utf-16", "utf-16-be", "utf-32-le"):
        assert read(write(tmp_path / "a.dat", text.encode(encoding)), encoding=encoding) == [text.encode()]


@pytest.mark.parametrize("shards", [["train.bin", "val.bin"], ["shard_0.npy", "shard_1.npy"]])
def test_a_folder_of_token_ids_gives_the_text_beside_them_or_is_refused(tmp_path, shards):
    for name in shards:
        write(tmp_path / name, token_ids(500, "<u2"))
    for name in ("prepare.py", "readme.md", "merges.txt", "tokenizer.json", "meta.pkl", "prepare.log"):
        write(tmp_path / name, b"not the corpus")
    with pytest.raises(HchunkError, match="token ids"):
        read(tmp_path)
    (tmp_path / "prepare.log").unlink()
    write(tmp_path / "input.txt", text := prose(0, 900).encode())
    corpus = read_corpus(with_own_splits(DataConfig(train=str(tmp_path))), 64)
    assert corpus.train.total_bytes + corpus.validation.total_bytes == len(text)
    assert re.search(rf"left out 2 files that are not text: \S*{shards[0]} \(token ids", " ".join(corpus.warnings))


@pytest.mark.parametrize("name", ["msa.a3m", "msa.a2m", "msa.afa", "db_a3m.ffdata"])
def test_alignments_are_read_as_sequences_with_the_nul_after_each(tmp_path, name):
    rows = [b"--MKTAYIAKQRqisFVKSHFSRQ-", b"MKTAYIAKQRQISFVKSHFSRQ", b"GSHMLEDPVDAFQEG..KLLA"]
    entries = b"#22\t1\n>101\n%s\n>ss_conf\n9876\n>hit\t55\t0.4\n%s\n\0>102\n%s\0" % tuple(rows)
    assert read_with_warning(None, write(tmp_path / name, entries)) == [row.upper() for row in rows]
    write(tmp_path / "db_a3m.ffindex", b"101\t0\t60\n")
    assert len(read(tmp_path)) == len(rows)


def test_zstd_with_a_long_window_and_frames_to_skip_is_read_and_a_cut_anywhere_is_an_error(tmp_path):
    packer = zstd.ZstdCompressor(level=1)
    frame = bytearray(packer.compress(LINES) + packer.flush())
    frame[5] = (31 - 10) << 3  # The window's size, as `zstd --long=31` gives it for a pipe.
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(frame)
    skipped = b"\x50\x2a\x4d\x18\x01\0\0\0x"
    assert read(write(tmp_path / "a.zst", skipped + frame + frame)) == [b"a", b"c"] * 2
    for end in range(1, len(frame), 3):
        with pytest.raises(HchunkError, match="truncated"):
            read(write(tmp_path / "a.zst", frame + frame[:end]))


def test_every_empty_shard_is_named(tmp_path):
    empty = {f"b.jsonl{suffix}": b"" for suffix in COMPRESSORS}
    empty |= {"c.parquet": b"", "d.jsonl.gz": gzip.compress(b""), "e.csv": b"n,text\n", "f.txt": b""}
    for name, content in (empty | {"a.jsonl": LINES}).items():
        write(tmp_path / name, content)
    assert read_with_warning("9 files are empty.*" + ".*".join(map(re.escape, sorted(empty))), tmp_path) == [b"a", b"c"]


def test_an_arrow_stream_that_is_cut_between_batches_gets_a_warning(tmp_path):
    content = arrow([{"text": "a"}] * 3, pyarrow.ipc.new_stream)
    last_batch = content.rindex(b"\xff\xff\xff\xff", 0, -8)
    path = write(tmp_path / "a.arrow", content[:last_batch])
    assert read_with_warning("may be cut short: .*a.arrow", path) == [b"a"] * 2


def test_an_arrow_file_with_a_damaged_offset_is_an_error(tmp_path):
    content = WRITERS["stream.arrow"]([{"text": "abc"}] * 3)
    offsets, damaged = (np.array(ends, "<i4").tobytes() for ends in ([0, 3, 6], [0, 2**30, 6]))
    with pytest.raises(HchunkError, match=r'the column "text" .* cannot be read'):
        read(write(tmp_path / "a.arrow", content.replace(offsets, damaged)))


CHAT = [{"role": "user", "content": "Hi\n"}, {"role": "tool", "content": None}, {"role": "assistant", "content": "Yo"}]
PARTS = [{"content": [{"text": "Hi"}, {"type": "image"}, {"text": "\n"}]}, {"content": [{"text": "Yo"}]}]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": CHAT}, "text"),
        ({"chosen": CHAT}, "chosen"),
        ({"messages": PARTS}, "messages"),
        ({"conversations": [{"from": "human", "value": "Hi\n"}, {"from": "gpt", "value": "Yo"}]}, "text"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_conversation_is_what_its_turns_say(tmp_path, name, record, field):
    path = write(tmp_path / name, WRITERS[name]([record]))
    assert read_with_warning("read 1 conversations", path, field=field) == [b"Hi\n\n\nYo"]


def test_a_text_wins_over_a_conversation_and_other_lists_are_refused(tmp_path):
    assert read(write_records(tmp_path / "a.jsonl", [{"messages": CHAT, "text": "a"}])) == [b"a"]
    with pytest.raises(HchunkError, match="type list, not a string"):
        read(write(tmp_path / "a.jsonl", json.dumps({"text": [{"start": 1}]}).encode()))
