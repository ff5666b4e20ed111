"""Runs a sweep's jobs, with one worker on each free GPU or CPU slot. A crash loses only its own job."""

import logging
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from hchunk.data.cache import Cache
from hchunk.errors import HchunkError
from hchunk.model.devices import nvidia_smi, pick_device
from hchunk.support.locks import Lock
from hchunk.support.workers import Job, JobError, T, Worker, require_posix
from hchunk.sweeps.cluster import Cluster, ClusterWorker
from hchunk.sweeps.jobs import ArmJob, work
from hchunk.sweeps.pace import Jobs, Pace
from hchunk.training.signals import deferring_signals

log = logging.getLogger("hchunk")

MAX_JOBS = 1024
POLL_SECONDS = 0.1
SECONDS_BETWEEN_GPU_CHECKS = 10
# A GPU with more memory in use is busy, even if a container hides the process. A desktop takes less than this.
BUSY_MIB, BUSY_SHARE = 1024, 0.05


class Devices:
    """Hands out this machine's slots: each GPU that nobody is using, or `jobs` slots on the CPU.

    A slot is a name such as "cpu 2" or "cuda:1", whose first word is its device. `most` slots can be taken at once.
    """

    def __init__(self, name: str, jobs: int | None) -> None:
        device = pick_device(name)
        self._uuids: dict[str, str] = {}  # of the GPUs that others may be using
        if device.type == "cpu":
            self._slots = [f"cpu {number + 1}" for number in range(jobs)] if jobs else ["cpu"]
        elif ":" in name or device.type == "mps":
            self._slots = [name]
        else:
            found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            self._uuids = {f"cuda:{number}": str(gpu.uuid) for number, gpu in enumerate(found)}
            self._slots = list(self._uuids)
        self.most = min(jobs or len(self._slots), len(self._slots))
        self._taken: dict[str, Lock | None] = {}
        self._next_check, self._warned = 0.0, set[str]()

    def take(self) -> str | None:
        """Reserve a free slot, or return None if there is none now."""
        left = [slot for slot in self._slots if slot not in self._taken]
        if not left or len(self._taken) >= self.most or time.monotonic() < self._next_check:
            return None
        if not self._uuids:
            self._taken[left[0]] = None
            return left[0]
        busy = self._busy()
        for slot in (slot for slot in left if self._uuids[slot] not in busy):
            # A run takes seconds to show in nvidia-smi. The lock keeps other sweeps off the GPU meanwhile.
            if lock := Lock.take(Cache.shared().root / f"gpu-{self._uuids[slot]}.lock"):
                self._taken[slot] = lock
                return slot
        self._next_check = time.monotonic() + SECONDS_BETWEEN_GPU_CHECKS
        if not self._taken:
            self._warn("Every GPU is in use, so the sweep waits for one. device=cuda:N takes one regardless.")
        return None

    def gpu(self, slot: str) -> str | None:
        """Return the UUID by which a worker can be shown only the slot's GPU. None if there is no need, or no way."""
        if not slot.startswith("cuda") or torch.cuda.device_count() == 1 or torch.version.hip:
            return None
        found = torch.cuda.get_device_properties(int(slot.partition(":")[2]))
        return None if "MIG" in found.name else str(found.uuid)  # A part of a GPU goes by another kind of name.

    def give_back(self, slot: str) -> None:
        if lock := self._taken.pop(slot):
            lock.release()
        self._next_check = 0

    def _busy(self) -> set[str]:
        """Return the UUIDs of the GPUs that other processes are using."""
        try:
            processes = nvidia_smi("compute-apps", "gpu_uuid,pid")
            gpus = nvidia_smi("gpu", "uuid,memory.used,memory.total")
        except (OSError, subprocess.SubprocessError):
            self._warn("nvidia-smi gave no answer, so every GPU counts as free. CUDA_VISIBLE_DEVICES narrows them.")
            return set()
        ours = {uuid for uuid, pid in processes if pid == str(os.getpid())}
        busy = {uuid for uuid, pid in processes if pid != str(os.getpid())}
        for uuid, used, total in gpus:
            if used.isdigit() and total.isdigit() and int(used) > max(BUSY_MIB, BUSY_SHARE * int(total)):
                busy |= {uuid} - ours
        return {uuid.removeprefix("GPU-") for uuid in busy}

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


class Launcher(NamedTuple):
    """Starts workers for a sweep or a study, on this machine or on a cluster."""

    slots: Devices | Cluster
    one_thread: bool  # whether a job on this machine's CPU is limited to one thread

    @classmethod
    def of(cls, device: str, out: Path, jobs: int | None, cluster: str | None, submit: list[str]) -> "Launcher":
        """Check the options that say where jobs run."""
        require_posix()
        if jobs is not None and not 1 <= jobs <= MAX_JOBS:
            raise HchunkError(f"--jobs: should be from 1 to {MAX_JOBS} (it is {jobs}).")
        if submit and not cluster:
            raise HchunkError("--submit needs --cluster.")
        return cls(Cluster(cluster, submit, out, device, jobs) if cluster else Devices(device, jobs), jobs is not None)

    def worker(self, slot: str) -> Worker | ClusterWorker:
        """Start a worker for a slot. Its jobs must use `device(slot)`."""
        if isinstance(self.slots, Cluster):
            return ClusterWorker(self.slots)
        if gpu := self.slots.gpu(slot):
            return Worker(one_thread=False, graceful=True, gpu=gpu)
        return Worker(one_thread=self.one_thread and self.device(slot) == "cpu", graceful=True)

    def device(self, slot: str) -> str:
        """Name the slot's device as its worker sees it.

        Every worker sees its own GPU as cuda:0. The compiler's cache is keyed by the index, so all GPUs then share it.
        """
        return "cuda:0" if isinstance(self.slots, Devices) and self.slots.gpu(slot) else slot.split()[0]

    def run(self, job: Callable[[str], Job[T]], relay: Callable[[logging.LogRecord], None]) -> T:
        """Wait for a free slot, and run one job there. `job` makes it, given the name of its device."""
        while not (slot := self.slots.take()):
            time.sleep(POLL_SECONDS)
        try:
            with closing(self.worker(slot)) as worker:
                return worker.run(job(self.device(slot)), lambda _: None, relay)
        finally:
            self.slots.give_back(slot)


def run_all(schedule: Jobs, launcher: Launcher, pace: Pace) -> None:
    """Run every job of the schedule. At Ctrl-C, SIGTERM or SIGHUP, each run saves its step before the sweep ends."""
    devices, workers = launcher.slots, dict[str, Worker | ClusterWorker]()
    running: dict[Future[str | None], tuple[ArmJob, str]] = {}
    with ThreadPoolExecutor(devices.most) as threads, ExitStack() as cleanup, deferring_signals() as stop:
        cleanup.callback(_kill, workers)
        try:
            pace.follow(schedule)
            job = schedule.next()
            while not stop.signal and (job or running):
                pace.refresh()
                if ended := next(filter(Future.done, running), None):
                    ended_job, slot = running.pop(ended)
                    # Ending the worker frees all of its GPU's memory, and the next job gets an empty compiler cache.
                    if (error := ended.result()) or launcher.device(slot) != "cpu":
                        _stop([workers[slot]])
                    devices.give_back(slot)
                    _record_outcome(schedule, pace, ended_job, error)
                    job = schedule.next()
                elif job and (free := devices.take()):
                    if free not in workers or workers[free].process.poll() is not None:
                        workers[free] = launcher.worker(free)
                    schedule.begin(job)
                    pace.begin(job)
                    running[threads.submit(_run, workers[free], job, free, launcher.device(free))] = job, free
                    job = schedule.next()
                elif running:
                    wait(running, POLL_SECONDS, FIRST_COMPLETED)
                else:
                    time.sleep(POLL_SECONDS)
        except Exception:  # A study plans its next round here. If that fails, the other runs still save their steps.
            _stop(list(workers.values()))
            raise
        _stop(list(workers.values()))
        wait(running)  # The threads relay the workers' last log records.
        if stop.signal:
            log.info("Stopped. %s Repeat the command to resume.", pace.record())


def _run(worker: Worker | ClusterWorker, job: ArmJob, slot: str, device: str) -> str | None:
    """Run the job, and return the cause of its failure, or None."""

    def relay(record: logging.LogRecord) -> None:
        progress = {"task": slot, "done": record.done} if hasattr(record, "done") else {}
        log.log(record.levelno, "%s: %s", job, record.getMessage(), extra=progress)

    try:
        worker.run(partial(work, job, device), lambda _: None, relay)
    except (HchunkError, OSError) as error:
        return str(error)
    except JobError as error:
        log.error("%s raised an exception.\n%s", job, error.__cause__)
        return str(error)
    return None


def _stop(workers: list[Worker | ClusterWorker]) -> None:
    """Tell all the workers to stop before waiting for any, so that they save their steps at the same time."""
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.process.wait()


def _kill(workers: dict[str, Worker | ClusterWorker]) -> None:
    for worker in workers.values():
        worker.close()


def _record_outcome(schedule: Jobs, pace: Pace, job: ArmJob, error: str | None) -> None:
    schedule.end(job, error)
    pace.end(job, error)
    if error:
        log.warning("%s failed, and the others go on. %s", job, error)
    elif not schedule.is_waiting(job.point):
        pace.announce(f"Finished {job.point.folder.name}. ")
