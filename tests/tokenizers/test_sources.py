import random

import pytest
import tokenizers
from hypothesis import given, settings
from tokenizers import AddedToken, normalizers, pre_tokenizers

import hchunk
from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.tokenizers import identity, load_tokenizer, make_tokenizer
from hchunk.tokenizers.sources import locate
from tests.helpers import prose
from tests.tokenizers.cases import ANY_BYTES, from_hub, gemma, gpt2, saved, sentencepiece, stock_bpe, trained

FOREIGN = {
    "byte-level": stock_bpe,
    "add-prefix-space": lambda: stock_bpe(add_prefix_space=True),
    "llama": lambda: sentencepiece("BPE", metaspace=False),
    "mistral": lambda: sentencepiece("BPE", metaspace=True),
    "unigram": lambda: sentencepiece("Unigram", metaspace=True),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_tokenizer_that_falls_back_to_bytes_round_trips_and_gives_no_special_token(name, tmp_path):
    stock = FOREIGN[name]()
    tokenizer, special = load_tokenizer(saved(stock, tmp_path)), set(stock.get_added_tokens_decoder())
    text = "ab a " + prose(2, 30) + " 学"
    assert tokenizer.loses is None
    assert tokenizer.encode([text.encode()])[0].tolist() == stock.encode(text).ids
    again = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    assert again.encode(" ab").ids == tokenizer.encode([b" ab"])[0].tolist()
    assert again.decode(again.encode(" ab").ids) == " ab"

    @settings(max_examples=40)
    @given(ANY_BYTES)
    def check(text):
        text += b"<s><unk><|endoftext|>"
        (ids,) = tokenizer.encode([text])
        assert tokenizer.decode(ids) == text
        assert tokenizer.ends(ids)[-1] == len(text)
        assert special.isdisjoint(ids.tolist())

    check()


def test_saved_truncation_padding_and_dropout_are_ignored(tmp_path):
    stock, text = stock_bpe(), prose(1)
    expected = stock.encode(text).ids
    stock.enable_truncation(8)
    stock.enable_padding(length=5000)
    stock.model.dropout = 0.9
    assert load_tokenizer(saved(stock, tmp_path)).encode([text.encode()])[0].tolist() == expected


@pytest.mark.parametrize(
    ("keys", "cause", "unknown"),
    [({"all_bytes": False}, "no token for", 3), ({"normalizer": normalizers.NFC()}, "(NFC)", 0)],
)
def test_missing_bytes_and_nfc_are_mended_by_default(tmp_path, keys, cause, unknown):
    path = saved(stock_bpe(**keys), tmp_path)
    lossy, mended = (make_tokenizer(TokenizerConfig(source=str(path), byte_fallback=on), []) for on in (False, None))
    assert cause in lossy.loses
    assert lossy.counts(["tea 学".encode()])[1] == unknown
    text = "e\u0301 学".encode()
    assert mended.decode(mended.encode([text])[0]) == text
    assert mended.encode([prose(0).encode()])[0].tolist() == lossy.encode([prose(0).encode()])[0].tolist()


def test_other_losses_are_named_and_not_mended(tmp_path):
    lower, spaceless = stock_bpe(normalizer=normalizers.Lowercase()), stock_bpe()
    spaceless.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaceless.pre_tokenizer])
    for backend, cause in ((lower, "Lowercase"), (spaceless, "as it splits")):
        with pytest.raises(HchunkError, match=rf"tokenizer\.json: byte_fallback: .*{cause}"):
            make_tokenizer(TokenizerConfig(source=str(saved(backend, tmp_path)), byte_fallback=True), [])


def test_a_source_s_identity_follows_its_content_and_not_dropout(tmp_path):
    source = str(saved(stock_bpe(), tmp_path))
    before = identity(TokenizerConfig(source=source))
    assert identity(TokenizerConfig(source=source, dropout=0.1)) == before
    saved(stock_bpe(add_prefix_space=True), tmp_path)
    assert identity(TokenizerConfig(source=source)) != before


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "notes.json").write_text("{}")
    for name, message in {"runs/frist": "no such", "a.json": "no such", "notes.json": "not a tokenizer.json"}.items():
        with pytest.raises(HchunkError, match=f"{name}: {message}"):
            load_tokenizer(locate(name))


def test_gpt2():
    plain, spaced, special = gpt2().encode([b"Hello World", b" Hello World", b"<|endoftext|>"])
    assert (plain.tolist(), spaced.tolist()) == ([15496, 2159], [18435, 2159])
    assert 50256 not in special


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_lossy_tokenizer_encodes_as_stock_and_counts_its_unknowns(name):
    path, text = from_hub(name), "Tokenizers  lose 🙂 and 🙃."
    tokenizer, stock = load_tokenizer(path), tokenizers.Tokenizer.from_file(str(path))
    assert tokenizer.loses
    assert tokenizer.encode_lossily([text.encode()])[0].tolist() == stock.encode(text, add_special_tokens=False).ids
    assert tokenizer.counts([text.encode()])[1] == 2
    assert (tokenizer.special - {tokenizer.unknown}).isdisjoint(tokenizer.encode_lossily([b"</s> [CLS]"])[0].tolist())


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
