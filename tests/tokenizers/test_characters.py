"""The codec of an H-Net that takes one step for a character."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from hchunk import HchunkError
from hchunk.tokenizers import Bytes, Characters
from hchunk.tokenizers.edits import with_start_token

KNOWN = "學é🙂\u0800\x80"
CODEC = Characters(KNOWN)
CHARACTERS = st.sampled_from(f"{KNOWN}a \n\0而è🙃\u07ff\uffff\U0010ffff")
FRAGMENTS = st.sampled_from([b"\xe5\xad", b"\xb8", b"\xc3", b"\xff", b"\xed\xa0\xbd", b"\xf0\x9f"])


@given(st.lists(CHARACTERS.map(str.encode) | FRAGMENTS).map(b"".join))
def test_a_known_character_has_one_id_and_all_else_has_its_bytes(text):
    expected, at = [], 0
    while at < len(text):
        known = [one for one in KNOWN if text.startswith(one.encode(), at)]
        expected.append(256 + KNOWN.index(known[0]) if known else text[at])
        at += len(known[0].encode()) if known else 1
    (ids,) = CODEC.encode([text])
    assert (ids.tolist(), CODEC.decode(ids)) == (expected, text)


@given(st.text(CHARACTERS))
def test_the_library_gives_the_same_ids_from_the_saved_file(text):
    library = tokenizers.Tokenizer.from_str(with_start_token(CODEC))
    assert library.encode(text).ids == [CODEC.vocab_size, *CODEC.encode([text.encode()])[0]]


def test_the_commonest_characters_are_taken_unless_they_are_rare_or_of_one_byte():
    texts = [("a" * 9 + "é" * 5 + "而" * 3).encode() + b"\xff" * 9, ("學" * 7).encode()]
    assert [b"".join(Characters.commonest(texts, size).pieces[256:]).decode() for size in (256, 257, 999)] == [
        "",
        "學",
        "學é",
    ]


@pytest.mark.parametrize("extra", [[b"ab"], [b"a"], [b"\xe5\xad"], ["學學".encode()], ["é".encode()] * 2])
def test_other_pieces_are_refused(extra):
    assert Characters.of(CODEC.pieces).pieces == CODEC.pieces
    with pytest.raises(HchunkError, match="distinct characters"):
        Characters.of(Bytes().pieces + extra)
