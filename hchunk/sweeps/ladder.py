"""Times the machine, and lays out the largest ladder of budgets whose study fits the hours."""

import heapq
import logging
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hchunk.config.loading import Template
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import MANY_EPOCHS
from hchunk.model.devices import pick_device
from hchunk.model.plugins.registry import Bundle
from hchunk.runs.plan import summarize
from hchunk.runs.planning import make_plan
from hchunk.runs.speed import measure
from hchunk.support.results import Result
from hchunk.support.text import duration
from hchunk.support.progress import Advance
from hchunk.sweeps.design import SEEDS, SIZES, TUNING, any_config, config_at, dial_at
from hchunk.training.paths.selection import choose_setup
from hchunk.training.world import World

log = logging.getLogger("hchunk")

# Budgets are Renard's ten to a decade. Six steps are a factor of four, and three a factor of two.
MANTISSAS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
STEPS_APART, STEPS_TO_EXTEND = 6, 3
# A fourth budget gives the curves a floor. Below this, it would only measure noise.
LEAST_FOURTH = 5e10
FIRST_GUESS = {"cpu": 1e12, "mps": 1e13, "cuda": 1e15}

# The labels of each round's runs. A best size at the edge adds runs: about one a budget, on English.
ROUNDS = (
    [f"size={step}" for step in SIZES],
    *(list(tuning.trials) for tuning in TUNING),
    [f"seed+{number}" for number in range(1, SEEDS)],
)
EXTENSIONS_EXPECTED = 1
# Rough allowances for what is not timed. Only their sum has been checked, on an AMD EPYC.
SECONDS_A_ROUND = 5  # to start the workers
SECONDS_A_RUN = 2.5  # to write its page
SECONDS_A_STUDY = 30  # to lay it out, and to write its report
TOKENIZER_SECONDS_A_BYTE = 2.5e-6  # of its sample, for the other sizes' and Unigram
ENCODING_SECONDS_A_BYTE = 5e-7
SELECTION_SECONDS_A_BYTE = 2e-6  # of the text that n-grams are selected on


class Budget(Result):
    flops: float
    seconds_estimated: float  # its share of the study's time
    seconds_a_run: dict[str, float]  # by arm
    parameters: dict[str, int]  # by arm, at the middle size


class Ladder(NamedTuple):
    budgets: list[Budget]
    context: int
    notes: list[str]
    warnings: list[str]


class _Cost(NamedTuple):
    """Of one budget, in seconds."""

    arms: dict[str, float]  # to train and validate each
    alone: float  # what no other job runs beside: planning, tokenizers, and scoring the winners
    parameters: dict[str, int]
    epochs: float
    warnings: list[str]


def flops_at(step: int) -> float:
    return float(f"{MANTISSAS[step % 10]}e{step // 10}")


def step_of(flops: float) -> int:
    """The step of the largest budget that is at most `flops`."""
    step = round(10 * math.log10(flops))
    return step - (flops_at(step) > flops)


def makespan(seconds: list[float], slots: int) -> float:
    """How long the jobs take, if each goes to the first slot that is free, longest first."""
    ends = [0.0] * slots
    for length in sorted(seconds, reverse=True):
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


@dataclass(frozen=True)
class Planner:
    """A job for a worker, so that it is timed as the runs will be: with their threads, and on their node."""

    template: Template
    out: Path
    seconds: float
    slots: int
    above: float | None  # the largest budget of a study that is being extended
    plugins: Bundle
    _costs: dict[int, _Cost] = field(init=False, default_factory=dict)

    def __call__(self, _: Advance) -> Ladder:
        self.plugins.install()
        least, most = self._limits()
        if most < least:
            if self.above:
                return Ladder([], self.template.tree["context"], ["`flops` leaves no room for a larger budget."], [])
            raise HchunkError(f"flops: the study's largest budget must be at least {flops_at(least):.3g}.")
        top = min(max(step_of(FIRST_GUESS[self._world().device.type]), least), most)
        for _try in range(3):  # Time grows more slowly than FLOPs, so this closes in from one side.
            top = min(max(top + round(10 * math.log10(self.seconds / self._seconds(top, rough=True))), least), most)
        # Every budget must have the same windows.
        context = config_at(self.template, flops_at(top)).context
        if "context" in self.template.tree:
            return self._fit(top, context)
        fixed = Template(self.template.name, self.template.tree | {"context": context})
        return replace(self, template=fixed)._fit(top, context)

    def _fit(self, top: int, context: int) -> Ladder:
        least, most = self._limits()

        def fits(step: int) -> bool:
            return self._cost(step).epochs <= MANY_EPOCHS and self._seconds(step) <= self.seconds

        while top > least and not fits(top):
            excess = max(self._seconds(top) / self.seconds, self._cost(top).epochs / MANY_EPOCHS)
            top = max(least, top - math.ceil(10 * math.log10(excess)))
        while top < most and fits(top) and fits(top + 1):
            top += 1
        if (seconds := self._seconds(top)) > self.seconds:
            if self.above:
                more = f"A larger budget takes {duration(seconds)}, which --hours has no room for, so none was added."
                return Ladder([], context, [more], [])
            raise HchunkError(
                f"--hours: the smallest study takes about {duration(seconds)} here. "
                f"Give at least {math.ceil(seconds / 36 * 1.1) / 100:g}."
            )
        notes = []
        if top < most and self._cost(top + 1).epochs > MANY_EPOCHS:
            notes.append(f"The corpus ends the ladder: a larger budget would read it over {MANY_EPOCHS} times.")
            if self.above and self._cost(top).epochs > MANY_EPOCHS:
                return Ladder([], context, notes, [])
        costs = {step: self._cost(step) for step in self._steps(top)}
        total = sum(sum(cost.arms.values()) for cost in costs.values())
        budgets = [
            Budget(
                flops=flops_at(step),
                seconds_estimated=seconds * sum(cost.arms.values()) / total,
                seconds_a_run=cost.arms,
                parameters=cost.parameters,
            )
            for step, cost in costs.items()
        ]
        return Ladder(budgets, context, notes, costs[top].warnings)

    def _limits(self) -> tuple[int, int]:
        """The least and the most for the top budget. The table must have a size on each side of every budget's."""
        dial = dial_at(self.template, LEAST_FOURTH)
        rows = dial.sizes
        if len(rows) < len(SIZES):
            raise HchunkError(f"sizes: a study needs at least {len(SIZES)} rows.")
        below = min(max(0, -dial.size), len(rows) - 2)  # The rows that the user's own `size` goes down by.
        lowest = step_of(math.sqrt(rows[below].flops * rows[below + 1].flops)) + 1
        least = step_of(self.above) + STEPS_TO_EXTEND if self.above else lowest + 2 * STEPS_APART
        most = step_of(min(rows[-2].flops, float(self.template.tree.get("flops", math.inf))))
        return least, most

    def _steps(self, top: int) -> list[int]:
        if self.above:
            return list(range(top, step_of(self.above) + STEPS_TO_EXTEND - 1, -STEPS_APART))[::-1]
        fourth, *three = range(top - 3 * STEPS_APART, top + 1, STEPS_APART)
        return [fourth, *three] if flops_at(fourth) >= LEAST_FOURTH else three

    def _seconds(self, top: int, *, rough: bool = False) -> float:
        """The whole study's. A rough figure times the top budget alone, and guesses the two below it."""
        costs = [self._cost(top)] if rough else list(map(self._cost, self._steps(top)))
        runs = [sum(cost.arms.values()) + SECONDS_A_RUN for cost in costs]
        if rough:
            runs += [0.4 * runs[0], 0.16 * runs[0]]
        rounds = sum(makespan(runs * len(labels), self.slots) + SECONDS_A_ROUND for labels in ROUNDS)
        extensions = EXTENSIONS_EXPECTED * (makespan(runs, self.slots) + SECONDS_A_ROUND)
        return rounds + extensions + sum(cost.alone for cost in costs) + SECONDS_A_STUDY

    def _world(self) -> World:
        return World(pick_device(any_config(self.template).device))

    def _cost(self, step: int) -> _Cost:
        if step not in self._costs:
            share = len(self._costs) / (len(self._costs) + 3)  # How many budgets it will take is not known.
            log.info("at %g FLOPs", flops_at(step), extra={"task": "timing the machine", "done": share})
            self._costs[step] = self._measure(flops_at(step))
        return self._costs[step]

    def _measure(self, flops: float) -> _Cost:
        """The middle size stands for all three: the smaller is slower for a FLOP, and the larger faster."""
        config, world = config_at(self.template, flops), self._world()
        make_plan(config, self.out)  # This one trains the tokenizer.
        started, plan = time.perf_counter(), make_plan(config, self.out)
        planning, corpus = time.perf_counter() - started, plan.corpus
        setup = choose_setup(list(plan.arms.values()), world)
        arms, alone = {}, planning * sum(map(len, ROUNDS))
        for name, arm in plan.arms.items():
            speed, tokenizer = measure(arm, world, setup), arm.model.arm.tokenizer
            scored = corpus.validation.total_bytes + config.curve.points * sum(map(len, arm.curve))
            arms[name] = planning + speed.seconds_to_start + flops / speed.flops_per_second
            arms[name] += scored / speed.bytes_scored_per_second
            alone += arm.selection_bytes * SELECTION_SECONDS_A_BYTE
            if corpus.test:
                alone += SEEDS * corpus.test.total_bytes / speed.bytes_scored_per_second
            if tokenizer:
                arms[name] += min(arm.bytes_expected, corpus.train.total_bytes) * ENCODING_SECONDS_A_BYTE
                alone += min(tokenizer.max_bytes, corpus.train.total_bytes) * TOKENIZER_SECONDS_A_BYTE
        summary = summarize(plan)
        parameters = {name: arm.parameters for name, arm in summary.arms.items()}
        return _Cost(arms, alone, parameters, max(arm.epochs for arm in summary.arms.values()), plan.warnings)
