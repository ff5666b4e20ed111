import pytest

import hchunk
from hchunk.evaluation.warnings import about_model
from hchunk.model.embedding import MODULUS
from tests.helpers import STORED, arm_keys, prose, random_model


def test_eval_warns_of_models_that_differ_in_their_aids(tmp_path):
    (text := tmp_path / "text").write_text(prose(0, 50))

    def warned(*models):
        warnings = hchunk.evaluate([STORED / model for model in models], text, device="cpu").warnings
        return [
            aid for aid in ("copying", "selected") if any(f"Only hnet has {aid}" in warning for warning in warnings)
        ]

    assert warned("format-4/bpe", "format-5/hnet") == ["copying", "selected"]
    assert warned("format-5/bpe", "format-5/hnet") == []


@pytest.mark.parametrize(("free", "warned"), [(10, False), (1000, True)])
def test_a_table_that_the_text_cannot_fill_gets_a_warning(free, warned):
    model = random_model(**arm_keys("C", 0, ngrams=[2, 3, 4, 5], ngram_table="selected", ngram_rows=1200))
    model.network.embedding.keys[-free:] = MODULUS
    expected = [f"{16 * free:,} of its parameters are unused"] * warned
    assert [warning.split(", as")[0] for warning in about_model(model)] == expected
