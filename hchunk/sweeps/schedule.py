"""Decides which job of a sweep comes next."""

from pathlib import Path
from typing import Any

from hchunk.model.folder import is_model, read_model_config
from hchunk.runs.damage import needs_rebuilding
from hchunk.runs.folder import identity, is_finished
from hchunk.sweeps.job import Job
from hchunk.sweeps.points import Point, model_keys
from hchunk.training.checkpoint import checkpoints


def _may_lend(folder: Path) -> bool:
    return is_model(folder) and not read_model_config(folder).accepted


class Schedule:
    """A model that several points share is trained by one of them. A point has one job at a time."""

    def __init__(self, points: list[Point], runs: dict[Path, dict[str, Any]]) -> None:
        """`runs` has the `identity` of each run that the sweep's folder holds."""
        self._keys = {point: model_keys(identity(point.config, point.texts.whole)) for point in points}
        self._waiting = [
            point
            for point in points
            if not is_finished(point.folder) or self._missing(point) or needs_rebuilding(point.folder)
        ]
        stored = {run / arm: key for run, known in runs.items() for arm, key in model_keys(known).items()}
        self._trained = {key: folder for folder, key in stored.items() if _may_lend(folder)}
        # A model that was begun goes on in the folder that has its checkpoints.
        self._begun = {
            key: point
            for point in self._waiting
            for arm, key in self._keys[point].items()
            if checkpoints(point.folder / arm)
        }
        self._running: dict[Point, str | None] = {}  # with the model that each is training
        self._failed: dict[Point | str, str] = {}  # the error of a model, or of a point's finishing

    @property
    def finished(self) -> int:
        return len(self._keys) - len(self._waiting)

    @property
    def total(self) -> int:
        return len(self._keys)

    def next(self) -> Job | None:
        """None while all that is left waits for a running job, or cannot be done."""
        for point in self._waiting:
            if point in self._running or point in self._failed:
                continue
            keys = {arm: self._keys[point][arm] for arm in self._missing(point)}
            lenders = {arm: self._trained[key] for arm, key in keys.items() if key in self._trained}
            trainable = (arm for arm, key in keys.items() if arm not in lenders and self._may_train(point, key))
            if (arm := next(trainable, None)) or len(lenders) == len(keys):
                return Job(point, arm, lenders)
        return None

    def begin(self, job: Job) -> None:
        self._running[job.point] = job.arm and self._keys[job.point][job.arm]

    def end(self, job: Job, error: str | None) -> None:
        key = self._running.pop(job.point)
        if trained := job.arm and is_model(job.point.folder / job.arm):
            self._trained[str(key)] = job.point.folder / str(job.arm)
        if error and key and not trained:
            self._failed[key] = f"{job.arm}: {error.removeprefix(f'{job.arm}: ')}"
        elif error:
            self._failed[job.point] = error
        elif is_finished(job.point.folder):
            self._waiting.remove(job.point)

    def is_waiting(self, point: Point) -> bool:
        return point in self._waiting

    def errors(self, point: Point) -> list[str]:
        return [self._failed[key] for key in (point, *self._keys[point].values()) if key in self._failed]

    def _missing(self, point: Point) -> list[str]:
        return [arm for arm in point.config.arms if not is_model(point.folder / arm)]

    def _may_train(self, point: Point, key: str) -> bool:
        home = self._begun.get(key, point)
        return key not in self._failed and key not in self._running.values() and (home is point or home in self._failed)
