"""A tokenizer is judged by whether it gives a text back, whatever parts it is made of."""

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import hchunk
from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.tokenizers import load_tokenizer, make_tokenizer
from hchunk.tokenizers.making import admitted
from tests.helpers import AWKWARD, prose
from tests.tokenizers.cases import alphabet, late_metaspace, prefix_by_normalizer, saved, sentencepiece, stock_bpe

ANY = b" 7" + b"".join(AWKWARD.values()) + " ▁ É\n".encode()


def with_parts(backend, **parts):
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def by_words(model):
    return with_parts(tokenizers.Tokenizer(model), pre_tokenizer=pre_tokenizers.Whitespace())


def like_t5():
    steps = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return with_parts(sentencepiece("Unigram", metaspace=True), pre_tokenizer=steps)


def stripping():
    return with_parts(sentencepiece("BPE", metaspace=True), normalizer=normalizers.Strip())


# A tokenizer, a text that it gives back, and one that it does not.
PARTLY = {
    "alphabet": (alphabet, "GATTACA", "GATNACA"),
    "unknown's name": (alphabet, "A", "[UNK]"),
    "lower case": (lambda: stock_bpe(normalizer=normalizers.Lowercase()), prose(1, 9), "The"),
    "replacing": (lambda: stock_bpe(normalizer=normalizers.Replace("``", '"')), prose(1, 9), "``a"),
    "stripping": (stripping, "ab a", "ab a "),
    "a space for each word": (like_t5, "ab a ab", "ab\na"),
    "a space for each digit": (lambda: late_metaspace("always"), "ab a", "a47"),
    "bases": (lambda: by_words(models.BPE({"A": 0, "C": 1, "AC": 2}, [("A", "C")])), "ACCA", "AC CA"),
    "words": (lambda: by_words(models.WordLevel({"?": 0, "ab": 1, "c": 2}, "?")), "ab c ab", "ab  c"),
    "wordpiece": (lambda: by_words(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2, ",": 3})), "ab a", "ab,a"),
}


@pytest.mark.parametrize("make", [prefix_by_normalizer, late_metaspace])
def test_any_way_to_ask_for_a_prefix_space_is_lossless_and_keeps_its_ids(make, tmp_path):
    stock, texts = make(), ["ab a47 学\n\tb", "74 a", "4", "b  a "]
    tokenizer = hchunk.train_tokenizer([], {"source": str(saved(stock, tmp_path)), "byte_fallback": True})
    assert (tokenizer.loses, tokenizer.vocab_size) == (None, stock.get_vocab_size())
    assert [tokenizer.encode(text) for text in texts] == [stock.encode(text).ids for text in texts]
    assert tokenizer.decode(tokenizer.encode(ANY)) == ANY


@pytest.mark.parametrize("name", PARTLY)
def test_a_tokenizer_serves_for_the_text_that_it_gives_back_and_for_no_other(name, tmp_path):
    make, kept, lost = PARTLY[name]
    tokenizer = load_tokenizer(path := saved(stock := make(), tmp_path))
    (ids,) = tokenizer.encode([kept.encode()])
    assert (ids.tolist(), tokenizer.decode(ids)) == (stock.encode(kept).ids, kept.encode())
    assert tokenizer.ends(ids)[-1] == len(kept)
    assert tokenizer.loses
    with pytest.raises(HchunkError, match="loses bytes of this text"):
        tokenizer.encode([kept.encode(), lost.encode()])
    for text in (kept, lost):
        (data := tmp_path / "text.txt").write_text(text)
        compared, (inspected,) = hchunk.compare_tokenizers(path, data), hchunk.inspect_tokenizers(path, data)
        verdicts = compared["tokenizers"][str(path)]["loses"], inspected["loses"], "loses" in str(compared["warnings"])
        assert list(map(bool, verdicts)) == [text == lost] * 3


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("alphabet", "added a token for each of the 252 bytes that had none"),
        ("lower case", "dropped a normalizer that can change text (Lowercase)"),
        ("stripping", "(Strip)"),
        ("a space for each word", "(WhitespaceSplit)"),
        ("bases", "254 bytes that had none and dropped a pre-tokenizer"),
    ],
)
def test_a_mended_tokenizer_keeps_the_ids_of_its_own_text_and_spells_any_other(name, notice, tmp_path, caplog):
    make, kept, _ = PARTLY[name]
    tokenizer = hchunk.train_tokenizer([kept.encode()], {"source": str(saved(stock := make(), tmp_path))})
    assert (tokenizer.loses, tokenizer.encode(kept)) == (None, stock.encode(kept).ids)
    assert tokenizer.decode(tokenizer.encode(ANY)) == ANY
    assert notice in caplog.text


@pytest.mark.parametrize("name", ["lower case", "replacing", "a space for each word", "bases", "words", "wordpiece"])
def test_an_arm_is_refused_a_tokenizer_that_changes_its_text(name, tmp_path):
    make, kept, lost = PARTLY[name]
    settings = TokenizerConfig(source=str(saved(make(), tmp_path)))
    with pytest.raises(HchunkError, match="it loses bytes"):
        admitted(make_tokenizer(settings, [kept.encode(), lost.encode()]), settings)
