import hashlib
import json
import tracemalloc
from itertools import pairwise

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError, Model
from hchunk.boundaries import export_boundaries
from hchunk.data.corpus.windows import character_starts
from tests.helpers import AWKWARD, arm_keys, prose, random_model

TEXTS = [*AWKWARD.values(), prose(1, 40).encode() + b"".join(AWKWARD.values())]
EVERYTHING = {"probabilities": True, "characters": True, "chunks": True}
mixed = st.lists(st.binary(max_size=3) | st.text(" a學🙂é", max_size=9).map(str.encode), max_size=30).map(b"".join)


def owners(text):
    """For each byte, the number of its character."""
    characters = enumerate(text.decode("utf-8", "surrogateescape"))
    return [number for number, character in characters for _ in character.encode("utf-8", "surrogateescape")]


def with_sections_of(size, monkeypatch):
    monkeypatch.setattr(export_boundaries, "SECTION_BYTES", size)


@pytest.fixture(scope="module")
def model():
    return Model(random_model(**arm_keys("C", 2)), "float32")


@pytest.fixture
def data(tmp_path):
    """Two neighbours share an id."""
    ids = [max(number, 1) for number in range(len(TEXTS))]
    pyarrow.parquet.write_table(pyarrow.table({"id": ids, "text": TEXTS}), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@given(mixed)
def test_a_byte_that_is_not_utf_8_is_a_character_of_its_own(text):
    numbers = owners(text)
    assert character_starts(text).tolist() == [numbers.index(number) for number in sorted(set(numbers))]


@pytest.mark.parametrize("shift", [None, 0, 2])
@pytest.mark.parametrize("size", [100, 2**16])
def test_slicing_a_document_at_its_starts_gives_its_chunks(model, data, tmp_path, monkeypatch, size, shift):
    with_sections_of(size, monkeypatch)
    hchunk.export_boundaries(model, data, out=tmp_path / "out.jsonl", shift=shift, **EVERYTHING)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    for line, text in zip(map(json.loads, lines), TEXTS, strict=True):
        string, numbers = text.decode("utf-8", "surrogateescape"), owners(text)
        assert (line["length"], line["character_length"]) == (len(text), len(string))
        assert line["starts"] == model.boundaries(text, shift=shift)
        assert line["starts"][1] == model.embed(text, shift=shift).spans[:, 0].tolist()
        assert line["windows"] == line["character_windows"] == [0]
        assert [at for at, p in enumerate(line["probabilities"][0]) if p > 0.5] == line["starts"][0]
        for starts, characters, chunks in zip(line["starts"], line["character_starts"], line["chunks"], strict=True):
            assert characters == sorted({numbers[at] for at in starts})
            spelled = [chunk.encode("utf-8", "surrogateescape") for chunk in chunks]
            assert spelled == [text[a:b] for a, b in pairwise([*starts, None])]
            assert shift == 0 or chunks == [string[a:b] for a, b in pairwise([*characters, None])]
    assert (len(line["character_starts"][0]) < len(line["starts"][0])) == (shift == 0)


def test_every_format_records_the_model_its_checksum_and_the_settings(run, data, tmp_path):
    model, checksum = (
        hchunk.load(run / "hnet"),
        hashlib.sha256((run / "hnet/model.safetensors").read_bytes()).hexdigest(),
    )
    for suffix in ("jsonl", "parquet", "txt", "html"):
        hchunk.export_boundaries(model, data, out=tmp_path / f"out.{suffix}", shift=2, max_bytes=500)
    expected = {"hchunk": hchunk.__version__, "model": "hnet", "checksum": checksum, "precision": "float32"}
    expected |= {"shift": 2, "reading": {"max_bytes": 500}}
    assert all(json.loads(line)["made_with"] == expected for line in (tmp_path / "out.jsonl").read_text().splitlines())
    assert json.loads(pyarrow.parquet.read_schema(tmp_path / "out.parquet").metadata[b"made_with"]) == expected
    for name in ("out.txt", "out.html"):
        assert f"hnet (SHA-256 {checksum}): precision float32, shift 2, max_bytes 500." in (tmp_path / name).read_text()

    model.module.head.weight.data += 1
    hchunk.export_boundaries(model, data, out=tmp_path / "changed.jsonl")
    assert checksum not in (tmp_path / "changed.jsonl").read_text()


def test_bad_arguments_are_refused_before_the_weights_are_hashed(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr("safetensors.torch.save", lambda *_: pytest.fail("the weights were hashed"))
    for message, arguments in {
        "needs --out": {"data": data, "format": "parquet"},
        "in.parquet": {"data": data, "out": data},
        "missing.txt": {"data": tmp_path / "missing.txt"},
    }.items():
        with pytest.raises(HchunkError, match=message):
            hchunk.export_boundaries(model, **arguments)


@pytest.mark.parametrize("name", ["out.txt", "out.parquet"])
def test_sections_change_nothing_that_is_written(model, data, tmp_path, monkeypatch, name):
    written = []
    for size in (100, 2**16):
        with_sections_of(size, monkeypatch)
        hchunk.export_boundaries(
            model, data, out=tmp_path / name, overwrite=True, **(EVERYTHING if "parquet" in name else {})
        )
        written.append((tmp_path / name).read_bytes())
    assert written[0] == written[1]


def test_parquet_opens_in_datasets_and_pandas_with_the_exact_text(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(export_boundaries, "ROW_GROUP_BYTES", 500)
    for name in ("out.parquet", "out.jsonl"):
        hchunk.export_boundaries(model, data, out=tmp_path / name, **EVERYTHING)
    assert pyarrow.parquet.ParquetFile(tmp_path / "out.parquet").num_row_groups > 2
    rows = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path / "cache")
    frame = pandas.read_parquet(tmp_path / "out.parquet")
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for row, other, line, text in zip(rows, frame.itertuples(), lines, TEXTS, strict=True):
        for key in set(line) - {"id", "chunks", "probabilities", "made_with"}:
            assert row[key] == line[key]
        assert [stage.tolist() for stage in other.starts] == line["starts"]
        if text.decode(errors="ignore").encode() == text:
            assert (row["chunks"], row["raw_chunks"]) == (line["chunks"], None)
            assert "".join(other.chunks[1]).encode() == text
        else:
            assert row["chunks"] is None
            assert b"".join(row["raw_chunks"][0]) == b"".join(other.raw_chunks[1]) == text


def test_a_document_too_long_for_parquet_is_refused(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(export_boundaries, "MAX_ROW_BYTES", 1000)
    with pytest.raises(HchunkError, match="8: this document is too long for a row of Parquet"):
        hchunk.export_boundaries(model, data, out=tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()


def test_a_longer_document_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("hchunk.data.formats.text.BLOCK", 2**12)
    monkeypatch.setattr(export_boundaries, "SPOOL_BYTES", 2**10)
    with_sections_of(2**11, monkeypatch)
    model, peaks = Model(random_model(1024, **arm_keys("C", 1, "space")), "float32"), []
    for words in (100, 8_000, 32_000):
        (tmp_path / "in.txt").write_text(prose(0, words))
        tracemalloc.start()
        hchunk.export_boundaries(model, tmp_path / "in.txt", out=tmp_path / "out.jsonl", overwrite=True, **EVERYTHING)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.25 * peaks[1]
