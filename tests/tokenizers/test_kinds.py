import json
import os
import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import hchunk
from hchunk.config import TokenizerConfig
from hchunk.tokenizers import load_tokenizer, make_tokenizer
from tests.helpers import STORED, prose
from tests.tokenizers.cases import ANY_BYTES, HINDI, LOSSLESS, TEXTS, trained


def cut_up(tokenizer, text):
    return [tokenizer.pieces[token].decode() for token in tokenizer.encode_lossily([text.encode()])[0]]


def words(text, **keys):
    """With tokens to spare, each word of the one training text becomes a token."""
    return cut_up(make_tokenizer(TokenizerConfig(**keys), [text.encode()]), text)


@pytest.mark.parametrize("name", LOSSLESS)
@settings(max_examples=40)
@given(st.lists(ANY_BYTES, max_size=4))
def test_any_bytes_round_trip_and_each_is_in_one_unit(name, texts):
    tokenizer = trained(**LOSSLESS[name])
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert len(ids) <= tokenizer.most_tokens(len(text))
        firsts, ends = tokenizer.units(ids)
        assert [len(tokenizer.decode(ids[:after])) for after in [*firsts, len(ids)][1:]] == ends.tolist()
        assert all(start < end for start, end in pairwise([0, *ends]))
        assert [*tokenizer.starts(ids), len(text)] == [0, *ends]


@pytest.mark.parametrize("character", [b"a", b" ", b"\n", b"7", b"\xff", b"\0", "中".encode()])
@pytest.mark.timeout(60)  # A time that grew with the square of the length would be many minutes.
def test_a_long_run_of_one_character_round_trips(character):
    text = character * ((2_000_000 if character == b"a" else 500_000) // len(character))
    assert trained().decode(trained().encode([text])[0].tolist()) == text


@pytest.mark.parametrize("name", LOSSLESS)
def test_the_saved_file_gives_the_same_ids_in_stock_tokenizers_and_when_loaded_again(name, tmp_path):
    tokenizer = trained(**LOSSLESS[name])
    stock = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    text = " " + prose(5) + HINDI + " <|endoftext|>\r\n\t 12345 🙂\n\nnext\n  indented\n" + "x" * 500
    (ids,) = tokenizer.encode([text.encode()])
    assert stock.encode(text).ids == ids.tolist()
    assert stock.decode(ids.tolist()) == text
    (tmp_path / "saved.json").write_text(tokenizer.to_json())
    assert load_tokenizer(tmp_path / "saved.json").to_json() == tokenizer.to_json()
    assert pickle.loads(pickle.dumps(tokenizer)).encode([text.encode()])[0].tolist() == ids.tolist()


@pytest.mark.parametrize("name", ["bpe", "superbpe", "unigram", "wordpiece", "word"])
def test_training_gives_the_same_tokenizer_every_time_and_it_compresses(name):
    tokenizer, text = trained(**LOSSLESS[name]), prose(5).encode()
    assert trained.__wrapped__(**LOSSLESS[name]).to_json() == tokenizer.to_json()
    assert len(tokenizer.encode([text])[0]) < len(text) / 4


def test_another_process_trains_the_same_tokenizers(tmp_path):
    (text := tmp_path / "text").write_bytes(b"".join(TEXTS))
    kinds = ["bpe", "superbpe", "unigram", "wordpiece", "word", "char", "kmer"]
    script = f"""
import sys, hchunk
for kind in {kinds}:
    hchunk.train_tokenizer(sys.argv[1], ["kind=" + kind, "vocab_size=400"], out=sys.argv[1] + "." + kind)
"""
    # The seed of string hashes, and so the order of sets, must differ from this process's.
    subprocess.run([sys.executable, "-c", script, text], check=True, env=os.environ | {"PYTHONHASHSEED": "random"})
    for kind in kinds:
        hchunk.train_tokenizer(text, [f"kind={kind}", "vocab_size=400"], out=tmp_path / kind)
        assert (tmp_path / kind).read_bytes() == text.with_suffix(f".{kind}").read_bytes()


def test_combining_marks_stay_with_their_letters_by_default_alone():
    assert [word.strip() for word in words(HINDI)] == HINDI.split()
    assert len(words(HINDI, pretokenizer="gpt2")) > len(words(HINDI, pretokenizer="gpt4")) > 10


def test_the_gpt2_pattern_splits_as_the_library_s_own():
    text = "He's   GONE'S 12345, (a)\n\n\tx  7 café!? \r\n"
    own = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    assert words(text, pretokenizer="gpt2") == [text[start:end] for _, (start, end) in own]
    assert words(text, pretokenizer="none") == [text]


@pytest.mark.parametrize("keys", [{}, {"pretokenizer": "gpt2"}, {"pretokenizer": "none"}, {"kind": "superbpe"}])
@pytest.mark.parametrize(
    ("digits", "groups"), [("single", [*"1234567"]), ("left", ["123", "456", "7"]), ("right", ["1", "234", "567"])]
)
def test_digits_are_grouped_as_asked(keys, digits, groups):
    assert words("a1234567b", digits=digits, **keys) == ["a", *groups, "b"]


def test_a_prefix_space_makes_first_words_like_the_others():
    text = "one two\n\none\n two"
    assert words(text, prefix_space="start") == [" one", " two", "\n\n", "one", "\n", " two"]
    assert words(text, prefix_space="lines") == [" one", " two", "\n\n", " one", "\n", " ", " two"]


def test_superbpe_starts_as_bpe_then_joins_up_to_four_words_but_no_digits():
    lines = [f"one two three four five six seven {n % 7}000 {prose(n, 12)}".encode() for n in range(300)]
    bpe, first, both = (
        make_tokenizer(TokenizerConfig(**keys), lines)
        for keys in (
            {"vocab_size": 700},
            {"vocab_size": 450},
            {"kind": "superbpe", "vocab_size": 700, "transition": 450},
        )
    )
    assert both.vocab_size == 700
    assert both.pieces[:450] == first.pieces
    assert max(len(piece.split()) for piece in both.pieces) == 4
    assert all(piece.isdigit() and len(piece) <= 3 for piece in both.pieces if set(piece) & set(b"0123456789"))
    assert sum(map(len, both.encode(lines))) < 0.8 * sum(map(len, bpe.encode(lines)))


def test_unigram_explains_its_text_better_than_bpe_and_the_library_s_trainer():
    text, size = prose(0, 3000), 320

    def bits(ids):
        counts = np.unique(ids, return_counts=True)[1]
        return -(counts * np.log2(counts / counts.sum())).sum()

    ours, bpe = (
        make_tokenizer(TokenizerConfig(kind=kind, vocab_size=size), [text.encode()]) for kind in ("unigram", "bpe")
    )
    stock, alphabet = tokenizers.Tokenizer.from_str(ours.to_json()), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    stock.train_from_iterator(
        [text], tokenizers.trainers.UnigramTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    assert ours.vocab_size == size
    assert bits(ours.encode([text.encode()])[0]) < min(
        bits(bpe.encode([text.encode()])[0]), bits(stock.encode(text).ids)
    )


def test_wordpiece_takes_the_longest_match():
    tokenizer, word = trained(kind="wordpiece"), b" " + prose(3, 12).replace(" ", "")[:-2].encode()
    for token in tokenizer.encode([word])[0]:
        assert tokenizer.pieces[token] == max((piece for piece in tokenizer.pieces if word.startswith(piece)), key=len)
        word = word.removeprefix(tokenizer.pieces[token])


def test_lists_fall_back_to_bytes_or_count_what_they_lose():
    dna = [b"ACGTTTACG" * 5]
    exact, lossy = (make_tokenizer(TokenizerConfig(kind="kmer", k=3, byte_fallback=on), dna) for on in (True, False))
    assert cut_up(exact, "TTTACGNNAC") == ["TTT", "ACG", "N", "N", "A", "C"]
    assert (exact.loses, exact.counts([b"TTTACGNNAC"])[1]) == (None, 0)
    assert cut_up(lossy, "TTTACGNNAC") == ["TTT", "ACG", "[UNK]", "[UNK]"]
    assert lossy.loses
    assert lossy.counts([b"TTTACGNNAC"])[1] == 2
    assert cut_up(trained(kind="char"), "學而a") == ["學", "而", "a"]


def test_the_default_bpe_is_saved_as_released():
    released = json.loads((STORED / "format-1/bpe/tokenizer.json").read_bytes())
    now = make_tokenizer(TokenizerConfig(vocab_size=280), TEXTS).spec
    for spec in (released, now):
        del spec["model"]["vocab"], spec["model"]["merges"]
    assert now == released
    assert TokenizerConfig().model_dump() == {"kind": "bpe", "vocab_size": 8192, "max_bytes": 50_000_000}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"k": 3}, "k does not apply to the kind bpe"),
        ({"kind": "unigram", "dropout": 0.1}, "dropout does not apply"),
        ({"source": "a.json", "digits": "single"}, "digits does not apply to a tokenizer from a source"),
        ({"kind": "superbpe", "cut_to": 4096}, "a plain BPE is left"),
        ({"kind": "superbpe", "transition": 9000}, "under vocab_size"),
        ({"kind": "word", "pretokenizer": "none"}, "needs a pretokenizer"),
        ({"dropout": 0.1, "trim_residues": True}, "use one of them"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        TokenizerConfig(**keys)
