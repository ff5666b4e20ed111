import csv
import json
import re
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hchunk import HchunkError
from hchunk.data.formats import fasta, records
from tests.data.helpers import COMPRESSORS, WRITERS, documents, read, table, write

TEXTS = ["1999-12-31", "NA", "007", 'a "b",\tc; d\r\n\n e ', "\u2028\x85學\0", "long " * 40_000]
RECORDS = [{"id": f"d{n}", "other": n, "Text": text, "lang": "xy"[n % 2]} for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_in_every_compression_gives_the_same_documents(tmp_path, name):
    expected = [(record["id"], record["Text"].encode(), record["lang"]) for record in RECORDS]
    for suffix, compress in COMPRESSORS.items():
        warnings = []
        found = documents(
            write(tmp_path / f"{name}{suffix}", compress(WRITERS[name](RECORDS))), group="lang", warnings=warnings
        )
        assert ([(document.id, document.text, document.group) for document in found], warnings) == (expected, [])


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_counts_records_without_text_and_lists_its_fields(tmp_path, name):
    rows, warnings = [{"n": 1, "body": text} for text in ("kept", None, "")], []
    path = write(tmp_path / name, WRITERS[name](rows))
    assert read(path, field="body", warnings=warnings) == [b"kept"]
    assert warnings == [f"{path}: skipped 2 of 3 documents, which had no text."]
    with pytest.raises(HchunkError, match=r'no field "text" \(it has: n, body\)'):
        read(path)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_an_error(tmp_path, name):
    content = WRITERS[name]([{"n": n, "text": 'a "b", c' * 99} for n in range(5)])
    with pytest.raises(HchunkError, match=name):
        read(write(tmp_path / name, content[:-303]))


@pytest.mark.parametrize(
    ("name", "content", "texts", "expected"),
    [
        ("a.csv", b"text\nNA\nnull\n\nTRUE\n1.50", ["NA", "null", "TRUE", "1.50"], None),
        ("a.csv", b'text\na, b\n"c; d"\ntext', ["a, b", "c; d", "text"], None),
        ("a.csv", b'\r\n n ; TEXT \r\n1;"a;\nb"\r\n\r\n;\r\n2;c,d', ["a;\nb", "c,d"], "skipped 1 of 3"),
        ("a.csv", b"n,text\r1,a\r2,b,\r", ["a", "b"], None),
        ("a.csv", b'"n", "text"\n1, a\n2, " b, c"', ["a", " b, c"], None),
        ("a.csv", b"n,text\n1, a", [" a"], None),
        ("a.csv", b"sep=,\ntext\na", ["a"], None),
        ("a.csv", b"sep=;\nn;text\n1;a", ["a"], None),
        ("a.csv", b"My export,\n\nn,text\n1,a", ["a"], "skipped 1 lines above"),
        ("a.csv", b"n,text\n1,a\nn,text\n2,b", ["a", "b"], "repeat their table's header"),
        ("a.csv", b"text,n\na\nb,2", ["a", "b"], "1 rows have fewer cells"),
        ("a.tsv", b'n\ttext\n1\tsay "x"\n2\t5" long\n', ['say "x"', '5" long'], None),
        ("a.tsv", b'n\ttext\n1\t"if a:\n\tb"\n', ["if a:\n\tb"], None),
        ("a.tsv", b'n\ttext\n1\t"a\n2\tb"\n3\t"c""d"\n4\t"e\nf"', ["a\n2\tb", 'c"d', "e\nf"], "could each be a row"),
        ("a.tsv", b'text\n"a\nb"\n', ["a\nb"], "could each be a row"),
        ("a.tsv", b'\xef\xbb\xbf"n"\t"text"\n1\t"a"\n' * 2, ["a", "a"], "repeat their table's header"),
        ("a.csv", b"\xef\xbb\xbftext\na\n" * 2, ["a", "a"], "repeat their table's header"),
        ("a.csv", b'text,"my\nid"\na,1', ["a"], None),
        ("a.csv", b'"my\nid";text\n1;a', ["a"], None),
        ("a.json", b' ["a", "b"]\n[] [{"text": "c"}]', ["a", "b", "c"], None),
        ("a.jsonl", b'{"text": "a", "m": 1}\n{"m": {"k": []}, "text": "b", "more": true}', ["a", "b"], None),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, texts, expected):
    warnings = []
    assert read(write(tmp_path / name, content), warnings=warnings) == [text.encode() for text in texts]
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'n,text\n1,"a\nb"\n2,c, d', "line 4: has 3 cells, and the header 2"),
        ("a.csv", b"n,kind,body\n1,text,a", r"it has: n, kind, body\)"),
        ("a.csv", b"review\nGood, but long\nbad\n", r"it has: review\)"),
        ("a.csv", b"My export\n\ntext\na\n", "line 3: .* one column, the header must come first"),
        ("a.csv", b"My export\nn,body\n1,a\n", r"it has: n, body\)"),
        ("a.csv", b'text,"n\na,1\n', "line 1: a quoted name in the header does not end"),
        ("a.tsv", b'n\ttext\n1\ta\n2\t"b\nc', "line 3: a quoted cell does not end"),
        ("a.csv", b"n,text\n1,caf\xe9", r"not UTF-8 .* data\.encoding"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"}', "ends inside an array"),
        ("a.json", b'[{"text": "a"}, {"text": ["b"]}]', "record 2: .* type list, not a string"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.parquet", WRITERS["a.parquet"]([{"text": 7}]), "row 1: .* type int, not a string"),
        ("a.arrow", b"text", "a.arrow: .* not Arrow"),
        ("a.fa", b"ACGT\n>one\nA", "not FASTA"),
        ("a.fa", b">one\nAC>two\nGT", "needs a line of its own"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(HchunkError, match=message):
        read(write(tmp_path / name, content))


@given(
    st.lists(st.text('ab "\t\n', min_size=1), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@settings(max_examples=40)
def test_a_table_with_tabs_gives_back_what_a_quoting_writer_wrote(tmp_path_factory, texts, quoting):
    content = table([{"n": n, "text": text, "m": n} for n, text in enumerate(texts)], delimiter="\t", quoting=quoting)
    assert read(write(tmp_path_factory.getbasetemp() / "a.tsv", content)) == [text.encode() for text in texts]


def test_an_id_in_json_is_spelt_exactly(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"ID": 7, "text": "a"}\n{"id": 8, "text": "b"}')
    assert [document.id for document in documents(path)] == [str(path), 8]
    assert documents(write(tmp_path / "a.csv", b"ID,text\n7,a"))[0].id == "7"


@pytest.mark.parametrize(
    ("name", "writer"), [("a.parquet", pyarrow.parquet.ParquetWriter), ("a.arrow", pyarrow.ipc.new_file)]
)
def test_the_first_of_two_columns_wins_and_one_that_cannot_be_read_is_named(tmp_path, name, writer):
    def saved(names, *columns):
        content = pyarrow.table(list(columns), names=names)
        with writer(tmp_path / name, content.schema) as out:
            out.write_table(content)
        return tmp_path / name

    assert read(saved(["text", "text"], ["a"], ["b"])) == [b"a"]
    with pytest.raises(HchunkError, match='the column "id" holds a timestamp'):
        read(saved(["text", "id"], ["a"], pyarrow.array([2**62], pyarrow.timestamp("ms"))))


def test_columns_may_be_binary_encoded_or_nested(tmp_path):
    columns = {"raw": [b"\xff\0"], "coded": pyarrow.array(["b"]).dictionary_encode(), "meta": [{"text": "c"}]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert [read(tmp_path, field=field) for field in ("raw", "coded", "meta.text")] == [[b"\xff\0"], [b"b"], [b"c"]]


@given(st.lists(st.text('a"\\]é🙂\n', min_size=1), min_size=1), st.sampled_from([None, 1]))
@settings(max_examples=25)
def test_a_json_array_may_be_cut_into_blocks_anywhere(tmp_path_factory, texts, indent):
    content = json.dumps([{"n": -1.5e-7, "text": text, "ok": False} for text in texts], indent=indent)
    with mock.patch.object(records, "BLOCK", 3):
        assert read(write(tmp_path_factory.getbasetemp() / "a.json", content.encode())) == [t.encode() for t in texts]


def test_fasta_gives_its_letters_under_their_names(tmp_path):
    path = write(tmp_path / "a.fa", b"\xef\xbb\xbf; about\r\n>chr1 a > b\r\nACgt\r\n\r\nNNnA N\r\n>empty\r>chr2\nTT")
    warnings = []
    found = [
        (document.id, document.text, document.group)
        for document in documents(path, group="chromosome", fasta={"upper": False}, warnings=warnings)
    ]
    assert found == [("chr1", b"ACgtNNnAN", "chr1"), ("chr2", b"TT", "chr2")]
    found = documents(path, fasta={"split_at_n": 2}, warnings=warnings)
    assert [(document.id, document.text) for document in found] == [
        ("chr1:0", b"ACGT"),
        ("chr1:7", b"AN"),
        ("chr2:0", b"TT"),
    ]
    assert [warning.split(": ")[1][:19] for warning in warnings] == [
        "skipped 1 of 3 docu",
        "skipped 1 of 4 docu",
        "left out 3 bases in",
    ]


@given(st.text("ANn", max_size=60), st.integers(1, 5), st.integers(1, 30))
def test_runs_of_n_are_found_across_lines_and_blocks(tmp_path_factory, letters, least, width):
    lines = [letters[at : at + width] for at in range(0, len(letters), width)]
    path = write(tmp_path_factory.getbasetemp() / "a.fa", "\n".join([">s", *lines, ">t", "C"]).encode())
    masked = re.sub(f"[Nn]{{{least},}}", lambda gap: " " * len(gap[0]), letters)
    with mock.patch.object(fasta, "BLOCK", 4):
        found = [
            (document.id, document.text.decode())
            for document in documents(path, fasta={"split_at_n": least, "upper": False})
        ]
    assert found == [*((f"s:{run.start()}", run[0]) for run in re.finditer(r"\S+", masked)), ("t:0", "C")]


@pytest.mark.parametrize(
    "texts", [['"Oh," I said', '"open', 'x "y"'], ['"Go.', "b", 'Back."', '"Hi"'], ['"Hi"', 'say "x"']]
)
def test_a_table_with_tabs_and_no_quoting_keeps_its_quotes(tmp_path, texts):
    (path := tmp_path / "a.tsv").write_text("n\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert read(path) == [text.encode() for text in texts]
