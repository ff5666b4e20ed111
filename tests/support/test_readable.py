import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import Model
from hchunk.support.readable import Contexts, in_context, readable
from tests.helpers import arm_keys, random_model

CHINESE = "學而時習之不亦說乎"


@pytest.mark.parametrize(
    ("unit", "shown"),
    [
        (b" the", " the"),
        ("學而".encode()[:5], "學⟨e8 80⟩┆"),
        ("學而".encode()[2:], "┆⟨b8⟩而"),
        (b"caf\xff", "caf⟨ff⟩"),
        (b"\r\n\t\x1b[\0   ", "␍↵⇥␛[␀␣␣␣"),
        (b"\\n", "\\n"),
        ("\u202e\xa0┆↵".encode(), "⟨U+202E⟩⟨U+00A0⟩⟨U+2506⟩⟨U+21B5⟩"),
        ("\u093f\u0915".encode(), "◌\u093f\u0915"),
    ],
)
def test_a_unit_by_itself_has_no_escapes(unit, shown):
    assert readable(unit) == shown


@given(st.text("aé學🙂", min_size=1), st.data())
def test_a_unit_in_its_text_is_the_characters_that_it_touches(text, data):
    owners = [number for number, character in enumerate(text) for _ in character.encode()]
    start = data.draw(st.integers(0, len(owners) - 1))
    end = data.draw(st.integers(start + 1, len(owners)))
    first, last = owners[start], owners[end - 1]
    expected = "┆" * (first in owners[:start]) + text[first : last + 1] + "┆" * (last in owners[end:])
    assert in_context(text.encode(), start, end) == expected


def test_chunks_that_cut_characters_are_readable_and_the_json_stays_exact(tmp_path):
    keys = arm_keys("C", 1) | {"chunker": {"kind": "stride", "bytes_per_chunk": 6}}
    model = Model(random_model(**keys), "float32")
    (tmp_path / "a.txt").write_text(text := "學而" * 12)
    assert model.boundaries(text, shift=0)[0][:3] == [0, 5, 11]
    result = hchunk.compare_boundaries(model, tmp_path / "a.txt", against="characters", shift=0)
    assert result.stages[0].commonest[0] == {"text": r"\x8c學\xe8\x80", "count": 11}
    assert "┆" not in json.dumps(result, ensure_ascii=False)
    for shown in (
        repr(result),
        repr(copy.deepcopy(result)),
        result._repr_html_(),
        model.embed(text, shift=0)._repr_html_(),
    ):
        assert ("[┆而學而┆]" in shown, "\\x" in shown, "marks a cut" in shown) == (True, False, True)


def test_tokens_that_cut_characters_are_shown_as_the_text_uses_them(tmp_path):
    (tmp_path / "a.txt").write_text(CHINESE * 9)
    hchunk.train_tokenizer(tmp_path / "a.txt", ["vocab_size=259"], out=tmp_path / "t.json")
    (found,) = hchunk.inspect_tokenizers(tmp_path / "t.json", tmp_path / "a.txt", out=tmp_path / "page.html")
    assert all("\\x" in token for token in found.usage.commonest[:3])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    commonest = re.findall(r"<bdi[^>]*>(.*?)</bdi>", page.partition("Commonest")[2])[:10]
    assert all(token.strip("┆") in CHINESE * 2 for token in commonest)
    assert "\\x" not in page + repr(found)


def test_a_token_that_no_text_uses_is_shown_as_a_longer_token_has_it():
    contexts = Contexts([b"\xe5", b"\xad\x97", "大學".encode()])
    assert list(map(contexts.readable, [b"\xe5\xad", b"\xa7\xe5", b"\xad\x97"])) == ["學┆", "┆大學┆", "┆⟨ad 97⟩"]
