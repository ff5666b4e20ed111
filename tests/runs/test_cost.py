"""The model of a step's cost, and `plan --on`."""

import json
import math
import random
import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hchunk
from hchunk import HchunkError
from hchunk.config.resolve import resolve
from hchunk.model.language_model import LanguageModel
from hchunk.runs import cost
from hchunk.runs.cards import CARDS, card_named, parse_cards
from hchunk.runs.cost import step_cost
from hchunk.training.arm import ArmPlan
from hchunk.training.optimizer import orthogonalise
from tests.config.test_sizes import Vocabulary
from tests.helpers import plan_of

H100 = CARDS["H100"]


class Step(NamedTuple):
    """One training step on English books, as `hchunk bench` measured it on an H100 80GB HBM3."""

    config: str
    arm: str
    bytes_per_unit: float
    teraflops: float
    milliseconds: float
    peak_gigabytes: float | None


FITTED = [
    Step("small", "bpe", 3.97, 2.96, 19.0, 3.0),
    Step("small", "hnet", 5, 2.82, 23.6, 3.9),
    Step("auto flops=1e15", "bpe", 3.84, 0.231, 4.79, 0.64),
    Step("auto flops=1e15", "hnet", 5, 0.201, 6.30, 0.78),
    Step("auto flops=1e17", "bpe", 3.92, 24.3, 82.6, 17.0),
    Step("auto flops=1e17", "hnet", 5, 23.8, 102.5, 23.6),
    Step("auto flops=1e18 training.micro_batch=56", "bpe", 4.13, 154.6, 464.5, 19.3),
    Step("auto flops=1e18 training.micro_batch=28", "hnet", 5, 150.8, 533.8, None),
    Step("small recipe=lookup compile=false", "bpe", 3.96, 3.36, 43.5, 6.5),
    Step("small recipe=lookup compile=false", "hnet", 3.96, 4.35, 82.6, 8.9),
]
NOT_FITTED = [
    Step("small recipe=lookup", "bpe", 3.96, 3.36, 18.4, 3.5),
    Step("small recipe=lookup", "hnet", 3.97, 4.35, 28.2, 5.5),
    Step("auto flops=1e17 arms.bpe.width=512", "bpe", 3.92, 16.4, 64.7, 14.2),
    Step("auto flops=1e17 arms.bpe.width=512 arms.hnet.width=[192,512]", "hnet", 5, 14.9, 83.3, 18.2),
]


@cache
def arm_of(preset, name, bytes_per_unit, *overrides):
    """Size an arm with no corpus: every window is full, and every token or chunk has the same length."""
    run = resolve(preset, [*overrides, f"arms.{name}.chunker.bytes_per_chunk=4"][: None if name == "hnet" else -1])
    arm = run.arms[name]
    if not arm.ngram_rows:  # The H-Net's table is about as large as the first arm's embedding and table.
        first = run.arms["bpe"]
        arm = arm.model_copy(update={"ngram_rows": 2 * first.ngram_rows * first.width[0] // arm.width[0]})
    if arm.output_rows is None:
        arm = arm.model_copy(update={"output_rows": run.arms["bpe"].tokenizer.vocab_size})
    model = LanguageModel.build(arm, Vocabulary(arm.tokenizer and arm.tokenizer.vocab_size), run.context, "meta")
    rates = np.geomspace(1, bytes_per_unit, arm.layout.stages + 1) if arm.layout.stages else [bytes_per_unit]
    flops = model.network.training_flops([np.array([round(run.context / rate)]) for rate in rates])
    return ArmPlan(name, model, run, None, flops / run.context, bytes_per_unit)


def cost_of(step):
    preset, *keys = step.config.split()
    arm = arm_of(preset, step.arm, step.bytes_per_unit, *keys)
    return step_cost(replace(arm, flops_per_byte=1e12 * step.teraflops / arm.batch_bytes), H100)


def changed(arm, training=None, **keys):
    keys["training"] = arm.run.training.model_copy(update=training)
    return replace(arm, run=arm.run.model_copy(update=keys))


@pytest.fixture(params=["bpe", "hnet"])
def arm(request):
    return arm_of("auto", request.param, 4, "flops=1e17")


@pytest.mark.parametrize("step", FITTED + NOT_FITTED, ids=lambda step: f"{step.config} {step.arm}")
def test_the_model_gives_about_the_measured_time_and_memory(step):
    found = cost_of(step)
    assert 1e3 * found.seconds == pytest.approx(step.milliseconds, rel=0.15)
    assert step.peak_gigabytes in (None, pytest.approx(found.peak_bytes / 1e9, rel=0.15))


@pytest.mark.parametrize(("preset", "name"), [("small", "bpe"), ("small", "hnet"), ("small-2stage", "hnet")])
def test_the_linear_maps_and_their_positions_are_those_of_a_real_pass(preset, name):
    tiny = [
        "context=64",
        "recipe=lookup",
        "arms.hnet.chunker.kind=stride",
        "arms.bpe.tokenizer.vocab_size=300",
        "arms.bpe.width=16",
    ]
    tiny += ["arms.hnet.width=" + str([8, 16, 24][: 2 + (preset != "small")]), f"arms.{name}.ngram_rows=8"]
    arm = arm_of(preset, name, 4, *tiny)
    network = LanguageModel.build(arm.model.arm, arm.model.bpe, 64, "cpu").network
    ids = torch.tensor([-1] + [7] * (63 if name == "hnet" else 15))
    with FlopCounterMode(display=False) as counter:
        network(ids)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert sum(2 * one.inputs * one.outputs * one.positions * 64 for one in cost.linear_maps(arm)) == products


def test_muons_flops_are_those_that_torch_counts():
    shapes = [(8, 24), (40, 16), (8, 8)]
    with FlopCounterMode(display=False) as counter:
        for shape in shapes:
            orthogonalise(torch.ones(1, *shape))
    maps = [cost.LinearMap(*shape, "main", 1) for shape in shapes]
    assert cost.muon_flops([*maps, cost.LinearMap(8, 256, "logits", 1)]) == counter.get_total_flops()


def test_the_all_reduce_is_a_rings_and_crosses_the_network_beyond_one_machine(arm):
    gradients = 4 * arm.model.sizes().parameters
    found = [step_cost(arm, H100, cards).communication_seconds for cards in (1, 2, 8, 16)]
    sent = [0, gradients / 450e9, 1.75 * gradients / 450e9, 1.875 * gradients / 50e9]
    assert found == pytest.approx([seconds / cost.LINK_SHARE for seconds in sent])


def test_no_step_beats_the_data_sheet_and_a_better_card_is_never_worse(arm):
    draw = random.Random(0)
    for _ in range(40):
        training = {"batch_size": draw.randint(1, 500), "activation_checkpointing": draw.random() < 0.3}
        keys = {"strategy": ["auto", "fsdp"], "precision": ["auto", "float32"], "compile": [None, False, True]}
        one = changed(arm, training, **{key: draw.choice(values) for key, values in keys.items()})
        card, cards = draw.choice(list(CARDS.values())), draw.choice([1, 2, 3, 8, 64])
        found = step_cost(one, card, cards)
        assert found.seconds > one.flops_per_byte * one.batch_bytes / (cards * 1e12 * card.teraflops)
        assert found.seconds > found.bytes_moved / (1e9 * card.bandwidth) + found.communication_seconds
        assert found.fits == (found.peak_bytes <= 1e9 * card.gigabytes)
        field = draw.choice(["teraflops", "gigabytes", "bandwidth", "link"])
        better = step_cost(one, card._replace(**{field: 2 * getattr(card, field)}), cards)
        assert better.seconds <= found.seconds
        assert better.passes <= found.passes


def test_the_micro_batch_halves_until_a_pass_fits(arm):
    whole, passes = step_cost(arm, H100), []
    for share in (1.01, 0.99, 0.4, 0.001):
        passes.append(step_cost(arm, H100._replace(gigabytes=share * whole.peak_bytes / 1e9)).passes)
    assert passes == [1, 2, 4, arm.settings.batch_size]
    assert step_cost(changed(arm, {"micro_batch": 10}), H100, 2).passes == math.ceil(arm.settings.batch_size / 20)


def test_each_setting_moves_the_cost_the_way_that_it_moves_a_run(arm):
    def ratios(other):
        before, after = step_cost(arm, H100, 4), step_cost(other, H100, 4)
        return np.sign([after.seconds - before.seconds, after.peak_bytes - before.peak_bytes]).tolist()

    assert ratios(changed(arm, {"activation_checkpointing": True})) == ratios(changed(arm, strategy="fsdp")) == [1, -1]
    assert ratios(changed(arm, precision="float32")) == ratios(changed(arm, compile=False)) == [1, 1]
    assert ratios(changed(arm, {"optimizer": "adamw"})) == [-1, 0]
    assert step_cost(arm, CARDS["T4"]) == step_cost(changed(arm, compile=False), CARDS["T4"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8xH100", (8, "H100")),
        ("t4", (1, "T4")),
        ("Tesla T4", (1, "T4")),
        ("2 X rtx 4090", (2, "RTX4090")),
        ("3090", (1, "RTX3090")),
        ("4xa100-80", (4, "A100-80GB")),
        *((name, (1, name)) for name in CARDS),
    ],
)
def test_cards_are_known_by_their_usual_names(text, expected):
    assert parse_cards(text) == expected


@pytest.mark.parametrize(
    "text", ["", "8", "8x", "A100", "H100x8", "-1xH100", "1.5xH100", "0xT4", "99999xT4", "9" * 9999]
)
def test_unknown_cards_are_refused_before_the_corpus_is_read(text):
    with pytest.raises(HchunkError, match=r"^--on: .{,300}(A100-40GB, A100-80GB|from 1 to 4,096)"):
        hchunk.plan("auto", ["data.train=nowhere"], on=text)


def test_a_plan_on_cards_adds_up_the_steps_and_neither_times_nor_allocates(config, cli, monkeypatch):
    monkeypatch.setattr(ArmPlan, "initial_model", None)
    monkeypatch.setattr("hchunk.runs.plan.measure", None)
    keys = ["flops=1e15", "device=auto", "arms.hnet.training.batch_size=3"]
    plan = hchunk.plan(config, keys, on="4xL4")
    for name, arm in plan_of(config, *keys).arms.items():
        step, found = step_cost(arm, CARDS["L4"], 4), plan.arms[name]
        assert found.seconds_estimated == pytest.approx(found.steps * step.seconds, rel=1e-4)
        assert (found.peak_memory, found.passes) == (round(step.peak_bytes), 1)
        assert found.communication_share * step.seconds == pytest.approx(step.communication_seconds)
    assert plan.seconds_estimated == sum(arm.seconds_estimated for arm in plan.arms.values())
    assert json.loads(cli("plan", config, *keys, "--on", "4xL4", "--json").stdout) == plan
    shown = " ".join(repr(plan).split())
    assert all(
        text in shown for text in ("Estimate for 4xL4", "GPU-hours", "no L4 has been timed", "only 3 full windows")
    )
    assert "would not use these cards" in repr(hchunk.plan(config, on="T4"))
    with pytest.raises(HchunkError, match="strategy: single trains on one card"):
        hchunk.plan(config, ["strategy=single"], on="2xT4")


@pytest.mark.parametrize(("card", "compiles"), [("H100", "true"), ("T4", "false")])
def test_an_arm_with_few_steps_takes_the_path_of_the_arm_with_many(config, card, compiles):
    keys = ["flops=2e10", "arms.hnet.training.batch_size=1", "arms.bpe.training.batch_size=64"]
    plan, told = (hchunk.plan(config, [*keys, *more], on=card) for more in ([], [f"compile={compiles}"]))
    assert plan.arms["bpe"].steps < cost.REPAYS_ON_GPU.steps < plan.arms["hnet"].steps
    assert plan.arms == told.arms


@pytest.mark.parametrize(
    ("keys", "on", "advice"),
    [
        (["arms.bpe.width=4096"], "8xT4", "With strategy=fsdp, it"),
        (["arms.bpe.width=768", "context=131072"], "T4", "With training.activation_checkpointing=true, it"),
        (["arms.bpe.width=4096", "context=32768"], "8xT4", "With strategy=fsdp and training.activation_checkpo"),
        (["arms.bpe.width=4096"], "T4", "No setting makes it fit"),
        (["arms.bpe.width=8192"], "64xT4", "No number of these cards"),
    ],
)
def test_an_arm_that_does_not_fit_gets_no_time_and_advice_that_works(config, keys, on, advice):
    keys = ["flops=1e18", "arms.hnet=null", "arms.bpe.layout=[T8]", *keys]
    plan = hchunk.plan(config, keys, on=on)
    (warning,) = (warning for warning in plan.warnings if "does not fit" in warning)
    assert advice in warning
    assert (plan.seconds_estimated, plan.arms["bpe"].seconds_estimated) == (None, None)
    if advice.startswith("With"):
        assert hchunk.plan(config, keys + re.findall(r"[\w.]+=\w+", warning), on=on).peak_memory <= 16e9


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("Tesla T4", "T4"),
        ("NVIDIA H100 NVL", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A10G", None),
    ],
)
def test_a_card_is_found_by_cudas_name_for_it_and_never_taken_for_a_similar_one(name, key):
    assert card_named(name) is CARDS.get(key)
