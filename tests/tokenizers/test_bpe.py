import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from hchunk.tokenizers import BPE
from tests.helpers import AWKWARD, prose

HINDI = "सभी मनुष्यों को स्वतन्त्रता"
TEXTS = [prose(0, 3000).encode(), HINDI.encode(), b"a" * 3000, *AWKWARD.values()]
TRAINED = BPE.train(TEXTS, 900)
FRAGMENTS = st.one_of(st.binary(max_size=4), st.text(max_size=6).map(str.encode), st.sampled_from(TEXTS[1:]))


@given(st.lists(st.lists(FRAGMENTS, max_size=6).map(b"".join), max_size=4))
def test_any_bytes_round_trip(texts):
    assert [TRAINED.decode(ids) for ids in TRAINED.encode(texts)] == texts


@pytest.mark.parametrize("character", [b"a", b" ", b"\n", b"7", b"\xff", b"\0", "中".encode()])
def test_megabytes_of_one_character_round_trip(character):
    text = character * (2_000_000 // len(character))
    assert TRAINED.decode(TRAINED.encode([text])[0]) == text


def test_the_saved_file_gives_the_same_ids_in_stock_tokenizers():
    stock = tokenizers.Tokenizer.from_str(TRAINED.to_json())
    text = prose(5) + HINDI + " <|endoftext|>\r\n\t 12345 🙂"
    (ids,) = TRAINED.encode([text.encode()])
    assert stock.encode(text).ids == ids.tolist()
    assert stock.decode(ids.tolist(), skip_special_tokens=True) == text
    assert len(ids) < len(text) / 2


def test_training_gives_the_same_tokenizer_every_time():
    assert BPE.train(TEXTS, 900).to_json() == TRAINED.to_json()


def test_combining_marks_stay_with_their_letters():
    bpe = BPE.train([HINDI.encode()], 1000)
    assert [bpe.decode([each]).decode().strip() for each in bpe.encode([HINDI.encode()])[0]] == HINDI.split()
