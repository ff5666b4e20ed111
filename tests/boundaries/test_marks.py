"""Text with its boundaries marked, whole or as a stream."""

from hypothesis import given
from hypothesis import strategies as st

from hchunk.boundaries.marks import marked, split, stream_characters
from hchunk.boundaries.segmentation import Segmented
from hchunk.data.corpus.documents import Document


def cut(text, *starts):
    return Segmented(Document("", text), list(starts), [])


def test_marks_show_stages_and_starts_inside_characters():
    assert marked(cut("ab cd 中文".encode(), [0, 2, 5, 7, 9], [0, 5])) == "ab¦ cd‖ ┆中¦文"
    assert marked(cut("中文".encode(), [0, 1, 2, 3, 5])) == "┆中¦┆文"
    assert marked(cut(b"\x1b[2J\xff\x80\r\n\xc2\xa6\xe2\x80\xae", [0, 5])) == "\\x1b[2J\\xff¦\\x80\\x0d\n\\u00a6\\u202e"


@given(st.text(st.characters(categories=["L", "N", "So"]), min_size=1), st.sets(st.integers(0, 40)))
def test_pieces_join_back_to_the_text(text, starts):
    starts = sorted(at for at in starts | {0} if at < len(text.encode()))
    assert "".join(piece.text for piece in split(cut(text.encode(), starts))) == text


@given(st.text(st.characters(categories=["L", "N", "So"]), max_size=8), st.integers(0, 32))
def test_a_stream_holds_whole_characters_alone(text, limit):
    data = text.encode()[:limit]
    assert list(stream_characters(((value, 0) for value in data), marks=False)) == list(data.decode(errors="ignore"))


def test_a_stream_cannot_drive_a_terminal():
    data = b"\x1b[2J\r\x07\xff\xe5\xad!\n\t" + "\x9b\u202e".encode()
    shown = "".join(stream_characters(((value, 0) for value in data), marks=False))
    assert shown == "\\x1b[2J\\x0d\\x07\\xff\\xe5\\xad!\n\t\\u009b\\u202e"


def test_marks_stand_in_front_of_characters_and_the_texts_own_are_escaped():
    stages = [1, 2, 0, 0, 1, 0, 1, 0, 1, 0, 0]
    assert "".join(stream_characters(zip("abc學而¦".encode(), stages, strict=True), marks=True)) == "¦a‖bc¦學¦而\\u00a6"
