import pytest

import hchunk
from hchunk.data.corpus.windows import pieces
from tests.helpers import STORED_RUN, prose


def test_a_smaller_context_scores_smaller_windows_and_a_larger_one_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text := prose(0, 30).encode())
    model = hchunk.load(STORED_RUN / "hnet")
    expected = sum(model.score(window).bits.sum() for window in pieces(text, 16)) / len(text)
    assert hchunk.evaluate(STORED_RUN, path, context=16)["arms"]["hnet"]["bits_per_byte"] == pytest.approx(expected)
    assert model.score(text).bits_per_byte != pytest.approx(expected)
    with pytest.raises(hchunk.HchunkError, match="65 is more than the 64 bytes"):
        hchunk.evaluate(STORED_RUN, path, context=65)
