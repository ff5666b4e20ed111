"""Every figure of every table is on the screen, under its heading, with no scrolling sideways."""

import random

import pytest

import hchunk
from hchunk.report.templates import templates
from tests.helpers import prose
from tests.report.pages.browser import DESKTOP, PHONE

# For each cell with text that lies off the screen, or beyond what its table shows, that text.
CUT_OFF = """[...document.querySelectorAll("td, tbody th")].filter(cell => {
    const text = new Range(), room = cell.closest(".grid, .heat").getBoundingClientRect();
    text.selectNodeContents(cell);
    const {left, right, width} = text.getBoundingClientRect();
    return width ? left < room.left - 1 || right > room.right + 1 : cell.matches("td") && cell.textContent;
}).map(cell => cell.textContent)"""
BROKEN_NUMBERS = """[...document.querySelectorAll(".grid td")].flatMap(cell =>
    [...cell.textContent.matchAll(/(?<!\\S)[+-]?[0-9][0-9.,e%+-]*(?!\\S)/g)].filter(({0: number, index}) => {
        const text = new Range();
        text.setStart(cell.firstChild, index);
        text.setEnd(cell.firstChild, index + number.length);
        return new Set([...text.getClientRects()].filter(box => box.width).map(box => box.top)).size > 1;
    }).map(([number]) => number))"""


def check(browser, page, width):
    browser.open(page, width)
    assert browser.query("td", "1")
    assert browser.run("document.documentElement.scrollWidth") <= width
    assert browser.run(CUT_OFF) == []
    assert browser.run(BROKEN_NUMBERS) == []
    # Either the row of headings shows, or each figure has its own.
    labelled = "e.closest('table').tHead.offsetHeight > 0 || getComputedStyle(e, '::before').content != 'none'"
    assert all(browser.query(".grid td[data-heading]", labelled))


@pytest.fixture(scope="module")
def pages(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    texts = [folder / f"{code}.a-rather-long-name-for-a-text-of-one-language.txt" for code in ("eng", "cmn")]
    for number, text in enumerate(texts):
        text.write_text(prose(number, 40))
    with pytest.MonkeyPatch.context() as patch:  # Plots are slow to draw, and the report has some.
        patch.setattr("hchunk.report.plots.scaling_plots", lambda *_: {})
        patch.setattr("hchunk.report.plots.size_plots", lambda result: {})
        hchunk.evaluate(run, texts, report=folder / "report", by="kind")
        sizes = range(260, 300, 5)
        hchunk.compare_tokenizers(run / "bpe", texts, parallel=texts, sizes=sizes, out=folder / "comparison.html")
    hchunk.inspect_tokenizers(run / "bpe", out=folder / "inspection.html")
    return [run / "report.html", *folder.glob("**/*.html")]


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_each_page_shows_its_figures(browser, pages, width):
    assert len(pages) == 4
    for page in pages:
        check(browser, page, width)
        assert not {"a", "b", "behind", "ahead", "in", "at"} & set(browser.query("[data-heading]", "e.dataset.heading"))


@pytest.mark.parametrize("width", [DESKTOP, 700, PHONE])
def test_a_table_of_any_shape_fits_and_stays_a_table_if_it_can(browser, tmp_path, width):
    rng = random.Random(0)
    names = ["hnet", "bits per byte", "a_very_long_name_with_nowhere_to_break.json", "學而時習之不亦說乎", ""]
    figures = ["1.2345", "+0.0100 to +0.0200", "1,234,567,890,123", "7", "no clear difference", ""]
    tables = [[["arm", "bits per byte"], ["hnet", "1.2345"]]]
    for columns in [*range(1, 22), 40]:
        tables.append([["arm"] * columns, ["1.2345"] * columns])
        rows = [[rng.choice(names), *rng.choices(figures, k=columns)] for _ in range(2)]
        tables.append([rng.choices(names, k=columns + 1), *rows])
    source = """{% extends "page.html" %}{% from "parts.html" import grid %}
    {% block content %}{% for rows in tables %}{{ grid(rows) }}{% endfor %}{% endblock %}"""
    (tmp_path / "page.html").write_text(templates.from_string(source).render(title="x" * 200, tables=tables))
    check(browser, tmp_path / "page.html", width)
    shapes = browser.query("table", "getComputedStyle(e).display")
    assert (shapes[0], shapes[-1]) == ("table", "block")
