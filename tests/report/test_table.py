"""Each format of a table holds the same cells, and users' text stays text in all of them."""

import csv
import io
import re
import shutil
import string
import subprocess

import pytest
from markdown_it import MarkdownIt

from hchunk.report.display import as_html, as_text
from hchunk.report.table import Column, Table, amount, write_csv

COLUMNS = [Column("arm"), Column("FLOPs", amount), Column("deviation", ".4f"), Column("gap", "+.1%", "share")]
SCORES = Table(COLUMNS, [["a_b", 1.25e20, None, None], ["c", 2000, None, -0.12345]], note="A note.")
ROWS = [["arm", "FLOPs", "gap"], ["a_b", "1.25e20", ""], ["c", "2,000", "-12.3%"]]
MARKUP = r"<img src=x> [red]a[/] :smile: [b](c) *d* `e` f|g &amp; {{ 7 * 7 }} \input{y} 5% $#~^"


def of_text(*texts):
    """Each text is a heading, and a cell at the start of a row."""
    return Table(list(map(Column, texts)), [[text] * len(texts) for text in texts])


def test_every_format_that_people_read_has_the_formatted_cells_and_no_empty_column(parsed):
    assert SCORES.rows == parsed(SCORES.html()).rows == ROWS
    assert parsed(MarkdownIt().enable("table").render(SCORES.markdown())).rows == ROWS
    assert [line.split() for line in SCORES.text().splitlines() if re.search(r"\w", line)] == [
        *([cell for cell in row if cell] for row in ROWS),
        ["A", "note."],
    ]
    assert SCORES.latex().splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"arm & FLOPs & gap \\",
        r"\midrule",
        r"a\_b & $1.25 \times 10^{20}$ &  \\",
        r"c & 2,000 & $-12.3\%$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_a_table_with_no_records_is_left_out_with_its_note():
    empty = SCORES._replace(records=[])
    assert (as_text([empty]), as_html([empty])) == ("", None)


def written(table, folder):
    write_csv(folder / "table.csv", table.values)
    return list(csv.reader(io.StringIO((folder / "table.csv").read_text(encoding="utf-8"))))


def test_a_csv_file_has_every_column_under_its_key_and_unrounded(tmp_path):
    assert written(SCORES, tmp_path) == [
        ["arm", "FLOPs", "deviation", "share"],
        ["a_b", "1.25e+20", "", ""],
        ["c", "2000", "", "-0.12345"],
    ]


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"])
def test_a_spreadsheet_runs_no_text_as_a_formula(formula, tmp_path):
    assert written(of_text(formula), tmp_path) == [[f"'{formula}"]] * 2


def test_markup_and_control_characters_stay_text(parsed):
    table, shown = of_text(MARKUP + "\x1b")._replace(note=MARKUP + "\x1b"), MARKUP + r"\x1b"
    assert table.text().count(shown) == 3
    for html in (as_html([table]), MarkdownIt().enable("table").render(table.markdown())):
        assert parsed(html).rows == [[shown]] * 2
        assert parsed(html).tags <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"[x] \input{y} 5% & $#", r"{[}x] \textbackslash input\{y\} 5\% \& \$\#"),
        ("é中\x1b", r"é\textbackslash u4e2d\textbackslash x1b"),
        ("--seed <a>", r"-{}-seed \textless{}a\textgreater{}"),
    ],
)
def test_latex_sets_any_text_as_text(text, expected):
    assert of_text(text).latex().splitlines()[2:5:2] == [rf"{expected} \\"] * 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_sets_every_character(tmp_path):
    texts = [MARKUP, "中文 😀 ą \udcff\n\nb", "1e٣", *string.punctuation, *map(chr, range(0x180))]
    tables = [SCORES, Table([Column(MARKUP)], [[text] for text in texts])]
    (tmp_path / "tables.tex").write_text("\n".join(table.latex() for table in tables), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "paper.log").read_text(encoding="latin-1")
    assert (done.returncode, re.findall(r"^(?:!|Missing character).*", log, re.MULTILINE)) == (0, [])
