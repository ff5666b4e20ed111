"""Runs a sweep's jobs on SLURM, through submitit. The command stays on the login node, and hands out the jobs."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

from hchunk.config.trees import overridden
from hchunk.errors import HchunkError, require
from hchunk.model.plugins.parts import literals
from hchunk.support.arguments import one_of
from hchunk.support.progress import Advance
from hchunk.support.workers import Job, JobError, T

log = logging.getLogger("hchunk")

CLUSTERS = ("slurm", "local")
FOLDER = ".cluster"  # in the sweep's folder. It holds each job's script and log.
JOBS_BY_DEFAULT = 16
MINUTES_BY_DEFAULT = 24 * 60
MAX_REQUEUES = 100
POLL_SECONDS = 1


class Cluster:
    """Submits jobs, and hands out slots as `Devices` does. A slot is one job in the cluster's queue."""

    def __init__(self, name: str, settings: Iterable[str], out: Path, device: str, jobs: int | None) -> None:
        self.name, self.folder = one_of(CLUSTERS, "cluster", name), out / FOLDER
        self.most = jobs or (JOBS_BY_DEFAULT if name == "slurm" else 1)
        self._free = [f"{device} {number}" for number in range(self.most, 0, -1)]
        defaults = {
            "name": "hchunk",
            "timeout_min": MINUTES_BY_DEFAULT,
            "gpus_per_node": int(device.startswith("cuda")),
        }
        self._settings = defaults | literals(overridden({}, settings))
        self._submitit = require("submitit", "slurm")
        with TemporaryDirectory() as scratch:  # Check the settings here, since an executor creates its folder.
            self._executor(Path(scratch))

    def take(self) -> str | None:
        return self._free.pop() if self._free else None

    def give_back(self, slot: str) -> None:
        self._free.append(slot)

    def submit(self, job: Job[T]) -> Any:
        try:
            return self._executor(self.folder).submit(_Task(job))
        except RuntimeError as error:
            raise HchunkError(f"--cluster {self.name}: the job was not accepted. {error}") from error

    def _executor(self, folder: Path) -> Any:
        try:
            executor = self._submitit.AutoExecutor(folder, self.name, **{f"{self.name}_max_num_timeout": MAX_REQUEUES})
        except RuntimeError as error:
            raise HchunkError(f"--cluster {self.name}: {error}") from error
        try:
            executor.update_parameters(**self._settings)
        except (NameError, ValueError, AssertionError) as error:  # submitit raises each for some wrong parameter.
            raise HchunkError(f"--submit: {error}") from error
        return executor


class ClusterWorker:
    """Stands in for a `Worker`, and runs each job on the cluster. It also acts as that worker's `process`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.process, self._stopped = cluster, self, threading.Event()

    def run(self, job: Job[T], advance: Advance, relay: Callable[[logging.LogRecord], None] = log.handle) -> T:
        submitted = self.cluster.submit(job)
        relay(log.makeRecord(log.name, logging.INFO, "", 0, "submitted as job %s", (submitted.job_id,), None))
        while not submitted.done():
            if self._stopped.wait(POLL_SECONDS):
                submitted.cancel(check=False)
                raise HchunkError(f"Job {submitted.job_id} was cancelled.")
        if error := submitted.exception():
            raise JobError(f"Job {submitted.job_id} failed. Its log is {submitted.paths.stderr}.") from error
        result, message = submitted.result()
        if message:
            raise HchunkError(message)
        return result

    def stop(self) -> None:
        self._stopped.set()

    def poll(self) -> int | None:
        return 0 if self._stopped.is_set() else None

    close = wait = stop


@dataclass(frozen=True)
class _Task:
    """Runs a job on its node. Shortly before the time limit, the job saves its step and goes back into the queue."""

    job: Job[Any]

    def __call__(self) -> tuple[Any, str | None]:
        """Return `(result, None)`, or `(None, message)` for an error that the user can fix."""
        log.addHandler(handler := logging.StreamHandler())
        handler.addFilter(lambda record: not hasattr(record, "task"))
        log.setLevel(logging.INFO)
        requeue, timed_out = signal.getsignal(signal.SIGUSR2), threading.Event()

        def save_first(number: int, frame: FrameType | None) -> None:
            timed_out.set()
            signal.raise_signal(signal.SIGTERM)  # Training holds SIGTERM back until the step is saved.

        def end(number: int, frame: FrameType | None) -> None:
            if timed_out.is_set() and callable(requeue):
                requeue(signal.SIGUSR2, frame)
            raise SystemExit(128 + number)

        signal.signal(signal.SIGUSR2, save_first)
        signal.signal(signal.SIGTERM, end)
        try:
            return self.job(lambda _: None), None
        except (HchunkError, OSError) as error:
            return None, str(error)

    def checkpoint(self) -> Any:
        """Return the task that submitit puts back into the queue. The run's folder holds all the state."""
        return require("submitit.helpers", "slurm").DelayedSubmission(self)
