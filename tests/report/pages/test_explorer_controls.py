"""The explorer under a real mouse, finger and keyboard, on a desktop and on a phone."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import hchunk
from hchunk.boundaries.history import read_history
from tests.helpers import prose, write_jsonl
from tests.report.pages.browser import DESKTOP, PHONE, choose, middle, place_of, starts

pytestmark = pytest.mark.parametrize("width", [DESKTOP, PHONE])

MIXED = "אב cd 1\nef גד"
LINES = "".join(f"{number} is a line\n" for number in range(30))
TEXTS = ["يولد", MIXED, LINES, *(prose(seed, 8) for seed in range(9))]


@pytest.fixture(scope="module")
def page(config, tmp_path_factory, no_plots):
    folder = tmp_path_factory.mktemp("controls")
    # The run is so short that its router is still moving at each of the three points.
    keys = ["arms.bpe=null", "arms.hnet.layout=[C1, [T1], C1]", "flops=6e8", "data.max_bytes=10000"]
    hchunk.train(config, keys, out=(run := folder / "run"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hchunk.report.explorer.PAGE_BYTES", 200)  # The first page has three documents.
        texts = write_jsonl(folder / "in.jsonl", TEXTS)
        hchunk.export_boundaries(hchunk.load(run / "hnet"), texts, out=folder / "page.html", history=True)
    return folder / "page.html"


def pointed(browser):
    """The offset that the tip shows, or None if there is no tip."""
    cells = browser.query("#tip:not([hidden]) .pointed td", "e.textContent")
    return int(cells[0]) if cells else None


def controls(browser):
    return browser.query("#shade, #document, #page, #point", "e.value")


def headings(browser):
    return browser.query("main h2", "e.textContent")


def is_in_view(browser, box):
    return browser.box("nav")["bottom"] - 1 <= box["top"] < box["bottom"] <= browser.run("innerHeight")


def test_the_slider_follows_clicks_drags_touches_and_keys(browser, page, width):
    steps, points = zip(*read_history(hchunk.load(page.parent / "run/hnet")._inner, None), strict=True)
    assert len({tuple(point.starts[0]) for point in points}) == 3

    def shown():
        (number,) = (at for at, point in enumerate(points) if point.starts[0] == starts(browser, "#excerpt .stage-1"))
        assert starts(browser, ".lane.current") == points[number].starts[0]
        assert browser.query("#moment", "e.textContent")[0].startswith(f"Step {steps[number].step},")
        return number

    browser.open(page, width)
    browser.click(middle(browser.box("nav a")))
    browser.settle()
    slider = browser.box("#point")  # Its lower edge is where the text could cover it.
    left, centre, right = ((middle(slider, share)[0], slider["bottom"] - 3) for share in (0.02, 0.5, 0.98))
    for use in (browser.click, browser.touch):
        for places, number in [([left], 0), ([left, centre], 1), ([centre, right], 2)]:
            use(*places)
            assert shown() == number
    browser.press("ArrowLeft")
    assert shown() == 1
    assert browser.run("document.documentElement.scrollWidth") <= width


def test_the_tip_and_the_list_follow_the_scrolling(browser, page, width):
    browser.open(page, width)
    x, y = middle(place_of(browser, "0 is", "main .panel:last-child .layer"), 0.1)
    browser.hover(x, y)
    assert (pointed(browser), controls(browser)[1]) == (0, "0")
    browser.wheel(12 * browser.box("main .panel:last-child .layer div")["height"])
    assert (pointed(browser), controls(browser)[1]) == (LINES.index("12 is"), "2")

    # A finger leaves no pointer behind, so the tip stays with its byte, and goes out of view with it.
    browser.touch((x, y))
    browser.wheel(40)
    cursor, tip = browser.box(".cursor"), browser.box("#tip")
    assert (pointed(browser), cursor["top"] < y - 40) == (LINES.index("12 is"), True)
    assert 0 < tip["top"] - cursor["bottom"] < 10
    assert 0 <= tip["left"] < tip["right"] <= width
    browser.wheel(y)
    assert pointed(browser) is None


@pytest.fixture(scope="module")
def served(page):
    """The page's address on a server of our own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=page.parent)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/{page.name}"
        server.shutdown()


@pytest.mark.parametrize("kept_alive", [True, False])
def test_after_back_the_controls_match_the_view(browser, page, served, tmp_path, width, kept_alive):
    """The back/forward cache keeps a page from a server alive. A file is loaded anew."""

    def view():
        shown = browser.query("#scale, #moment, main", "e.textContent")
        return controls(browser), shown, starts(browser, "#excerpt .stage-1"), browser.run("scrollY")

    browser.open(served if kept_alive else page, width)
    browser.run("window.alive = true")
    browser.click(middle(browser.box("#next")))
    choose(browser, "#shade", "ArrowDown")
    choose(browser, "#point", "Home")
    browser.hover(100, 500)
    browser.wheel(100)
    browser.hover(*middle(browser.box("main .shade")))
    before = view()
    assert (before[0][::2], before[0][3], pointed(browser)) == (["p", "2"], "0", 0)
    (tmp_path / "other.html").write_text("<!doctype html>")
    browser.open(tmp_path / "other.html", width)
    browser.back()
    assert browser.run("'alive' in window") == kept_alive
    assert (view(), pointed(browser)) == (before, None)


def test_the_list_jumps_to_every_document(browser, page, width):
    browser.open(page, width)
    assert browser.query("#document option", "e.text")[4].startswith(f"5. \u2068d4\u2069: \u2068{TEXTS[4][:9]}")
    for number in range(1, len(TEXTS)):
        choose(browser, "#document", "ArrowDown")
        browser.settle()
        boxes = browser.query("main h2", "e.getBoundingClientRect().toJSON()")
        assert is_in_view(browser, boxes[headings(browser).index(f"{number + 1}. d{number}")])
        assert controls(browser)[1] == str(number)
    assert controls(browser)[2] == "3"


def test_the_arrow_that_points_along_the_text_reads_on_through_every_turn(browser, page, width):
    browser.open(page, width)
    browser.click(middle(place_of(browser, "ي"), 0.8))
    first, offsets = browser.box(".cursor"), [pointed(browser)]
    expected = [*range(len(TEXTS[0].encode())), *range(len(MIXED.encode())), 0]
    for _ in expected[1:]:
        browser.press("ArrowLeft")
        offsets.append(pointed(browser))
        assert len(offsets) != 8 or browser.box(".cursor")["left"] < first["left"]
    assert offsets == expected
    browser.press("ArrowRight")
    assert pointed(browser) == expected[-2]

    browser.click(middle(place_of(browser, "e", "main .panel:nth-of-type(2) .layer")))
    browser.press("ArrowRight", 4)
    assert pointed(browser) == MIXED.encode().index(b"e") + 4
    browser.press("Escape")
    assert pointed(browser) is None


def test_the_view_follows_the_keys_down_the_page_and_on_to_the_next(browser, page, width):
    browser.open(page, width)
    browser.click(middle(place_of(browser, "0 is", "main .panel:last-child .layer"), 0.1))
    for key, times, offset in [("ArrowDown", 29, LINES.index("29")), ("ArrowUp", 28, LINES.index("1"))]:
        browser.press(key, times)
        browser.settle()
        assert pointed(browser) == offset
        assert all(is_in_view(browser, browser.box(selector)) for selector in (".cursor", "#tip"))
    browser.press("ArrowDown", 29)
    assert (controls(browser)[1:3], headings(browser)[0], pointed(browser)) == (["3", "2"], "4. d3", 0)
    browser.press("ArrowLeft")
    assert (controls(browser)[2], pointed(browser)) == ("1", len(LINES) - 1)
    assert is_in_view(browser, browser.box(".cursor"))


def test_the_text_stays_still_when_the_bar_gets_the_focus(browser, page, width):
    browser.open(page, width)
    choose(browser, "#document", "ArrowDown", "ArrowDown")
    browser.settle()
    assert (before := browser.run("scrollY")) > 0
    browser.click(middle(browser.box("#shading label"), 0.05))
    browser.press("Escape")
    browser.run("document.querySelector('#next').focus()")
    browser.settle()
    assert browser.run("scrollY") == before


def test_a_document_can_be_chosen_again_and_the_training_has_a_legend_of_its_own(browser, page, width):
    browser.open(page, width)
    choose(browser, "#document", "ArrowDown", "ArrowDown")
    browser.settle()
    start = browser.run("scrollY")
    browser.click(middle(browser.box("nav a")))
    browser.settle()
    legends = browser.query(".scale", "getComputedStyle(e).visibility == 'visible' && e.textContent")
    assert (legends, bool(browser.query("#excerpt .shade", "1"))) == ([False, "01 probability of a start"], True)
    # A browser reports a choice only if it is another option than the one that is selected.
    assert browser.query("#document option:checked", "[e.value, e.hidden]") == [["2", True]]
    choose(browser, "#document", "ArrowUp")
    browser.settle()
    assert (browser.run("scrollY"), controls(browser)[1]) == (start, "2")
