"""Other formats, each against its own library."""

import json
import random
from itertools import product

import pytest
import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tiktoken_ext import openai_public
from tokenizers.implementations import ByteLevelBPETokenizer

import hchunk
from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.tokenizers.making import anchored_source
from hchunk.tokenizers.sources import load_source
from tests.helpers import AWKWARD, prose
from tests.tokenizers.cases import HINDI, VERBATIM, ranks, sentencepiece_model, stock_bpe, tiktoken_file

TEXTS = [
    prose(77, 60),
    f"{HINDI} 學而 🙂 Caf\u00e9 e\u0301 \ufb01",
    "  def f(x):\n\n        return <sep>x + 1234567  \n\t \r\n  ",
    "DON'T camelCase a/b/\n/ <s></s><unk><|endoftext|>",
    "",
]
FALLS_BACK = VERBATIM | {"byte_fallback": True}
SETTINGS = {
    "normalising": {},
    "lower-case": {"normalization_rule_name": "nmt_nfkc_cf", "byte_fallback": True},
    "no-fallback": VERBATIM,
    "llama": FALLS_BACK | {"split_digits": True, "allow_whitespace_only_pieces": True},
    "no-prefix": FALLS_BACK | {"add_dummy_prefix": False},
    "symbols": FALLS_BACK | {"user_defined_symbols": ["<sep>", "\n", "▁▁▁▁", "(x)"]},
}


def ids_of(source, texts=TEXTS):
    """The ids from `source`, and those from the `tokenizers` library on the tokenizer.json that hchunk makes of it."""
    ours, stock = hchunk.load_tokenizer(source), tokenizers.Tokenizer.from_str(load_source(str(source)).to_json())
    stock.encode_special_tokens = True
    return [ours.encode(text) for text in texts], [stock.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_sentencepiece_model_gives_sentencepiece_s_ids(kind, name, tmp_path):
    path = sentencepiece_model(tmp_path, model_type=kind, **SETTINGS[name])
    expected, (ours, stock) = SentencePieceProcessor(str(path)).encode(TEXTS), ids_of(tmp_path)
    assert ours == expected
    # The stock library lets text spell a Unigram's special tokens.
    assert list(map(sorted, stock[:3])) == list(map(sorted, expected[:3]))
    tokenizer, text = hchunk.load_tokenizer(path), b"".join(AWKWARD.values()) + " ▁<0x41> ".encode()
    assert (tokenizer.decode(tokenizer.encode(text)) == text) == (name in ("llama", "no-prefix", "symbols"))
    assert bool(tokenizer.loses) == (name in ("normalising", "lower-case", "no-fallback"))


def test_runs_of_spaces_with_equal_scores_merge_as_in_sentencepiece(tmp_path):
    path = sentencepiece_model(tmp_path, model_type="bpe", **FALLS_BACK)
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for length in (2, 4, 8, 3, 5, 7, 6):
        model.pieces.add(piece="▁" * length, score=-1e9)
    path.write_bytes(model.SerializeToString())
    texts = [f"x{' ' * length}{prose(length, 2)}" for length in range(30)]
    assert ids_of(path, texts)[1] == SentencePieceProcessor(str(path)).encode(texts)


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_a_tiktoken_file_gives_tiktoken_s_ids_under_a_named_or_a_written_pattern(name, tmp_path, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks())
    library = tiktoken.Encoding(**getattr(openai_public, name)() | {"explicit_n_vocab": None})
    expected = [library.encode_ordinary(text) for text in TEXTS]
    (folder := tmp_path / "c#").mkdir()
    path = tiktoken_file(folder / "tokenizer.model", end=b"\r\n")
    assert ids_of(f"{folder}#{name}") == ids_of(f"{path}#{library._pat_str}") == (expected, expected)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_in_any_order_merge_as_in_tiktoken(seed, tmp_path):
    draw, words = random.Random(seed), [bytes(word) for size in range(2, 6) for word in product(b"ab", repeat=size)]
    tokens = {token: rank for rank, token in enumerate([bytes([n]) for n in range(256)] + draw.sample(words, 40))}
    texts = ["".join(draw.choices("ab ", [5, 5, 1], k=60)) for _ in range(40)]
    library = tiktoken.Encoding("", pat_str=r"\S+|\s", mergeable_ranks=tokens, special_tokens={})
    source = rf"{tiktoken_file(tmp_path / 'a.tiktoken', tokens)}#\S+|\s"
    assert ids_of(source, texts)[0] == [library.encode_ordinary(text) for text in texts]


@pytest.mark.parametrize("name", ["", "vocab.json", "merges.txt"])
def test_a_vocabulary_with_its_merges_gives_the_ids_of_tokenizers(name, tmp_path):
    library = ByteLevelBPETokenizer(*stock_bpe().model.save(str(tmp_path)))
    assert ids_of(tmp_path / name) == ([library.encode(text).ids for text in TEXTS],) * 2
    assert load_source(str(tmp_path / name)).special == {library.token_to_id("<|endoftext|>")}
    with pytest.raises(HchunkError, match="is part of an input"):
        hchunk.train_tokenizer([], {"source": str(tmp_path / name)}, out=tmp_path / "vocab.json")


def test_the_settings_beside_a_vocabulary_count(tmp_path):
    library = ByteLevelBPETokenizer(*stock_bpe().model.save(str(tmp_path)), add_prefix_space=True)
    settings = {"add_prefix_space": True, "added_tokens_decoder": {"400": {"content": "<new>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert hchunk.load_tokenizer(tmp_path).encode(TEXTS[0] + "<new>") == [*library.encode(TEXTS[0]).ids, 400]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "OtherTokenizer"}')
    with pytest.raises(HchunkError, match="holds no pattern"):
        hchunk.load_tokenizer(tmp_path)


def test_a_pattern_stays_as_written_when_its_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tiktoken_file(tmp_path / "a.tiktoken")
    assert anchored_source(TokenizerConfig(source="a.tiktoken#//|#|.")).source == f"{path}#//|#|."


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a.tiktoken", "a.tiktoken: holds no pattern.*SOURCE#PATTERN.*cl100k_base"),
        ("a.tiktoken#cl100k", '"cl100k" is not the name of a pattern'),
        ("a.tiktoken#(", "not a regular expression"),
        (r"a.tiktoken#\w+", "leaves some text out"),
        ("few.tiktoken#gpt2", "few.tiktoken: .* each of the 256 bytes"),
        ("cut.tiktoken#gpt2", "cut.tiktoken: line 2 is not"),
        ("tokenizer.model#gpt2", "only a tiktoken file or a merges.txt takes"),
        ("cut.model", "cut.model: not a tokenizer.json, a SentencePiece model"),
        ("lone/merges.txt", "needs its vocab.json"),
        ("words", "not a byte-level BPE"),
        ("two", "two: has several tokenizers. Name one of: a.model, b.model"),
        ("empty", "empty: has no tokenizer.json, and no other"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiktoken_file(tmp_path / "a.tiktoken")
    files = {"few.tiktoken": b"YQ== 0", "cut.tiktoken": b"YQ== 0\nYg", "lone/merges.txt": b"a b", "empty/a": b""}
    files |= {"words/merges.txt": b"a b</w>", "words/vocab.json": b"{}", "two/a.model": b"", "two/b.model": b""}
    files["cut.model"] = sentencepiece_model(tmp_path, model_type="char").read_bytes()[:99]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(HchunkError, match=message):
        hchunk.load_tokenizer(source)
