"""Follows a sweep's jobs, revises the time left from their pace, and keeps that in the folder for `hchunk status`."""

import logging
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import NamedTuple, Protocol, Self

from hchunk.errors import HchunkError
from hchunk.report.progress import progress_sentence
from hchunk.runs.status import PROGRESS, Progress
from hchunk.support.files import RESULTS_VERSION, write_json
from hchunk.sweeps.forecast import Task, play
from hchunk.sweeps.jobs import ArmJob, Training
from hchunk.sweeps.points import SweepPoint
from hchunk.training.checkpoint import checkpoints
from hchunk.training.metrics import last_row

log = logging.getLogger("hchunk")

SECONDS_BETWEEN_RECORDS, SECONDS_BETWEEN_LINES = 10, 300
LEAST_SHARE = 0.02  # of its budget, that a running job must spend before its pace counts
_NO_PLANNING = Task(0, {})  # The time that a round takes to plan is part of the jobs' overhead.


class Jobs(Protocol):
    """What hands out jobs: a sweep's `Schedule`, or a study's `Rounds`. The three counts are of points."""

    @property
    def finished(self) -> int: ...

    @property
    def failed(self) -> int: ...

    @property
    def total(self) -> int: ...

    def trainings(self) -> list[list[list[Training]]]: ...

    def next(self) -> ArmJob | None: ...

    def begin(self, job: ArmJob) -> None: ...

    def end(self, job: ArmJob, error: str | None) -> None: ...

    def is_waiting(self, point: SweepPoint) -> bool: ...


class _Running(NamedTuple):
    job: ArmJob
    began: float
    row: dict[str, float] | None  # the last of its metrics when it began, which an earlier command wrote
    share: float = 0  # of its budget, that it resumes from
    seconds: float = 0  # that those steps had taken


class _Sample(NamedTuple):
    """The pace of one job."""

    budget: float
    arm: str
    steps: float  # the seconds of a whole budget's steps, for each unit of the job's weight
    overhead: float  # the seconds that went to anything else: queueing, compiling, scoring, or planning a round


class Pace:
    """The progress of one command. The folder keeps its record unless the `with` block runs to its end."""

    def __init__(self, out: Path, slots: int, expected: float = 0, afterwards: float = 0) -> None:
        """`expected` is the time to give until a pace is known. `afterwards` are the seconds after the last job."""
        self._file, self._slots, self._expected, self._afterwards = out / PROGRESS, slots, expected, afterwards
        self._schedules: list[Jobs] = []
        self._running: dict[Path, _Running] = {}
        self._samples: list[_Sample] = []
        self._began = self._recorded = self._announced = monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:
            self._file.unlink(missing_ok=True)

    def follow(self, schedule: Jobs) -> None:
        """Count a schedule's jobs too. Those of the earlier schedules are over."""
        self._schedules.append(schedule)
        self.announce()

    def begin(self, job: ArmJob) -> None:
        if not job.arm:
            return
        folder = job.point.folder / job.arm
        running = _Running(job, monotonic(), row := last_row(folder))
        if row and checkpoints(folder):
            running = running._replace(share=row["flops"] / job.point.config.flops, seconds=row["seconds"])
        self._running[folder] = running

    def end(self, job: ArmJob, error: str | None) -> None:
        """Note how long the job took."""
        if job.arm:
            running = self._running.pop(folder := job.point.folder / job.arm)
            if not error and (row := last_row(folder)):
                self._samples.append(_sample(running, row))

    def refresh(self) -> None:
        """Renew the record, or the progress line too, if it is due."""
        if monotonic() - self._announced > SECONDS_BETWEEN_LINES:
            self.announce()
        elif monotonic() - self._recorded > SECONDS_BETWEEN_RECORDS:
            self.record()

    def announce(self, news: str = "") -> None:
        self._announced = monotonic()
        log.info("%s%s", news, self.record())

    def record(self) -> str:
        """Write the progress to the folder, and return it as a sentence."""
        progress, self._recorded = self.progress(), monotonic()
        with suppress(HchunkError):  # No result depends on this file, so a failed write must not stop the jobs.
            write_json(self._file, progress, RESULTS_VERSION)
        return progress_sentence(progress)

    def progress(self) -> Progress:
        """Work out the share that is done, and the time left if the jobs keep their pace."""
        shares: dict[Path | None, float] = {}  # of its budget, that each running job has spent
        left: dict[Path, float] = {}  # the seconds of each running job that has shown its own pace
        samples = [*self._samples]
        for folder, running in self._running.items():
            shares[folder] = running.share
            if (row := last_row(folder)) and row != running.row:
                share = shares[folder] = min(1, row["flops"] / running.job.point.config.flops)
                if share - running.share >= LEAST_SHARE:
                    left[folder] = row["seconds"] * (1 - share) / share
                    samples.append(_sample(running, row))
        searches = [search for schedule in self._schedules for search in schedule.trainings()]
        models = [model for search in searches for models in search for model in models]
        done = sum(model.weight * (1 if model.is_over else shares.get(model.folder, 0)) for model in models)
        seconds_left = None
        if samples:
            seconds_left = self._seconds_left(searches, samples, left)
        elif (elapsed := monotonic() - self._began) < self._expected:
            seconds_left = self._expected - elapsed
        return Progress(
            finished=sum(schedule.finished for schedule in self._schedules),
            failed=sum(schedule.failed for schedule in self._schedules),
            total=sum(schedule.total for schedule in self._schedules),
            done=done / sum(model.weight for model in models),
            seconds_left=seconds_left,
        )

    def _seconds_left(
        self, searches: list[list[list[Training]]], samples: list[_Sample], left: dict[Path, float]
    ) -> float:
        """Play the remaining jobs through. Each has the pace of its arm at its budget, or else the nearest known."""

        @cache
        def pace(budget: float, arm: str, is_compiled: bool) -> tuple[float, float]:
            of_arm = [sample for sample in samples if sample.arm == arm] or samples
            alike = [sample for sample in of_arm if sample.budget == budget] or of_arm
            overhead = min(one.overhead for one in of_arm) if is_compiled else fmean(one.overhead for one in alike)
            return fmean(sample.steps for sample in alike), overhead

        def length(model: Training, share: float = 1) -> float:
            steps, overhead = pace(model.budget, model.arm, model.is_compiled)
            return share * model.weight * steps + overhead

        plays, begun = [], []
        for number, search in enumerate(searches):
            rounds = [[model for model in models if not model.is_over] for models in search]
            for model in chain.from_iterable(rounds):
                if model.folder and (running := self._running.get(model.folder)):
                    guess = max(0, length(model, 1 - running.share) - (monotonic() - running.began))
                    begun.append((left.get(model.folder, guess), number))
            tasks = [
                [Task(length(model), {}) for model in models if model.folder not in self._running]
                for models in rounds
                if models
            ]
            plays.append([[_NO_PLANNING, *own] for own in tasks or [[]]])
        return play(plays, self._slots, begun).seconds + self._afterwards


def _sample(running: _Running, row: dict[str, float]) -> _Sample:
    """Measure a job by the last row of its metrics."""
    job, budget = running.job, running.job.point.config.flops
    overhead = max(0, monotonic() - running.began - (row["seconds"] - running.seconds))
    return _Sample(budget, str(job.arm), row["seconds"] * budget / row["flops"] / job.seconds, overhead)
