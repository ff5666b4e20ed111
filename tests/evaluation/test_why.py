import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch

import hchunk
from hchunk.evaluation import labels
from hchunk.evaluation.results import Comparison, PartDifference
from hchunk.evaluation.scoring import tally
from hchunk.evaluation.spans import prefix_bits
from hchunk.model.sequences import pack
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.why import SPLITS, _sentence, explained_pair
from tests.helpers import arm_keys, prose, random_model, write_jsonl
from tests.report.test_verdict import controlled

TEXTS = [prose(seed, 8)[:40] + " 12, zzzzzzzz é" for seed in range(500, 512)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("why") / "a.jsonl", TEXTS)


@pytest.fixture(scope="module")
def folders(run, save_model):
    """The shared run's arms, a model with other tokens, one with two stages, and one that has no chunks."""
    others = {"tokens": arm_keys("T", 0, tokenizer={}), "deep": arm_keys("C", 2), "flat": arm_keys("C", 0)}
    return {"bpe": run / "bpe", "hnet": run / "hnet"} | {
        name: save_model(random_model(**keys)) for name, keys in others.items()
    }


@pytest.fixture(scope="module")
def results(folders, text):
    return hchunk.evaluate(folders.values(), text, why=True, words=text)


def starts_with(model, text):
    """For each offset at which the model ends a unit, the bits of the event that a text starts with those bytes."""
    (ids,), pieces = model.tokenizer.encode([text]), model.tokenizer.pieces
    with torch.no_grad():
        p = model.network(pack([ids])).logits.double().softmax(1).numpy()
    edges, bits = np.cumsum([0, *(len(pieces[token]) for token in ids)]).tolist(), {0: 0.0}
    for last, end in enumerate(edges[1:]):
        total, before = 0, 1
        for row in range(last + 1):
            rest = text[edges[row] : end]
            if len(rest) <= model.tokenizer.longest:
                total += before * sum(p[row, token] for token, piece in enumerate(pieces) if piece.startswith(rest))
            before *= p[row, ids[row]]
        bits[end] = -math.log2(total)
    return bits


def test_a_token_model_pays_at_each_edge_what_it_would_pay_if_the_window_ended_there(run):
    model, window = ModelFolder(run / "bpe").load("cpu"), prose(7, 10).encode()[:60]
    ends = model.tokenizer.units(model.tokenizer.encode([window])[0])[1]
    (found,) = prefix_bits(model, [window], "float32")
    assert found == pytest.approx(tally(model, [window[:end] for end in ends]).bits, rel=1e-5)
    assert (hchunk.load(run / "bpe").score(window).bits.cumsum() - found).max() > 0.01


@pytest.mark.parametrize("pair", [("hnet", "bpe"), pytest.param(("tokens", "bpe"), marks=pytest.mark.slow)])
def test_a_part_of_the_gap_is_that_of_a_plain_loop_over_shared_spans(folders, results, pair):
    models, expected, spans = [ModelFolder(folders[name]).load("cpu") for name in pair], np.zeros((2, 5)), 0
    for window in map(str.encode, TEXTS):
        a, b = (starts_with(model, window) for model in models)
        for start, end in pairwise(sorted(a.keys() & b.keys())):
            part = min(labels.by_length(window)[start:end])
            expected[:, part] += (a[end] - a[start]) - (b[end] - b[start]), end - start
            spans += 1
    parts = results.between(*(folders[name].name for name in pair)).by["length"].values()
    assert [part.difference for part in parts] == pytest.approx(expected[0] / expected[1].sum(), abs=1e-5)
    assert [part.bytes for part in parts] == expected[1].tolist()
    assert len(TEXTS) < spans < expected[1].sum()


def test_every_split_of_every_pair_adds_up_and_no_score_changes(folders, text, results):
    plain = hchunk.evaluate(folders.values(), text)
    assert [pair.replace(by=None) for pair in results.comparisons] == plain.comparisons
    assert len(plain.comparisons) == 10
    for pair in results.comparisons:
        assert list(pair.by) == list(SPLITS)
        for parts in pair.by.values():
            assert sum(part.difference for part in parts.values()) == pytest.approx(pair.difference, abs=1e-12)
            assert all(part.low <= part.difference <= part.high for part in parts.values())
    for name, arm in results.arms.items():
        assert sum(part.parameters for part in arm.parts.values()) == plain.scale[name].parameters
    assert type(results).parse(json.loads(json.dumps(results))).arms["hnet"].parts["router"].parameters == 2 * 16 * 16


@pytest.mark.parametrize("name", [pytest.param("hnet", marks=pytest.mark.slow), "deep"])
def test_byte_1_is_the_first_that_a_step_of_the_main_network_can_change(folders, results, name):
    model = ModelFolder(folders[name]).load("cpu")
    main, arm = list(model.network.stages())[-1].inner, results.arms[folders[name].name]
    windows, states, flops = [model.tokenizer.encode([text.encode()])[0] for text in TEXTS], [], 0

    def bits(ids, change):
        with torch.no_grad(), main.register_forward_hook(lambda module, inputs, output: (change(output[0]), [])):
            return model.costs([ids])[0].numpy() / math.log(2)

    clean = [bits(ids, lambda z: states.append(z) or z) for ids in windows]
    expected = np.zeros((3, 6))
    for ids, own, z in zip(windows, clean, states, strict=True):
        with torch.no_grad():
            flops += model.network.training_flops(model.costs([ids])[1])
            starts = model.network.inner_states(pack([ids]), model.arm.layout.stages - 1)[1].tolist()
        from_second = (torch.arange(len(z)) > 0)[:, None]
        assert np.flatnonzero(bits(ids, lambda z, mask=from_second: z + mask) != own)[0] == starts[1]
        ablated = bits(ids, lambda z: torch.cat(states).mean(0).expand_as(z))
        for at in range(len(ids)):
            offset = at - max(start for start in starts if start <= at)
            expected[:, min(offset, 4) + (offset >= 8)] += 1, own[at], ablated[at]
    found = [[part[key] for part in arm.by[by].values()] for by, key in [("chunk", "bytes"), ("chunk", "bits")]]
    assert np.array([*found, [part.bits for part in arm.by.without_main.values()]]) == pytest.approx(expected, rel=1e-4)
    assert abs(expected[2] - expected[1]).sum() > 1
    assert sum(part.flops_per_byte for part in arm.parts.values()) * arm.bytes_scored == pytest.approx(flops)


def test_a_loaded_model_is_left_as_it_was(run, text):
    model = hchunk.load(run / "hnet")
    before, state = model.score(TEXTS[0]).bits, torch.get_rng_state()
    results = hchunk.evaluate(model, text, why=True, words=text)
    assert model.score(TEXTS[0]).bits.tolist() == before.tolist()
    assert torch.equal(state, torch.get_rng_state())
    assert all(shown in repr(results) for shown in ("no gap to split", "main network", "frequent words"))


def test_a_text_without_words_shows_only_the_splits_that_say_something(run, tmp_path, cli):
    random = np.random.default_rng(0)
    reads = write_jsonl(tmp_path / "a.jsonl", ["".join(random.choice(list("etao"), 50)) for _ in range(12)])
    shown = cli("eval", run, "--data", reads, "--why").stdout
    assert [heading in shown for heading in SPLITS.values()] == [False, False, False, True, True]


@pytest.mark.slow
def test_the_report_has_the_sentence_the_tables_and_the_plot(run, text, tmp_path):
    results = hchunk.evaluate(run, text, why=True, report=tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    assert all(part in page for part in (results.why[:30], "By place in the chunk", 'alt="Where the gap lies"'))
    assert (tmp_path / "report/why.pdf").exists()
    # The arms have one budget, so the axis must reach past it.
    assert all(tick in (tmp_path / "report/flops.svg").read_text() for tick in ("5e9", "2e10"))


@pytest.mark.parametrize(
    ("gaps", "half", "said"),
    [
        (
            (0.02, 0.08),
            0.01,
            "behind b. It loses 0.0800 on digits (10% of the text), where an even spread would put 0.0100.",
        ),
        ((-0.05, 0.15), 0.01, "put 0.0100. It gains 0.0500 on letters (90% of the text)."),
        (
            (0.07, 0.03),
            0.025,
            "where an even spread would put 0.0100. That excess could be luck.",
        ),
        ((0.09, 0.01), 0.001, "a is 0.1000 bits per byte behind b, and no one part of the text stands out."),
        ((0.05, 0.05), 0.06, "no one part of the text stands out."),
        (
            (-0.05, 0.05),
            0.01,
            "level with b overall. It loses 0.0500 on digits (10% of the text). It gains 0.0500 on letters",
        ),
        ((0.001, 0.001), 0.01, "a is level with b, in each part too."),
    ],
)
def test_the_sentence_names_a_part_only_if_it_clearly_holds_more_than_its_share(gaps, half, said):
    def figures(gap):
        return {"difference": gap, "low": gap - half, "high": gap + half, "covers": ""}

    parts = zip(("letters", "digits"), gaps, (900, 100), strict=True)
    by = {"kind": {name: PartDifference(**figures(gap), bytes=size) for name, gap, size in parts}}
    pair = Comparison(a="a", b="b", by=by, **figures(sum(gaps)))
    assert said in _sentence(pair)


def test_a_large_parts_excess_is_no_luck_if_the_rest_is_clearly_under_its_share():
    def part(gap, half, size=None):
        return {"difference": gap, "low": gap - half, "high": gap + half, "covers": "", "bytes": size}

    for half, is_doubted in ((0.005, False), (0.05, True)):
        kinds = {"letters": PartDifference(part(0.11, 0.04, 80)), "digits": PartDifference(part(-0.01, half, 20))}
        pair = Comparison(part(0.1, 0.04) | {"a": "a", "b": "b", "by": {"kind": kinds}})
        assert ("could be luck" in _sentence(pair)) == is_doubted


def test_an_unfair_pair_is_explained_but_called_no_verdict(results):
    assert explained_pair(results).withheld
    assert results.why.endswith("so this is no verdict.")


@pytest.mark.parametrize(
    ("scores", "pair"),
    [((1.6, 2.2, 2.4, 2), ("hnet", "bpe")), ((2.1, 2.2, 2.2, 2), ("hnet", "bpe")), ((2.3, 2.2, 2, 2), ("bpe", "hnet"))],
)
def test_the_hnet_is_explained_even_if_a_control_is_ahead_of_it(scores, pair):
    found = explained_pair(controlled(*scores))
    assert (found.a, found.b) == pair
