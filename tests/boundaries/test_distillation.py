import shutil
from collections import Counter

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.tokenizers.unigram import from_chunks
from tests.helpers import AWKWARD, arm_keys, prose, random_model, write_jsonl


@pytest.fixture(scope="module")
def spaces(save_model):
    """A model whose chunks are known: each word, behind its space."""
    return save_model(random_model(**arm_keys("C", 1, "space")))


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [prose(seed) for seed in range(8)])


def test_the_tokens_are_the_bytes_and_the_commonest_chunks():
    chunks = Counter({b" of the": 9, b"\xad\xb8\xe8": 8, b"e": 7, b"x" * 300: 6, b"ab": 5, b"rare": 4})
    made = from_chunks(chunks, TokenizerConfig(vocab_size=259))
    assert {piece for piece in made.pieces if len(piece) > 1} == {b" of the", b"\xad\xb8\xe8", b"ab"}
    assert b"\xad\xb8\xe8" in [made.pieces[token] for token in made.encode(["學而".encode()])[0]]


@pytest.fixture(scope="module")
def awkward():
    return from_chunks(Counter(text[at : at + 4] for text in AWKWARD.values() for at in range(20)), TokenizerConfig())


@given(st.lists(st.binary() | st.sampled_from(list(AWKWARD.values()))).map(b"".join))
def test_any_bytes_come_back(awkward, text):
    assert awkward.loses is None
    assert awkward.decode(awkward.encode([text])[0]) == text


@pytest.mark.parametrize(("shift", "form"), [(0, " {}"), (1, "{} ")])
def test_a_model_that_chunks_words_gives_a_tokenizer_of_words(spaces, data, tmp_path, shift, form):
    made = hchunk.train_tokenizer(data, ["vocab_size=450"], from_model=spaces, shift=shift, out=tmp_path / "t.json")
    words = [form.format(word) for word, _ in Counter(prose(0).split()).most_common(12)]
    ids = made.encode("".join(words))
    assert [made.decode([token]).decode() for token in ids] == words
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "t.json"))
    text = "".join(words) + "學 🙂\r\n"
    assert (stock.encode(text).ids, stock.decode(made.encode(text))) == (made.encode(text), text)
    report = made.report
    assert report["distilled"]["vocab_size"] == report["bpe"]["vocab_size"] == made.vocab_size
    assert report["distilled"]["f1"] > max(0.9, report["bpe"]["f1"])
    assert report["distilled"]["bytes_per_token"] == pytest.approx(report["bytes_per_chunk"], rel=0.1)


def test_neither_tokenizer_sees_the_text_of_the_report(spaces, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [letter * 8 for letter in "abcdefghijklmnopqrst"])
    report = hchunk.train_tokenizer(data, from_model=spaces).report
    assert (report["bytes"], report["distilled"]["bytes_per_token"], report["bpe"]["bytes_per_token"]) == (16, 1, 1)
    assert hchunk.train_tokenizer(write_jsonl(tmp_path / "b.jsonl", ["a bc"]), from_model=spaces).report is None


@pytest.mark.usefixtures("no_plots")
def test_the_command_reads_the_models_own_text_and_its_file_can_be_an_arm(run, config, tmp_path, cli):
    out = tmp_path / "distilled.json"
    done = cli("tokenizer", "train", "--from-model", run / "hnet", "vocab_size=320", "max_bytes=2e4", "--out", out)
    assert all(words in done.stdout for words in ("distilled ", "BPE", "bytes per token", "320 tokens."))
    keys = [
        "flops=2e8",
        "data.max_bytes=10000",
        "arms.hnet=null",
        "arms.bpe.tokenizer=null",
        f"arms.bpe.tokenizer.source={out}",
    ]
    arm = hchunk.train(config, keys, out=tmp_path / "run")["arms"]["bpe"]
    assert (arm["vocab_size"], arm["bytes_per_unit"] > 1.5) == (320, True)
    assert (tmp_path / "run/bpe/tokenizer.json").read_bytes() == out.read_bytes()


def test_mistakes_are_refused_and_the_models_own_file_is_kept(run, data, tmp_path):
    folder = shutil.copytree(run / "hnet", tmp_path / "hnet")
    for message, arguments in {
        "has no chunker": {"from_model": run / "bpe"},
        "kind does not apply to --from-model": {"from_model": folder, "overrides": ["kind=bpe"]},
        "needs --from-model": {"shift": 1},
        "from -4 to 4": {"from_model": folder, "shift": 5},
        "is a file of a model": {"from_model": folder, "out": folder / "tokenizer.json", "overwrite": True},
    }.items():
        with pytest.raises(HchunkError, match=message):
            hchunk.train_tokenizer(data, **arguments)
    with pytest.raises(HchunkError, match="its training text is not at hand, so name some text"):
        hchunk.train_tokenizer(from_model=folder)
