"""Times the machine, and chooses a study's ladder: the largest series of FLOP budgets that fits its hours."""

import heapq
import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hchunk.config.resolve import Draft
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import MANY_EPOCHS
from hchunk.model.devices import pick_device
from hchunk.model.plugins.registry import Bundle
from hchunk.runs.planning import make_plan
from hchunk.runs.speed import measure
from hchunk.support.progress import Advance
from hchunk.support.results import Result
from hchunk.support.text import duration
from hchunk.sweeps.design import SEEDS, SIZES, TUNING, config_at, size_table_at, small_config
from hchunk.training.paths.choice import choose_setup
from hchunk.training.timing import timed
from hchunk.training.world import World

log = logging.getLogger("hchunk")

# Ten budgets a decade, evenly spaced in the logarithm. Six steps are a factor of four, and three a factor of two.
MANTISSAS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
STEPS_APART, STEPS_TO_EXTEND = 6, 3
# A fourth, smaller budget lets the fitted curves have a floor. Below these FLOPs it would measure only noise.
LEAST_FOURTH = 5e10
FIRST_GUESS = {"cpu": 1e12, "mps": 1e13, "cuda": 1e15}  # of the largest budget, by device

# The labels of each round's runs. If the best size is the smallest or the largest, runs are added: on English, about
# one per budget.
ROUNDS = (
    [f"size={step}" for step in SIZES],
    *(list(tuning.trials) for tuning in TUNING),
    [f"seed+{number}" for number in range(1, SEEDS)],
)
EXTENSIONS_EXPECTED = 1
# Rough allowances for what is not timed. Only their sum has been checked against a real study.
SECONDS_PER_ROUND = 5  # to start the workers
SECONDS_PER_RUN = 2.5  # to write its page
SECONDS_PER_STUDY = 30  # to lay it out, and to write its report
TOKENIZER_SECONDS_PER_BYTE = 2.5e-6  # to train the other sizes' tokenizers and Unigram, per byte of their sample
ENCODING_SECONDS_PER_BYTE = 5e-7
NGRAM_SECONDS_PER_BYTE = 2e-6  # to select a table's n-grams, per byte of their sample


class Budget(Result):
    """One FLOP budget of a study."""

    flops: float
    seconds_estimated: float  # its share of the study's time
    seconds_a_run: dict[str, float]  # by arm
    parameters: dict[str, int]  # by arm, at the middle size


class Ladder(NamedTuple):
    """A study's budgets, smallest first, and the context that they share."""

    budgets: list[Budget]
    context: int
    notes: list[str]
    warnings: list[str]


class _Cost(NamedTuple):
    """The seconds that one budget takes, and the size of its runs."""

    arms: dict[str, float]  # to train and validate each arm
    serial: float  # the work that is not done in parallel: planning, tokenizers, and scoring the winners
    parameters: dict[str, int]
    epochs: float
    warnings: list[str]


def flops_at(step: int) -> float:
    """Return the budget at a step of the scale: step 120 is 1e12 FLOPs, and step 121 is 1.25e12."""
    return float(f"{MANTISSAS[step % 10]}e{step // 10}")


def step_of(flops: float) -> int:
    """Return the step of the largest budget that is at most `flops`."""
    step = round(10 * math.log10(flops))
    return step - (flops_at(step) > flops)


def makespan(seconds: list[float], slots: int) -> float:
    """Return how long the jobs take, if each goes to the first slot that is free, longest first."""
    ends = [0.0] * slots
    for length in sorted(seconds, reverse=True):
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


@dataclass(frozen=True)
class Planner:
    """Chooses the ladder. It runs in a worker, so that it is timed with the runs' threads and on their node."""

    draft: Draft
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
                return Ladder([], self.draft.tree["context"], ["`flops` leaves no room for a larger budget."], [])
            raise HchunkError(f"flops: the study's largest budget must be at least {flops_at(least):.3g}.")
        top = min(max(step_of(FIRST_GUESS[self._world().device.type]), least), most)
        for _try in range(3):  # Time grows more slowly than FLOPs, so the guesses approach from one side.
            top = min(max(top + round(10 * math.log10(self.seconds / self._seconds(top, rough=True))), least), most)
        # Every budget must have the same windows.
        context = config_at(self.draft, flops_at(top)).context
        if "context" in self.draft.tree:
            return self._fit(top, context)
        fixed = Draft(self.draft.name, self.draft.tree | {"context": context})
        return replace(self, draft=fixed)._fit(top, context)

    def _fit(self, top: int, context: int) -> Ladder:
        """Move the top budget to the largest step that fits the hours and the corpus, and return its ladder."""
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
        """Return the lowest and highest step for the top budget. Every budget needs a size on each side of its own."""
        table = size_table_at(self.draft, LEAST_FOURTH)
        rows = table.sizes
        if len(rows) < len(SIZES):
            raise HchunkError(f"sizes: a study needs at least {len(SIZES)} rows.")
        below = min(max(0, -table.size), len(rows) - 2)  # A negative `size` in the config moves every budget down.
        lowest = step_of(math.sqrt(rows[below].flops * rows[below + 1].flops)) + 1
        least = step_of(self.above) + STEPS_TO_EXTEND if self.above else lowest + 2 * STEPS_APART
        most = step_of(min(rows[-2].flops, float(self.draft.tree.get("flops", math.inf))))
        return least, most

    def _steps(self, top: int) -> list[int]:
        """Return the steps of the ladder that ends at `top`, smallest first."""
        if self.above:
            return list(range(top, step_of(self.above) + STEPS_TO_EXTEND - 1, -STEPS_APART))[::-1]
        fourth, *three = range(top - 3 * STEPS_APART, top + 1, STEPS_APART)
        return [fourth, *three] if flops_at(fourth) >= LEAST_FOURTH else three

    def _seconds(self, top: int, *, rough: bool = False) -> float:
        """Estimate the whole study's time. A `rough` estimate times the top budget and guesses the two below it."""
        costs = [self._cost(top)] if rough else list(map(self._cost, self._steps(top)))
        runs = [sum(cost.arms.values()) + SECONDS_PER_RUN for cost in costs]
        if rough:
            runs += [0.4 * runs[0], 0.16 * runs[0]]
        rounds = sum(makespan(runs * len(labels), self.slots) + SECONDS_PER_ROUND for labels in ROUNDS)
        extensions = EXTENSIONS_EXPECTED * (makespan(runs, self.slots) + SECONDS_PER_ROUND)
        return rounds + extensions + sum(cost.serial for cost in costs) + SECONDS_PER_STUDY

    def _world(self) -> World:
        return World(pick_device(small_config(self.draft).device))

    def _cost(self, step: int) -> _Cost:
        if step not in self._costs:
            share = len(self._costs) / (len(self._costs) + 3)  # The number of budgets to time is not known yet.
            log.info("at %g FLOPs", flops_at(step), extra={"task": "timing the machine", "done": share})
            self._costs[step] = self._measure(flops_at(step))
        return self._costs[step]

    def _measure(self, flops: float) -> _Cost:
        """Time one budget at its middle size. Per FLOP, the smaller size is slower and the larger one faster."""
        config, world = config_at(self.draft, flops), self._world()
        make_plan(config, self.out)  # The first plan trains the tokenizer, which later ones find in the cache.
        planning, plan = timed(lambda: make_plan(config, self.out), world.device)
        corpus, setup = plan.corpus, choose_setup(list(plan.arms.values()), world)
        arms, serial = {}, planning * sum(map(len, ROUNDS))
        for name, arm in plan.arms.items():
            speed, tokenizer = measure(arm, world, setup), arm.model.arm.tokenizer
            arms[name] = planning + speed.run_seconds(arm, corpus.validation.total_bytes)
            serial += arm.selection_bytes * NGRAM_SECONDS_PER_BYTE
            if corpus.test:
                serial += SEEDS * corpus.test.total_bytes / speed.bytes_scored_per_second
            if tokenizer:
                arms[name] += min(arm.bytes_expected, corpus.train.total_bytes) * ENCODING_SECONDS_PER_BYTE
                serial += min(tokenizer.max_bytes, corpus.train.total_bytes) * TOKENIZER_SECONDS_PER_BYTE
        parameters = {name: arm.model.sizes().parameters for name, arm in plan.arms.items()}
        return _Cost(arms, serial, parameters, max(arm.length[1] for arm in plan.arms.values()), plan.warnings)
