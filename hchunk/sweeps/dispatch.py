"""Keeps a worker busy with a sweep's jobs on each free device. A crash loses only its own job."""

import logging
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hchunk.errors import HchunkError
from hchunk.model.devices import pick_device
from hchunk.parallel import Ended, JobError, Worker
from hchunk.runs.folder import is_finished
from hchunk.sweeps.cluster import Cluster, ClusterWorker
from hchunk.sweeps.devices import Devices
from hchunk.sweeps.job import Job, work
from hchunk.sweeps.schedule import Schedule
from hchunk.training.signals import deferring_signals

log = logging.getLogger("hchunk")

MAX_JOBS = 1024
SECONDS_BETWEEN_LOOKS = 0.1


class Launcher(NamedTuple):
    """Where the jobs run."""

    slots: Devices | Cluster
    one_thread: bool  # for a job on this machine's CPU

    @classmethod
    def of(cls, device: str, out: Path, jobs: int | None, cluster: str | None, submit: list[str]) -> "Launcher":
        if jobs is not None and not 1 <= jobs <= MAX_JOBS:
            raise HchunkError(f"--jobs: should be from 1 to {MAX_JOBS} (it is {jobs}).")
        if submit and not cluster:
            raise HchunkError("--submit needs --cluster.")
        return cls(Cluster(cluster, submit, out, device, jobs) if cluster else Devices(device, jobs), jobs is not None)

    def worker(self, device: str) -> Worker | ClusterWorker:
        if isinstance(self.slots, Cluster):
            return ClusterWorker(self.slots)
        return Worker(one_thread=self.one_thread and pick_device(device).type == "cpu", graceful=True)


def run_all(schedule: Schedule, launcher: Launcher) -> None:
    """At Ctrl-C, SIGTERM or SIGHUP every run saves its step, and the signal then has its usual effect."""
    devices, workers = launcher.slots, dict[str, Worker | ClusterWorker]()
    running: dict[Future[str | None], tuple[Job, str]] = {}
    with ThreadPoolExecutor(devices.most) as threads, ExitStack() as cleanup, deferring_signals() as stop:
        cleanup.callback(_kill, workers)
        job = schedule.next()
        while not stop.signal and (job or running):
            if ended := next(filter(Future.done, running), None):
                ended_job, slot = running.pop(ended)
                # A fresh process frees all of a GPU, and starts with an empty compiler.
                if (error := ended.result()) or _device(slot) != "cpu":
                    _stop([workers[slot]])
                devices.give_back(slot)
                _end(schedule, ended_job, error)
                job = schedule.next()
            elif job and (free := devices.take()):
                if free not in workers or workers[free].process.poll() is not None:
                    workers[free] = launcher.worker(_device(free))
                schedule.begin(job)
                running[threads.submit(_run, workers[free], job, free)] = job, free
                job = schedule.next()
            elif running:
                wait(running, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
            else:
                time.sleep(SECONDS_BETWEEN_LOOKS)
        _stop(list(workers.values()))
        wait(running)  # For the last of their log.
        if stop.signal:
            message = "Stopped, with %d of %d points finished. Repeat the command to resume."
            log.info(message, schedule.finished, schedule.total)


def _device(slot: str) -> str:
    return slot.split()[0]


def _run(worker: Worker | ClusterWorker, job: Job, slot: str) -> str | None:
    """Return the cause of the job's failure, or None."""

    def relay(record: logging.LogRecord) -> None:
        progress = {"task": slot, "done": record.done} if hasattr(record, "done") else {}
        log.log(record.levelno, "%s: %s", job, record.getMessage(), extra=progress)

    try:
        worker.run(partial(work, job, _device(slot)), lambda _: None, relay)
    except Ended as error:
        cause = " The system kills a process so when memory runs out." * (error.status == -9)
        return f"Its process ended with status {error.status}.{cause}"
    except (HchunkError, OSError) as error:
        return str(error)
    except JobError as error:
        log.error("%s raised an exception.\n%s", job, error.__cause__)
        return str(error)
    return None


def _stop(workers: list[Worker | ClusterWorker]) -> None:
    """They save their steps side by side."""
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.process.wait()


def _kill(workers: dict[str, Worker | ClusterWorker]) -> None:
    for worker in workers.values():
        worker.close()


def _end(schedule: Schedule, job: Job, error: str | None) -> None:
    schedule.end(job, error)
    if error:
        log.warning("%s failed, and the others go on. %s", job, error)
    elif is_finished(job.point.folder):
        log.info("Finished %s (%d of %d)", job.point.folder.name, schedule.finished, schedule.total)
