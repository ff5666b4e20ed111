import re
from random import Random

import numpy as np
import pytest
from hypothesis import given

import hchunk
from hchunk import HchunkError
from hchunk.evaluation import labels
from tests.helpers import prose, write_jsonl
from tests.tokenizers.cases import ANY_BYTES

EVERY = "frequency,length,kind,repeats,window,position,noise,tokenization"
TEXTS = [prose(seed, 8)[:50] + " 12, zzz é" for seed in range(500, 530)]


@pytest.fixture(scope="module")
def results(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by")
    (folder / "words.txt").write_text(prose(0, 5000))
    return hchunk.evaluate(run, write_jsonl(folder / "a.jsonl", TEXTS), by=EVERY, words=folder / "words.txt")


def test_the_labels_of_a_sentence():
    text = "The café, 42\0".encode() + b"\xffreading"

    def shown(found):
        return "".join(map(str, found))

    assert shown(labels.by_kind(text)) == "0006000113622510000000"
    assert shown(labels.by_frequency(text, {"the"})) == "0001111112222221111111"
    assert shown(labels.by_length(text)) == "0001111114444442222222"
    assert shown(labels.by_kind("学。".encode())) == "111444"
    assert shown(labels.by_letter(text)) == "0125012335666660123444"
    assert shown(labels.by_token(text, np.array([3, 6, 9, 15, 19, 22]))) == "0000001112222220000111"


@given(ANY_BYTES)
def test_each_byte_gets_one_label(text):
    for label in (labels.by_letter, labels.by_length, labels.by_kind, labels.by_repeat, labels.by_window_place):
        assert len(label(text)) == len(labels.by_frequency(text, {"a"})) == len(text)


@pytest.mark.parametrize("seed", range(5))
def test_a_byte_is_a_repeat_if_a_search_finds_its_passage_earlier(seed):
    random = Random(seed)
    text = bytes(random.choices(b"a\0c", k=60))
    text += text[seed : 20 + seed] + b"xyz"
    expected = np.zeros(len(text), dtype=int)
    for label, size in ((1, 6), (2, 16)):
        for at in range(len(text) - size + 1):
            if text.find(text[at : at + size]) < at:
                expected[at : at + size] = label
    assert labels.by_repeat(text).tolist() == expected.tolist()
    assert set(expected) == {0, 1, 2}


def test_the_frequent_words_are_the_commonest_2500():
    words = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(3000)]
    assert labels.frequent_words([" ".join(words).encode(), " ".join(words[500:]).upper().encode()]) == set(words[500:])


@pytest.mark.parametrize("by", ["frequency", "length", "kind", "repeats", "window", "position"])
def test_the_parts_sum_to_the_whole(results, by):
    for arm in results["arms"].values():
        assert sum(part["contribution"] for part in arm["by"][by].values()) == pytest.approx(arm["bits_per_byte"])
        assert sum(part["bytes"] for part in arm["by"][by].values()) == arm["bytes_scored"]
    (comparison,) = results["comparisons"]
    if by == "position":  # A token model and a byte model divide these differently.
        assert by not in comparison["by"]
    else:
        assert sum(part["difference"] for part in comparison["by"][by].values()) == pytest.approx(
            comparison["difference"]
        )


def test_a_part_is_the_cost_of_its_own_bytes(run, results):
    model, expected, frequent = hchunk.load(run / "hnet"), 0, prose(0, 5000)[:-2].split()
    for text in TEXTS:
        score, at = model.score(text), text.index(" zzz")
        expected += score.bits[(score.ends > at) & (score.ends <= at + 4)].sum() + score.bits[score.ends > at + 4].sum()
        cut_short = text[: text.index(" 12,")].rpartition(" ")
        if cut_short[2].isalpha() and cut_short[2] not in frequent:
            expected += score.bits[(score.ends > len(cut_short[0])) & (score.ends <= at - 4)].sum()
    assert results["arms"]["hnet"]["by"]["frequency"]["other words"]["bits"] == pytest.approx(expected, rel=1e-4)


def test_noise_is_the_same_for_each_arm_and_other_tokenizations_cost_more(results):
    bpe, hnet = (results["arms"][name] for name in ("bpe", "hnet"))
    for noise, sign in (("dropped spaces", -1), ("doubled spaces", 1), ("case", 0)):
        for arm in (bpe, hnet):
            assert arm["by"]["noise"][noise]["bytes"] == arm["bytes_scored"] + sign * bpe["by"]["noise"][noise]["slips"]
    assert min(arm["by"]["noise"]["case"]["bits_per_slip"] for arm in (bpe, hnet)) > 0
    costs = [bpe["bits_per_byte"], *(score.bits_per_byte for score in bpe["by"]["tokenization"].values())]
    assert costs == sorted(set(costs))
    assert bpe["by"]["tokenization"]["single bytes"]["bytes_per_unit"] == 1
    assert "tokenization" not in hnet["by"]


def test_each_breakdown_is_shown(results):
    cells = set(re.findall(r"<t[dh][^>]*>([^<]*)<", results._repr_html_()))
    cost = f"{results.arms['bpe'].by.tokenization['single bytes'].bits_per_byte:.4f} (1.00)"
    assert {"other words", "letter 1", "typos", "single bytes", cost} <= cells
    assert cells & {"hnet - bpe", "bpe - hnet"}


@pytest.mark.parametrize("noise", ["typos", "case"])
def test_about_one_word_in_twenty_gets_a_typo(noise):
    text = prose(0, 4000)
    noisy, typos = labels.NOISES[noise](text, Random(0))
    assert typos == sum(
        a != b for a, b in zip(*(re.findall(r"\w+", version) for version in (text, noisy)), strict=True)
    )
    assert 140 < typos < 240


def test_frequent_words_are_those_of_the_training_text_by_default(run, tmp_path):
    (tmp_path / "new.txt").write_text("zzz zzz zzz")
    parts = hchunk.evaluate(run / "bpe", tmp_path / "new.txt", by="frequency")["arms"]["bpe"]["by"]["frequency"]
    assert parts["other words"]["bytes"] == 11


def test_an_unknown_breakdown_is_refused(run):
    with pytest.raises(HchunkError, match=r'by: "size" is not one of frequency, length'):
        hchunk.evaluate(run, by="size")
