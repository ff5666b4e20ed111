"""Text that was trained on is never scored as held out."""

import random
import shutil
import textwrap

import pytest

import hchunk
from hchunk.data.corpus import overlap
from hchunk.data.corpus.overlap import folded
from tests.data.helpers import corpus_of, write
from tests.helpers import prose, write_config, write_jsonl

CYRILLIC = str.maketrans("etaoinshrdlu", "етаоинсхрдлу")


def dna(draw, size):
    return "".join(draw.choices("ACGT", k=size))


def unseen(tmp_path, train, held, context=64):
    files = [write_jsonl(tmp_path / name, texts) for name, texts in (("a.jsonl", train), ("b.jsonl", held))]
    return corpus_of(files[0], context, validation=files[1]).unseen["validation"]


@pytest.mark.parametrize("seed", range(8))
def test_a_shared_passage_is_left_out_at_any_offset_with_little_else(tmp_path, monkeypatch, seed):
    for name, value in {"SCANNED_AT_ONCE": 40, "JOB_BYTES": 900, "HELD_AT_ONCE": 700, "FOLDED_AT_ONCE": 50}.items():
        monkeypatch.setattr(overlap, name, value)
    monkeypatch.setenv("HCHUNK_WORKERS", "1")
    draw = random.Random(seed)
    shared, short = [dna(draw, draw.choice([71, 72, 200])) for _ in range(16)], dna(draw, 63)
    train = ["".join("x" * draw.randint(1, 11) + passage for passage in [*shared, short])]
    own = ["".join(draw.choices("klmn", k=draw.randint(80, 120))) for _ in range(18)]
    found = unseen(tmp_path, train, ["".join(map("".join, zip(own, [*shared, short, ""], strict=True)))], 256)
    left = b"".join(found.windows).decode()
    assert "".join(letter for letter in left if letter.isupper()) == short
    assert 0 <= found.shared.bytes - len("".join(shared)) <= 7 * 2 * 16
    assert (found.shared.passages, len(left) + found.shared.bytes) == (16, found.shared.bytes_checked)


@pytest.mark.parametrize("script", [{}, CYRILLIC], ids=["Latin", "Cyrillic"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: [text],
        lambda text: [textwrap.fill(text, 30)],
        lambda text: [text.upper()],
        lambda text: ["\ufeff  " + text.title().replace(" ", "\xa0\t").replace("\n", "\r\n")],
        lambda text: textwrap.wrap(text, 25),
    ],
    ids=["the same", "wrapped", "capitals", "other spaces", "a document a line"],
)
def test_a_shared_document_is_left_out_whole_whatever_its_spacing_or_case(tmp_path, script, change):
    texts = [prose(seed, 80).translate(script) for seed in range(7)]
    found = unseen(tmp_path, texts[:3], [texts[3], *change(texts[1]), *texts[4:]])
    assert b"".join(found.windows).decode() == "".join(texts[3:])


def test_what_is_left_beside_a_cut_is_whole_characters_of_its_own_document(tmp_path):
    draw = random.Random(0)
    before, shared, after = ("".join(chr(draw.randrange(0x4E00, 0x9000)) for _ in range(900)) for _ in range(3))
    windows = unseen(tmp_path, [shared], ["other " * 20, before + shared + after]).windows
    left = "".join(window.decode() for window, owner in zip(windows, windows.owners, strict=True) if owner)
    assert left[:897] + left[-897:] == before[:897] + after[3:]
    assert set(left) <= set(before + after)


def test_a_short_document_is_left_out_if_it_is_one_of_the_training_text_or_a_sentence_in_one(tmp_path):
    sentence, fresh = prose(0)[200:260], [prose(1), "yes", prose(0)[400:420]]
    found = unseen(tmp_path, ["Good  day", "yes please", prose(0)], [*fresh, "good day\n", sentence])
    assert b"".join(found.windows).decode() == "".join(fresh)


def test_folding_keeps_bytes_that_are_no_characters():
    assert folded(b"A \xff\xc3\x89\n\xe4") == b"a\xff\xc3\xa9\xe4"


def test_text_that_is_split_off_does_not_match_itself(tmp_path):
    corpus = corpus_of(write(tmp_path / "a.txt", dna(random.Random(2), 100_000).encode()))
    assert (corpus.overlaps["validation"]["bytes"], corpus.warnings) == (0, [])


def test_eval_scores_only_what_was_not_trained_on_and_says_how_much_was(run):
    trained, fresh = [prose(seed, 120).upper() for seed in (1, 2)], [prose(900, 120)]
    mixed, clean = (hchunk.evaluate(run, texts) for texts in (trained + fresh, fresh))
    assert mixed.arms == clean.arms
    size = len("".join(trained))
    assert mixed.overlap["bpe"] == {"passages": 2, "bytes": size, "bytes_checked": size + len(fresh[0])}
    assert mixed.warnings[0].startswith(f"{size / (size + len(fresh[0])):.2%} of the scored text is also in the train")


def test_the_training_text_itself_gets_scores_and_no_verdict(run):
    results = hchunk.evaluate(run, texts := [prose(seed, 120) for seed in (1, 2)])
    assert results.arms["bpe"].bytes_scored == len("".join(texts))
    assert results.withheld[0].startswith("100% of the scored text is also in the training text")


@pytest.mark.usefixtures("no_plots")
def test_train_and_eval_leave_out_the_same_and_eval_withholds_where_it_cannot(tmp_path):
    config = write_config(tmp_path)
    fresh = [prose(seed, 60) for seed in range(900, 912)]
    test = write_jsonl(tmp_path / "held.jsonl", [*fresh, prose(1, 120)])
    results = hchunk.train(config, [f"data.test={test}", "flops=2e8"], out=tmp_path / "run")
    assert results.arms["hnet"].bytes_scored == len("".join(fresh))
    assert hchunk.evaluate(tmp_path / "run").comparisons == results.comparisons
    shutil.move(tmp_path / "corpus.jsonl", tmp_path / "gone.jsonl")
    for given in (), [prose(2, 120)]:
        assert "text may have been trained on" in hchunk.evaluate(tmp_path / "run", given).withheld[0]


@pytest.mark.usefixtures("no_plots")
def test_what_a_starting_model_trained_on_is_left_out_too(run, tmp_path):
    fresh = [prose(seed, 60) for seed in range(900, 912)]
    data = {"train": [prose(seed, 60) for seed in range(800, 840)], "test": [*fresh, prose(1, 120)]}
    results = hchunk.train("finetune", [f"start_from={run / 'bpe'}", "flops=2e8"], data=data, out=tmp_path)
    assert results.arms["tuned"].bytes_scored == len("".join(fresh))
    assert hchunk.evaluate(tmp_path).arms["tuned"].bytes_scored == len("".join(fresh))
