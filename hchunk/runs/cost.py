"""A model of the time and the memory that one training step takes on GPUs. It allocates and times nothing.

It is a roofline. Each linear map takes the longer of its FLOPs' time and its bytes' time. To that it adds attention,
the other bytes moved, the kernel launches, and the traffic between cards. The bytes and the launches are counted from
traces of real steps, and their times are fitted to steps on an H100. tests/runs/test_cost.py has those measurements.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from hchunk.model.blocks.base import Head
from hchunk.model.stage import Stage
from hchunk.runs.cards import SUSTAINED, Card
from hchunk.training.arm import ArmPlan
from hchunk.training.paths.setup import REPAYS_ON_GPU
from hchunk.training.trainer import first_micro_batch
from hchunk.training.world import World


class Numbers(NamedTuple):
    """A count of each kind of number in a step, or the bytes that each number of that kind costs."""

    outer: float  # the inputs and outputs of the linear maps around the main network
    main: float  # those of the main network
    logits: float
    parameters: float

    def dot(self, other: "Numbers") -> float:
        return sum(a * b for a, b in zip(self, other, strict=True))


class PathCost(NamedTuple):
    """What a way of taking a step costs, against compiled code in CUDA graphs."""

    moved: float  # a factor on the bytes moved
    held: float  # a factor on the memory of activations
    host_seconds: float  # for each launch. The card waits if the host takes longer than it does.


MOVED = Numbers(outer=7.8, main=5.9, logits=12.8, parameters=196)  # outside matrix products
HELD = Numbers(outer=1.77, main=1.42, logits=5.8, parameters=16)  # at the peak
LAUNCHES_PER_PASS, LAUNCHES_PER_MAP = 130, 14
LAUNCH_SECONDS = 4.6e-6  # It includes the gaps between kernels, and the host's part of a step.
BANDWIDTH_SHARE = 0.77  # of the data sheet's
ATTENTION_SHARE = 0.17  # of the speed of large matrix products
ROW_BYTES = 5.3  # what each number of a row costs, where a grouped head or an output table reads single rows
WORKSPACE_BYTES = 0.25e9  # what the libraries hold, whatever the model
GRAPHS, EAGER = PathCost(1, 1, 0), PathCost(3.3, 1.9, 53e-6)

# The constants below are estimates, and are not fitted.
COMPILED = PathCost(1, 1, 20e-6)
LINK_SHARE = 0.7  # of the data sheet's
CARDS_PER_MACHINE, NETWORK = 8, 50  # The network is in GB/s each way, which is one link of 400 Gb/s.
CHECKPOINTED = 0.1  # The share of a block's activations that is its input.


class LinearMap(NamedTuple):
    inputs: int
    outputs: int
    kind: str  # the field of `Numbers` that it counts towards
    positions: float  # for each byte of text


class _Setup(NamedTuple):
    path: PathCost
    widening: int  # 1 in 16 bits, and 2 in float32
    shards: int


class StepCost(NamedTuple):
    """One step, on the card that has the most to do."""

    seconds: float
    communication_seconds: float  # the part of `seconds` that is traffic between cards, with no overlap
    peak_bytes: float
    passes: int
    fits: bool  # If not, the other fields are for passes of one window.
    bytes_moved: float
    launches: float


def step_cost(arm: ArmPlan, card: Card, cards: int = 1) -> StepCost:
    """Estimate one training step.

    Args:
        arm: The arm. Its batch, micro-batch, activation checkpointing, optimiser, precision, compiling and strategy
            are taken into account.
        card: The kind of GPU.
        cards: How many of them share the step.

    Returns:
        The cost, with the micro-batch halved until a pass fits, as the trainer halves it.
    """
    maps, batch, room = list(linear_maps(arm)), arm.settings.batch_size, 1e9 * card.gigabytes
    setup, parameters = _setup(arm, card, cards), arm.model.sizes().parameters
    micro_batch = first_micro_batch(arm.settings, World(torch.device("meta"), size=cards))
    while True:
        passes = math.ceil(batch / (cards * micro_batch))
        peak = _peak_bytes(arm, setup, numbers(maps, math.ceil(batch / (cards * passes)) * arm.run.context, parameters))
        if peak <= room or micro_batch == 1:
            break
        micro_batch = math.ceil(micro_batch / 2)

    # Activation checkpointing adds a second forward pass, which is a third of the work.
    text = math.ceil(batch / cards) * arm.run.context * (4 / 3 if arm.settings.activation_checkpointing else 1)
    # A map takes three products. Each does a multiply-add for each weight, and moves the inputs and the outputs.
    flops = [6 * one.inputs * one.outputs * one.positions * text for one in maps]
    moved = [6 * setup.widening * (one.inputs + one.outputs) * one.positions * text for one in maps]
    elsewhere = MOVED.dot(numbers(maps, setup.widening * text, parameters))  # Muon needs whole matrices.
    elsewhere += (setup.path.moved - 1) * (sum(moved) + elsewhere) + ROW_BYTES * _numbers_in_rows(arm, maps) * text
    launches = passes * (LAUNCHES_PER_PASS + LAUNCHES_PER_MAP * len(maps))

    rate, bandwidth = _rate(card, setup.widening == 1), 1e9 * BANDWIDTH_SHARE * card.bandwidth
    seconds = sum(max(work / rate, size / bandwidth) for work, size in zip(flops, moved, strict=True))
    seconds += (arm.flops_per_byte * text - sum(flops)) / (ATTENTION_SHARE * rate)
    seconds += elsewhere / bandwidth + launches * LAUNCH_SECONDS
    if arm.settings.optimizer == "muon":  # Every card does all of it, in float32 unless the card has bfloat16.
        seconds += muon_flops(maps) / _rate(card, card.bfloat16)
    # An all-reduce sends the float32 gradients around a ring twice. In each pass, fsdp sends them once, and the
    # weights twice.
    rounds = 3 * passes if setup.shards > 1 else 2
    link = 1e9 * LINK_SHARE * (card.link if cards <= CARDS_PER_MACHINE else min(card.link, NETWORK))
    communication = rounds * 4 * parameters * (cards - 1) / cards / link
    seconds = max(seconds, launches * setup.path.host_seconds) + communication
    return StepCost(seconds, communication, peak, passes, peak <= room, sum(moved) + elsewhere, launches)


def linear_maps(arm: ArmPlan) -> Iterator[LinearMap]:
    """Yield the network's linear maps. Each stage is taken to shorten its sequence by the same ratio."""
    network, stages, outermost = arm.model.network, arm.model.arm.layout.stages, arm.model.arm.bytes_per_position

    def walk(module: nn.Module, level: int) -> Iterator[LinearMap]:
        if isinstance(module, nn.Linear):
            kind = "logits" if isinstance(module, Head) else "main" if level == stages else "outer"
            positions = (arm.bytes_per_unit / outermost) ** -(level / stages if stages else 1) / outermost
            outputs = module.rows_scored if isinstance(module, Head) else module.out_features
            yield LinearMap(module.in_features, outputs, kind, positions)
        inside = (module.widen, module.inner, module.narrow) if isinstance(module, Stage) else ()
        for child in module.children():
            yield from walk(child, level + (child in inside))

    return walk(network, 0)


def numbers(maps: list[LinearMap], text_bytes: float, parameters: float) -> Numbers:
    """Count the activations and the logits for this much text."""
    counts = dict.fromkeys(Numbers._fields, 0.0) | {"parameters": parameters}
    for one in maps:
        counts[one.kind] += (one.outputs + (one.kind != "logits") * one.inputs) * one.positions * text_bytes
    return Numbers(**counts)


def _numbers_in_rows(arm: ArmPlan, maps: list[LinearMap]) -> float:
    """Count the numbers in the single rows that are read for one byte of text."""
    groups, table = arm.model.network.groups, arm.model.network.output_table
    head = next(one for one in reversed(maps) if one.kind == "logits")
    return ((groups.size if groups else 0) + (table.slots if table else 0)) * head.inputs * head.positions


def muon_flops(maps: list[LinearMap]) -> int:
    """Count the FLOPs of five Newton-Schulz steps on each hidden matrix."""
    sides = (sorted((one.inputs, one.outputs)) for one in maps if one.kind != "logits")
    return sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in sides)


def _peak_bytes(arm: ArmPlan, setup: _Setup, in_pass: Numbers) -> float:
    scale = setup.widening * setup.path.held
    kept = min(1, CHECKPOINTED + 1 / arm.model.arm.layout.depth) if arm.settings.activation_checkpointing else 1
    outer, main, logits, parameters = in_pass
    held = Numbers(scale * kept * outer, scale * kept * main, scale * logits, parameters / setup.shards)
    # Even under fsdp, scoring needs all the float32 weights on one card.
    return WORKSPACE_BYTES + max(HELD.dot(held), 4 * parameters)


def _rate(card: Card, in_16_bits: bool) -> float:
    """The FLOP/s of large matrix products."""
    return 1e12 * (card.sustained * card.teraflops if in_16_bits else SUSTAINED * card.float32_teraflops)


def _setup(arm: ArmPlan, card: Card, cards: int) -> _Setup:
    """Foresee what training/paths/setup.py would choose on this card."""
    run = arm.run
    shards = cards if run.strategy == "fsdp" else 1
    # A card without bfloat16 emulates it, at best at the speed of float32.
    in_16_bits = run.precision != "float32" and (card.bfloat16 or run.precision != "bfloat16")
    compiles = card.bfloat16 and REPAYS_ON_GPU.is_reached([arm]) if run.compile is None else run.compile
    replays = card.bfloat16 and in_16_bits and shards == 1
    return _Setup(EAGER if not compiles else GRAPHS if replays else COMPILED, 1 if in_16_bits else 2, shards)
