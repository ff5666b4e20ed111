"""The explorer, in a real browser."""

import json
import math
from itertools import pairwise

import pyarrow
import pyarrow.parquet
import pytest
import torch

import hchunk
from hchunk import Model
from tests.helpers import STORED, arm_keys, prose, random_model
from tests.report.pages.browser import DESKTOP, OWN_TEXT, PHONE, boxes, choose, middle, place_of, starts

MARKUP = '</script><script>document.title = "ran"</script><img src="x"><!-- &amp; {{ 7 * 7 }}'
ARABIC = "يولد جميع الناس"
TEXT = f"{ARABIC}\n學而 👩‍👩‍👧 e\u0301 {MARKUP}\r\n\t\u202e\u200b".encode() + b"\x1b\0 caf\xe9 " + prose(2, 30).encode()
SHOWN = f"{ARABIC}↵學而 👩‍👩‍👧 e\u0301 {MARKUP}\\x0d↵⇥\\u202e\\u200b\\x1b\\x00 caf\\xe9 {prose(2, 30)[:-1]}↵"


@pytest.fixture(scope="module")
def model():
    return Model(random_model(**arm_keys("C", 2)), "float32")


def page_of(model, folder, *texts, **keys):
    pyarrow.parquet.write_table(pyarrow.table({"id": [MARKUP] * len(texts), "text": texts}), folder / "in.parquet")
    hchunk.export_boundaries(model, folder / "in.parquet", out=folder / "page.html", **keys)
    return folder / "page.html"


@pytest.fixture(scope="module")
def page(model, tmp_path_factory):
    return page_of(model, tmp_path_factory.mktemp("page"), TEXT)


def point_at(browser, text, share=0.5):
    """The cells of the row that the tip marks."""
    browser.hover(*middle(place_of(browser, text), share))
    assert not browser.run("document.getElementById('tip').hidden")
    return browser.query("#tip .pointed td", "e.textContent")


def test_markup_stays_text_and_hidden_bytes_are_shown(browser, page):
    browser.open(page)
    assert browser.query(".layer", "e.textContent") == [SHOWN, SHOWN]
    assert browser.query("h2", "e.textContent") == [MARKUP]
    point_at(browser, "<img")
    assert (browser.run("document.title"), browser.query("img", "1")) == ("hchunk: Boundaries", [])


def test_the_boxes_are_the_models_chunks_nested_and_the_tokens(browser, page, model):
    browser.open(page)
    assert [starts(browser, ".stage-1"), starts(browser, ".stage-2")] == model.boundaries(TEXT)
    assert [starts(browser, ".token")] == Model(random_model(**arm_keys("T", 0, tokenizer={})), "float32").boundaries(
        TEXT
    )
    outer = boxes(browser, ".stage-2")
    for box in boxes(browser, ".stage-1"):
        assert any(
            max(o["left"] - box["left"], box["right"] - o["right"]) < 1.5 and o["top"] < box["top"] < o["bottom"] - 24
            for o in outer
        )


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_tokens_lie_right_beneath_the_same_text_at_any_width(browser, page, width):
    browser.open(page, 700)
    browser.resize(width)
    assert browser.run("document.documentElement.scrollWidth") <= width
    drawn = {selector: boxes(browser, selector) for selector in (".stage-1", ".token")}
    for text in ("ن", "而", "&", "f"):
        own, beneath, at = place_of(browser, text), place_of(browser, text, ".beneath"), TEXT.index(text.encode())
        assert beneath["left"] == pytest.approx(own["left"], abs=0.1)
        assert 24 <= beneath["top"] - own["top"] <= 32
        for selector, place in zip(drawn, (own, beneath), strict=True):
            x, y = (place["left"] + place["right"]) / 2 + 1.5, (place["top"] + place["bottom"]) / 2
            around = [b for b in drawn[selector] if b["left"] - 1 < x < b["right"] + 1 and b["top"] < y < b["bottom"]]
            holder = max(box["start"] for box in drawn[selector] if box["start"] <= at)
            assert around
            assert all(holder <= box["start"] < at + len(text.encode()) for box in around)


def test_pointing_at_a_byte_gives_its_probabilities_and_its_cost(browser, page, model, tmp_path):
    hchunk.export_boundaries(model, page.parent / "in.parquet", out=tmp_path / "out.jsonl", probabilities=True)
    line, bits = json.loads((tmp_path / "out.jsonl").read_text()), model.score(TEXT[:96]).bits
    inner = dict(zip(line["starts"][0], line["probabilities"][1], strict=True))
    browser.open(page)
    # Arabic runs from the right, so a letter's first byte is on that side.
    cases = [("ج", 0.8, 0), ("ج", 0.2, 1), ("而", 0.1, 0), ("而", 0.5, 1), ("而", 0.9, 2), ("<", 0.5, 0)]
    for text, share, place in cases:
        at = TEXT.index(text.encode()) + place
        second = f"{inner[at]:.3f}" if at in inner else ""
        expected = [str(at), f"{TEXT[at]:#04x}", f"{line['probabilities'][0][at]:.3f}", second, f"{bits[at]:.2f}"]
        assert point_at(browser, text, share) == expected
    assert point_at(browser, "\\xe9")[:2] == [str(TEXT.index(b"\xe9 ")), "0xe9"]
    assert point_at(browser, "ي", 0.8)[2:4] == ["forced", "forced"]
    family = TEXT.index("👩".encode())
    assert family + 8 <= int(point_at(browser, "👩‍👩‍👧")[0]) <= family + 10

    choose(browser, "#shade", "ArrowDown")
    assert browser.query(".shade", "+e.style.opacity") == pytest.approx(line["probabilities"][0], abs=1e-3)


def test_a_start_that_the_cap_forces_is_drawn_and_the_page_says_why_its_p_is_1(browser, tmp_path):
    keys = arm_keys("C", 1) | {"chunker": {"kind": "stride", "bytes_per_chunk": 99, "max_length": 3}}
    browser.open(page_of(Model(random_model(**keys), "float32"), tmp_path, "abcdefghi"))
    assert starts(browser, ".stage-1") == [0, 3, 6]
    assert point_at(browser, "g")[2] == "1.000"
    assert "after 3 positions, p is 1" in browser.query(".note", "e.textContent")[0]


def test_arabic_is_one_run_of_text_from_the_right(browser, page):
    browser.open(page)
    assert place_of(browser, ARABIC)["right"] == pytest.approx(
        browser.query(OWN_TEXT, "e.getBoundingClientRect().right")[0]
    )
    assert place_of(browser, "ي")["left"] > place_of(browser, "س")["right"]


def test_the_pages_of_a_token_model_hold_the_whole_text(browser, run, tmp_path):
    model, texts, shown = hchunk.load(run / "bpe"), ["zq " + prose(1, 500), "short"], ""
    browser.open(page_of(model, tmp_path, *texts))
    assert point_at(browser, "z") == ["0", "0x7a", f"{model.score(texts[0]).bits[0]:.2f}"]
    pages = int(browser.query("#pages", "e.textContent")[0])
    for _ in range(pages):
        shown += "".join(browser.query(".layer", "e.textContent"))
        browser.click(middle(browser.box("#next")))
    assert (pages > 1, shown) == (True, "".join(texts).replace("\n", "↵"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_an_earlier_release_opens_without_the_course_of_training(browser, tmp_path, version):
    model = hchunk.load(STORED / f"format-{version}/hnet")
    browser.open(page_of(model, tmp_path, TEXT))
    assert starts(browser, ".stage-1") == model.boundaries(TEXT)[0]
    assert browser.query("#training", "1") == []


def test_a_chunk_that_cuts_a_character_is_quoted_in_whole_characters(browser, tmp_path):
    keys = arm_keys("C", 1) | {"chunker": {"kind": "stride", "bytes_per_chunk": 6}}
    browser.open(page_of(Model(random_model(**keys), "float32"), tmp_path, "學而時習之", shift=0))
    assert starts(browser, ".stage-1") == [0, 5, 11]
    point_at(browser, "時")
    assert browser.query("#tip p", "e.textContent") == ["chunk: ┆而時習┆", "token: ┆時┆"]


def test_costs_above_8_bits_differ_in_colour_and_the_legend_gives_the_scale(browser, tmp_path):
    inner = random_model(**arm_keys("C", 1))
    inner.network.head.weight.data *= 4  # It is then sure, and wrong.
    model = Model(inner, "float32")
    browser.open(page_of(model, tmp_path, ARABIC))
    bits = model.score(ARABIC).bits.round(2)
    assert (bits > 12).sum() > 5
    assert browser.query("#scale", "e.textContent") == [f"08{math.ceil(bits.max())} bits per byte"]
    # How much green is left of the white page: both amber and crimson take it away.
    green = browser.query(".shade", "255 - e.style.opacity * (255 - e.style.background.split(',')[1])")
    for (cheap, light), (dear, dark) in pairwise(sorted(zip(bits, green, strict=True))):
        assert light - dark >= 2 * (dear - cheap) - 1


def test_arabic_keeps_its_ligatures_and_latin_has_none(browser, model, tmp_path):
    browser.open(page_of(model, tmp_path, "fi لا لأ لإ"))
    ligatures = "[e.textContent, getComputedStyle(e).fontVariantLigatures]"
    assert browser.query(f"{OWN_TEXT} span", ligatures) == [["لا لأ لإ", "normal"]]
    assert browser.query(OWN_TEXT, ligatures)[0][1] == "no-common-ligatures"


def test_a_cost_is_that_of_a_byte_with_text_before_it_all_along_a_document(browser, tmp_path):
    model, text = random_model(**arm_keys("C", 0)), prose(4, 90).encode()
    browser.open(page_of(Model(model, "float32"), tmp_path, text))
    logits = model.network(torch.tensor([-1, *text[:-1]])).logits  # A convolution sees less than the windows overlap.
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(list(text)), reduction="none") / math.log(2)
    assert browser.query("script.section", "JSON.parse(e.textContent).bits") == [
        pytest.approx(expected.tolist(), abs=0.01)
    ]
