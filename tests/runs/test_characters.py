"""An H-Net that takes one step for a character, from its plan to its boundaries."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

import hchunk
from hchunk import HchunkError
from hchunk.boundaries.stitching import Window
from hchunk.data.corpus.documents import Document
from hchunk.evaluation.chunks import main_starts
from hchunk.evaluation.scoring import tally
from hchunk.model.chunkers.router import entropy_increase
from hchunk.model.sequences import pack
from hchunk.report.explorer import _costs
from tests.data.helpers import windows_of
from tests.helpers import plan_of, prose, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("no_figures")

HAN = str.maketrans("etaoinshrdlu", "的一是不了人我在有他這中")
KEYS = ["flops=1e9", "curve.points=1", "arms.bpe.layout=[T1]", "arms.hnet.layout=[C1, [T1], C1]"]
# It fits in a window, and has characters that the model has no id for.
TEXT = "的一 是龘不了 a人我é在 有他 這中的.".encode()


def han(seed, words=60):
    return prose(seed, words).translate(HAN)


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    path = write_config(tmp_path_factory.mktemp("characters"))
    write_jsonl(path.with_name("corpus.jsonl"), [han(seed) for seed in range(240)])
    return path


@pytest.fixture(scope="module")
def trained(chinese, no_plots):
    hchunk.train(chinese, KEYS, out=chinese.parent / "run")
    return chinese.parent / "run"


@pytest.fixture(scope="module")
def model(trained):
    return hchunk.load(trained / "hnet", device="cpu")


def hnet_of(config, *keys):
    return plan_of(config, *KEYS, *keys).arms["hnet"]


def unit_ends(text):
    """Where each of the model's units ends: after a character that it knows, and after each byte of any other."""
    sizes = [[3] if ord(one) in HAN.values() else [1] * len(one.encode()) for one in text.decode()]
    return np.concatenate(sizes).cumsum()


def routed_ends(model, text):
    """The offsets after the units at which the network's own router starts a chunk."""
    (chunks,) = model.module(pack(model._inner.tokenizer.encode([text]), read_last=True)).chunks
    return unit_ends(text)[(chunks.p[1:] > 0.5).numpy()].tolist()


def test_the_text_decides_whether_an_h_net_reads_characters_and_its_rate(config, chinese):
    english, plan = hnet_of(config).model, hnet_of(chinese)
    assert (english.arm.characters, english.arm.chunker.bytes_per_chunk, len(english.tokenizer.pieces)) == (
        False,
        5,
        256,
    )
    arm, text = plan.model.arm, b"".join(plan.corpus.sample)
    assert sorted(plan.model.tokenizer.pieces[256:]) == sorted(chr(point).encode() for point in HAN.values())
    assert arm.bytes_per_position == pytest.approx(len(text) / len(text.decode()), abs=1e-3)
    assert (arm.stage_rate, arm.chunker.bytes_per_chunk) == pytest.approx((3, 3 * arm.bytes_per_position))


@pytest.mark.parametrize(
    ("key", "characters", "rate"),
    [
        ("arms.hnet.characters=false", False, 5),
        ("arms.hnet.chunker.bytes_per_chunk=5", True, 5),
        ("arms.hnet.chunker.bytes_per_chunk=3", False, 3),
        ("arms.hnet.chunker.kind=entropy", False, 5),
        ("arms.bpe.tokenizer.vocab_size=258", False, 5),
        ("recipe=lean-lookup", False, 5),
    ],
)
def test_a_given_rate_is_kept_and_bytes_remain_where_characters_cannot_serve(chinese, key, characters, rate):
    arm = hnet_of(chinese, key).model.arm
    assert (arm.characters, arm.bytes_per_position > 1, arm.chunker.bytes_per_chunk) == (characters, characters, rate)


def test_a_chunker_that_must_read_bytes_meets_a_router_that_does_too(chinese):
    arms = plan_of(chinese, *KEYS, "arms.other.chunker.kind=entropy", "arms.other.layout=[C1, [T1], C1]").config.arms
    assert [arm.characters for arm in arms.values()] == [False] * 3


def test_a_sweep_over_vocabularies_has_one_h_net_and_trains_it_for_each_alphabet(chinese, tmp_path, inline_workers):
    fixed = ["arms.hnet.ngram_rows=500", "arms.hnet.output_rows=300", "arms.bpe.ngram_rows=400", "flops=1e8"]
    result = hchunk.sweep(chinese, [*KEYS[1:], *fixed, "arms.bpe.tokenizer.vocab_size=267,300"], out=tmp_path)
    assert sorted(row.arm for row in result.ranking) == ["bpe", "bpe", "hnet", "hnet"]
    assert {len(hchunk.load(folder).module.head.weight) for folder in tmp_path.glob("*/hnet")} == {267, 268}


def test_both_arms_train_on_the_same_windows_and_the_stride_control_reads_characters_too(chinese):
    arms = plan_of(chinese, *KEYS, "controls=true").arms
    texts = [[arm.model.tokenizer.decode(window.ids) for window in arm.first_batch()] for arm in arms.values()]
    assert all(own == texts[0] for own in texts)
    assert [window.size for window in arms["hnet"].first_batch()] == list(map(len, texts[0]))
    assert arms["stride"].model.tokenizer.pieces == arms["hnet"].model.tokenizer.pieces
    assert arms["stride"].bytes_per_unit == arms["hnet"].bytes_per_unit


def test_a_run_names_its_units_meets_its_rate_and_its_saved_config_plans_the_same_arms(trained):
    results, saved = hchunk.evaluate(trained), plan_of(trained / "config.yaml")
    hnet = results.arms["hnet"]
    assert (hnet.units, hnet.reads_tokens, results.withheld) == ("learned chunks", False, [])
    assert "read whole characters, and only rare ones byte by byte (hnet)" in results.notes[0]
    assert hnet.bytes_scored == results.arms["bpe"].bytes_scored
    assert hnet.bytes_per_unit == pytest.approx(saved.config.arms["hnet"].chunker.bytes_per_chunk, rel=0.1)
    assert saved.config.arms["hnet"].model_dump() == hchunk.load(trained / "hnet")._inner.arm.model_dump()


def test_a_score_has_one_cost_for_each_unit_and_the_chain_rule_gives_the_same(model):
    score = model.score(TEXT)
    assert score.ends.tolist() == unit_ends(TEXT).tolist()
    by_bytes = -sum(math.log2(model.next_byte_probabilities(TEXT[:at])[TEXT[at]]) for at in range(6))
    assert by_bytes == pytest.approx(score.bits[:2].sum(), abs=0.05)


def test_a_window_that_ends_inside_a_character_pays_only_for_its_own_bytes(model):
    whole, cut = tally(model._inner, ["的一".encode(), "的一".encode()[:-1]]).bits
    assert cut <= whole


def test_boundaries_lie_after_the_character_at_which_the_router_starts_a_chunk(model):
    ends = routed_ends(model, TEXT)
    assert 2 < len(ends) < len(TEXT.decode())
    assert model.boundaries(TEXT, shift=0) == [sorted({0, *(end - 1 for end in ends)})]
    fronts = np.cumsum([0, *(len(one.encode()) for one in TEXT.decode())])
    predicted = sorted({0, *(fronts[fronts <= end][-1] for end in ends if end < len(TEXT))})
    assert model.boundaries(TEXT) == [predicted] == [model.embed(TEXT).spans[:, 0].tolist()]
    (starts,) = main_starts(model._inner, windows_of([Document("", TEXT)], 64), "float32")
    assert starts.tolist() == [0, *(end for end in ends if end < len(TEXT))]


def test_a_long_text_is_cut_into_whole_characters_at_the_models_rate(model):
    text = han(999, 400).encode()
    (starts,) = model.boundaries(text)
    assert all(text[at] & 0xC0 != 0x80 for at in starts)
    assert len(text) / len(starts) == pytest.approx(model._inner.arm.chunker.bytes_per_chunk, rel=0.2)


def test_generation_marks_the_chunks_that_boundaries_finds(model):
    prompt = "的一 ".encode()
    marked = "".join(model.stream(prompt, 40, seed=0, top_k=8, marks=True))
    text = prompt + marked.replace("¦", "").encode()
    sizes = np.cumsum([len(prompt), *(len(chunk.encode()) for chunk in marked.split("¦"))])
    assert sizes[1:-1].tolist() == [at for at in model.boundaries(text)[0] if at >= len(prompt)] != []


def test_why_accounts_for_every_bit(trained):
    hnet = hchunk.evaluate(trained, why=True).arms["hnet"]
    for parts in (hnet.by.chunk, hnet.by.kind):
        assert sum(part.bytes for part in parts.values()) == hnet.bytes_scored
        assert sum(part.contribution for part in parts.values()) == pytest.approx(hnet.bits_per_byte)


def test_the_space_rule_and_the_guidance_take_no_character_for_a_byte(chinese):
    of_bytes, of_characters = (
        hnet_of(chinese, "arms.hnet.chunker.kind=space", f"arms.hnet.characters={reads}").initial_model()
        for reads in ("false", "true")
    )
    text = "ab 的一 c是".encode()
    counts = [len(hchunk.Model(own, "float32").boundaries(text, shift=0)[0]) for own in (of_bytes, of_characters)]
    assert (of_characters.arm.characters, counts[0]) == (True, counts[1])
    entropy, targets, position = torch.rand(4), torch.tensor([97, 0x180, 0x2BF, 0x380]), torch.arange(4)
    assert torch.equal(*(entropy_increase(entropy, targets, position, unit) for unit in ("character", "byte")))


def test_a_fine_tune_keeps_the_characters_on_any_text_and_a_byte_model_keeps_its_bytes(trained, run, config, chinese):
    def tuned(start, corpus, *keys):
        keys += f"start_from={start / 'hnet'}", f"data.train={corpus.with_name('corpus.jsonl')}", "flops=1e9"
        return hchunk.Model(plan_of("finetune", *keys).arms["tuned"].initial_model(), "float32")

    for start, corpus in (trained, config), (run, chinese):
        before = hchunk.load(start / "hnet", device="cpu")
        assert tuned(start, corpus).score(TEXT).bits == pytest.approx(before.score(TEXT).bits, abs=1e-4)
    with pytest.raises(HchunkError, match=r"arms\.tuned: chunker\.bytes_per_chunk: should be over 3\."):
        tuned(trained, chinese, "arms.tuned.chunker.bytes_per_chunk=3")


def test_the_explorer_shares_a_characters_cost_among_its_bytes(model):
    (row,) = _costs(
        model._inner, "float32", [Window(0, "", 0, TEXT, is_last=True)], model._inner.tokenizer.encode([TEXT])
    )
    assert row[1:4] == pytest.approx([model.score(TEXT).bits[0] / 3] * 3, abs=1e-4)
    assert row.sum() == pytest.approx(model.score(TEXT).bits.sum())


def test_the_characters_survive_conversion_and_a_wrong_list_is_refused(trained, model, tmp_path):
    theirs = hchunk.convert(trained / "hnet", out=tmp_path / "theirs", to="transformers")
    back = hchunk.load(hchunk.convert(theirs, out=tmp_path / "back"), device="cpu")
    assert back.score(TEXT).bits == pytest.approx(model.score(TEXT).bits)

    folder = shutil.copytree(trained / "hnet", tmp_path / "edited")
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["ab"] = vocabulary.pop(next(name for name, number in vocabulary.items() if number == 256))
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(HchunkError, match=r"tokenizer\.json: should list the 256 bytes"):
        hchunk.accept(folder)
