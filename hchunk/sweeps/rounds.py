"""Hands out a study's jobs. Each budget goes through its own rounds, and waits for no other budget."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hchunk.config.resolve import Draft
from hchunk.support.progress import only_news
from hchunk.sweeps.design import SEEDS, Round, Search
from hchunk.sweeps.forecast import urgency
from hchunk.sweeps.jobs import ArmJob, Schedule, Training
from hchunk.sweeps.ladder import Budget
from hchunk.sweeps.points import SweepPoint, follow_corpus, plan_points, stored_runs
from hchunk.sweeps.sweep import PointOutcome, outcomes

log = logging.getLogger("hchunk")


@dataclass
class _Track:
    """One budget's way through its search."""

    budget: Budget
    search: Search
    rounds: Iterator[Round]
    round: Round | None = None  # None once the search is over
    schedules: list[Schedule] = field(default_factory=list)  # of each round so far


class Rounds:
    """The jobs of every budget's current round, most urgent first.

    A budget chooses its next round only when the last is over, and from its own scores alone. So the order in which
    jobs end changes no choice.
    """

    def __init__(
        self, draft: Draft, budgets: list[Budget], byte_values: bytes | None, out: Path, *, here: bool
    ) -> None:
        """Plan each budget's first unfinished round. `byte_values` is the corpus's alphabet."""
        self._draft, self._out, self._here = draft, out, here
        self._tracks: dict[float, _Track] = {}
        for budget in reversed(budgets):
            search = Search(draft, budget.flops, byte_values, budget.seeds or SEEDS)
            self._tracks[budget.flops] = _Track(budget, search, search.rounds())
            self._advance(self._tracks[budget.flops])

    @property
    def finished(self) -> int:
        return sum(schedule.finished for schedule in self._schedules())

    @property
    def total(self) -> int:
        """The number of points, which grows whenever a budget tries another size."""
        later = sum(sum(track.round.later) for track in self._tracks.values() if track.round)
        return later + sum(schedule.total for schedule in self._schedules())

    @property
    def failed(self) -> int:
        return sum(schedule.failed for schedule in self._schedules())

    @property
    def top(self) -> Search:
        """The search at the largest budget."""
        return self._tracks[max(self._tracks)].search

    def trainings(self) -> list[list[list[Training]]]:
        """List the models of each budget, round by round, with those of the rounds that are expected to follow."""
        found = []
        for flops, track in self._tracks.items():
            point = [Training(flops, arm, seconds) for arm, seconds in track.budget.seconds_a_run.items()]
            rounds = [schedule.models() for schedule in track.schedules]
            if track.round:
                rounds += [point] * track.round.extensions + [count * point for count in track.round.later]
            # The last two rounds change only the learning rates and the seed.
            found.append(rounds[:-2] + [[model._replace(is_compiled=True) for model in own] for own in rounds[-2:]])
        return found

    def next(self) -> ArmJob | None:
        """Return the most urgent job, or None if every budget is done or is waiting for a running job."""
        offers = [
            (urgency(job.seconds, max(track.budget.seconds_a_run.values()), track.round.rounds_after), job)
            for track in self._tracks.values()
            if track.round and (job := track.schedules[-1].next())
        ]
        return max(offers, key=lambda offer: offer[0])[1] if offers else None

    def begin(self, job: ArmJob) -> None:
        self._tracks[job.point.config.flops].schedules[-1].begin(job)

    def end(self, job: ArmJob, error: str | None) -> None:
        """Record the job's outcome. If that ends a round, plan the budget's next."""
        track = self._tracks[job.point.config.flops]
        track.schedules[-1].end(job, error)
        self._advance(track)

    def is_waiting(self, point: SweepPoint) -> bool:
        return any(schedule.is_waiting(point) for schedule in self._schedules())

    def outcomes(self) -> list[PointOutcome]:
        """Return every point's outcome, from the largest budget down, and round by round."""
        return [outcome for schedule in self._schedules() for outcome in outcomes(schedule)]

    def _schedules(self) -> Iterator[Schedule]:
        return (schedule for track in self._tracks.values() for schedule in track.schedules)

    def _advance(self, track: _Track) -> None:
        """Take the budget to its first round that has work left, if there is one."""
        others = {
            point.folder for other in self._tracks.values() if other is not track for point in other.search.trials
        }
        while not track.schedules or track.schedules[-1].is_over:
            track.round = next(track.rounds, None)
            if not track.round:
                return
            with only_news():  # The study's plan has read the corpus, and has gathered the warnings.
                points, _ = plan_points(self._draft, track.round.choices, self._out, here=self._here, unread=others)
            runs = stored_runs(self._out, [point.texts for point in points], others)
            follow_corpus(points, runs)
            track.search.trials += points
            track.schedules.append(Schedule(points, runs, lambda _, arm: track.budget.seconds_a_run[arm]))
            if not track.schedules[-1].is_over:
                log.info("At %g FLOPs, trying %s", track.budget.flops, track.round.title)
