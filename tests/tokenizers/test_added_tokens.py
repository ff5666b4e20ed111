import random

import pytest
import tokenizers
from tokenizers import AddedToken

import hchunk
from hchunk.tokenizers import load_tokenizer
from tests.tokenizers.cases import gemma, saved, sentencepiece, stock_bpe, trained

STYLES = {
    "byte-level": stock_bpe,
    "byte-level unigram": lambda: tokenizers.Tokenizer.from_str(trained(kind="unigram", vocab_size=400).to_json()),
    "gemma": gemma,
    "llama": lambda: sentencepiece("BPE", metaspace=False),
    "unigram": lambda: sentencepiece("Unigram", metaspace=True),
}
NAMES = [*"▁ \n\t!é学Ġ\u00a0", "▁▁", "▁a", "a▁b", "  ", "\n\n", " a", "café", "Ġt", "<x>", "<s>", "<0x0A>"]
FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


@pytest.mark.parametrize("style", STYLES)
def test_added_tokens_of_every_kind_account_for_each_byte_once(style, tmp_path):
    draw, plain = random.Random(0), STYLES[style]().to_str()
    for name in NAMES * 2:
        stock, names = tokenizers.Tokenizer.from_str(plain), [name, draw.choice(NAMES)]
        stock.add_tokens([AddedToken(name, **{flag: draw.random() < 0.4 for flag in FLAGS}) for name in names])
        tokenizer = load_tokenizer(saved(stock, tmp_path))
        assert (tokenizer.loses, tokenizer.vocab_size) == (None, stock.get_vocab_size()), names
        texts = ["".join(draw.choices(NAMES + [*names, " ", " t"] * 5, k=12)).encode() + b"\xe9" for _ in range(8)]
        for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
            assert (tokenizer.decode(ids), tokenizer.units(ids)[1][-1]) == (text, len(text))
            assert tokenizer.special.isdisjoint(ids.tolist())


@pytest.mark.parametrize("style", ["byte-level", "gemma"])
@pytest.mark.parametrize("normalized", [False, True])
def test_an_added_token_that_loses_nothing_is_used_as_the_library_uses_it(style, normalized, tmp_path):
    stock, text = STYLES[style](), "a    b\n\n\tcafé 学 ab abab"
    stock.add_tokens([AddedToken(name, normalized=normalized) for name in ("▁▁", "\n\n", "\t", "café", "学")])
    stock.add_tokens([AddedToken("ab", single_word=True, normalized=normalized)])
    assert hchunk.load_tokenizer(saved(stock, tmp_path)).encode(text) == stock.encode(text).ids


def test_the_library_reads_a_saved_tokenizer_as_hchunk_does(tmp_path):
    stock, text = stock_bpe(), "the  <x> café!"
    stock.add_tokens([AddedToken("<x>", lstrip=True, rstrip=True), "é", AddedToken("!", special=True)])
    assert stock.decode(stock.encode(text).ids) == "the<x>caf\ufffd"
    tokenizer = hchunk.train_tokenizer([], {"source": str(saved(stock, tmp_path))}, out=tmp_path / "again.json")
    again, ids = tokenizers.Tokenizer.from_file(str(tmp_path / "again.json")), tokenizer.encode(text)
    assert (tokenizer.loses, again.encode(text).ids, again.decode(ids)) == (None, ids, text)
    assert again.get_vocab() == stock.get_vocab()
