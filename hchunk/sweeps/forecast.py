"""Estimates a study's time, by playing its rounds through on its slots in the order that the study would."""

import heapq
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from hchunk.sweeps.design import SEEDS, SIZES, expected_rounds

SECONDS_PER_STUDY = 30  # an allowance to lay the study out, and to write its report
# On English, a budget tries about one more size. The forecast takes that to be a smaller one, and the smallest of the
# first three to be the best. That errs on the safe side, since a smaller model is slower per FLOP and reads more text.
BEST_SIZE, FURTHER_SIZE = min(SIZES), min(SIZES) - 1


class ArmCost(NamedTuple):
    """The seconds of one arm's run at one budget, and what a run adds if it is the first to need something."""

    run: float  # to start, train and validate, with everything cached
    new_shape: float  # to check the path, which compiles
    new_units: float  # to select n-grams, and to wait for text that this tokenizer has not read
    new_seed: float  # to wait for the text that only another seed reads
    reads_tokens: bool


class Cost(NamedTuple):
    """The seconds that one budget's work takes, and the size of its runs."""

    row: int  # of the size table. Budgets of one row have the same shapes, and nearby rows share tokenizers.
    sizes: dict[int, dict[str, ArmCost]]  # by the key `size`, and then by arm
    parameters: dict[str, int]
    epochs: float
    warnings: list[str]
    # No job starts while the study does any of these.
    planning: float  # one point
    new_tokenizer: float  # training the tokenizers of another size
    other_tokenizer: float  # training those of the other kind
    testing: float  # scoring the winners of one seed
    seeds: int = SEEDS

    def scaled(self, share: float) -> "Cost":
        """Guess the cost of a budget with shapes of its own, whose runs take this share of the time."""
        sizes = {
            size: {name: arm._replace(run=share * arm.run) for name, arm in arms.items()}
            for size, arms in self.sizes.items()
        }
        return self._replace(row=round(share * self.row), sizes=sizes)


class Forecast(NamedTuple):
    """A study's expected time."""

    seconds: float
    busy: float  # the share of the slots that have a job, over the time in which any has one


class Task(NamedTuple):
    """A job, or the planning of a round."""

    seconds: float
    once: dict[Hashable, float]  # further seconds, each of which only the first task with that key takes


def urgency(seconds: float, longest: float, rounds_after: int) -> float:
    """Return the least time from a job's start to the end of its budget's search. The largest starts first.

    `longest` is the time of the budget's slowest arm, which each later round takes at least.
    """
    return seconds + rounds_after * longest


def forecast(costs: list[Cost], slots: int) -> Forecast:
    """Estimate the time of a study that has these budgets, with `slots` jobs at once."""
    found = play(list(map(_rounds, costs)), slots)
    return found._replace(seconds=found.seconds + sum(cost.seeds * cost.testing for cost in costs) + SECONDS_PER_STUDY)


def play(rounds: list[list[list[Task]]], slots: int, begun: Iterable[tuple[float, int]] = ()) -> Forecast:
    """Work out when the last job ends. Each budget has its rounds, and each round its planning and then its jobs.

    `begun` has the seconds left and the budget of each running job. It belongs to that budget's first round.
    """
    paid = set[Hashable]()
    waiting: list[tuple[float, int, Task]] = []  # each job's urgency and budget
    running = sorted(begun)  # a heap of each job's end and budget
    now = worked = idle = 0.0

    def length(task: Task) -> float:
        first = sum(seconds for key, seconds in task.once.items() if key not in paid)
        paid.update(task.once)
        return task.seconds + first

    ready = list(range(len(rounds)))  # the budgets whose next round can be planned
    while ready or waiting or running:
        if ready:
            planning, *jobs = rounds[budget := ready.pop()].pop(0)
            now, idle = now + (seconds := length(planning)), idle + seconds * (not running)
            longest = max((job.seconds for job in jobs), default=0)
            waiting += [(urgency(job.seconds, longest, len(rounds[budget])), budget, job) for job in jobs]
            waiting.sort(key=lambda entry: -entry[0])
            if not jobs:  # All that is left of the round is running, or nothing is.
                heapq.heappush(running, (now, budget))
        elif waiting and len(running) < slots and not (running and running[0][0] <= now):
            _, budget, job = waiting.pop(0)
            worked += (seconds := length(job))
            heapq.heappush(running, (now + seconds, budget))
        else:
            end, budget = heapq.heappop(running)
            now = max(now, end)
            if rounds[budget] and all(entry[1] != budget for entry in (*waiting, *running)):
                ready.append(budget)
    return Forecast(now, worked and worked / slots / (now - idle))


def _rounds(cost: Cost) -> list[list[Task]]:
    """List each expected round of a budget: its planning, and then its jobs."""
    row, best, (_, _, *tuning, seeds) = cost.row, cost.sizes[BEST_SIZE], expected_rounds(cost.seeds)

    def of_sizes(sizes: list[int]) -> list[Task]:
        tasks = [Task(len(sizes) * cost.planning, {("tokenizer", row + size): cost.new_tokenizer for size in sizes})]
        for size in sizes:
            for name, arm in cost.sizes[size].items():
                units = ("units", name, row + size if arm.reads_tokens else None)
                tasks.append(Task(arm.run, {("shape", name, row, size): arm.new_shape, units: arm.new_units}))
        return tasks

    def of_other_units() -> list[Task]:
        # Another tokenizer has the same shapes, and another chunk length reads the same bytes.
        tasks = [Task(cost.planning, {("other tokenizer", row): cost.other_tokenizer})]
        for name, arm in best.items():
            tasks.append(Task(arm.run, {("other", name, row): arm.new_units if arm.reads_tokens else arm.new_shape}))
        return tasks

    def of_same_shapes(labels: list[str], *, reseeded: bool) -> list[Task]:
        jobs = [Task(arm.run + reseeded * arm.new_seed, {}) for _ in labels for arm in best.values()]
        return [Task(len(labels) * cost.planning, {}), *jobs]

    return [
        of_sizes(list(SIZES)),
        of_sizes([FURTHER_SIZE]),
        of_other_units(),
        *(of_same_shapes(labels, reseeded=False) for labels in tuning),
        of_same_shapes(seeds, reseeded=True),
    ]
