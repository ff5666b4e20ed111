"""Runs jobs in other processes, and relays their progress and their log.

A `multiprocessing.Process` will not do, nor the pools built on it. Spawning one runs the caller's script again, a
fork keeps its parent's locks after that is killed, and the pools leak semaphores then. So a worker is a plain
subprocess, at the other end of a `multiprocessing` connection. Nothing but that connection is ever unpickled.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

from hchunk.errors import HchunkError

log = logging.getLogger("hchunk")

VARIABLE = "HCHUNK_WORKERS"
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", VARIABLE)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
MAX_BY_DEFAULT = 8
# Below this many bytes, starting processes takes longer than it saves.
PARALLEL_BYTES = 48_000_000
QUIET_SECONDS = 0.5
SECONDS_BETWEEN_UPDATES = 0.25

T = TypeVar("T")
Advance = Callable[[int], None]  # Told how many more bytes are done.
Job = Callable[[Advance], T]


class Ended(HchunkError):
    """A worker's process ended before its job had."""

    def __init__(self, status: int) -> None:
        super().__init__(
            f"A process that prepares the corpus ended with status {status}. "
            f"If memory ran out, set {VARIABLE} to fewer."
        )
        self.status = status


class JobError(Exception):
    """An unexpected exception in a worker. The message is its type and its first line."""


class WorkerTraceback(Exception):
    """The `__cause__` of any error that a job raised in a worker. The message is the traceback there."""


class Meter:
    """Logs the progress of a task, unless it is over at once. It counts bytes, unless a `unit` is named."""

    def __init__(self, task: str, total: int, unit: str = "") -> None:
        self.task, self.total, self.unit, self.done = task, total, unit, 0
        self.last, self.shown, self.lock = time.monotonic(), False, threading.Lock()

    def advance(self, count: int) -> None:
        with self.lock:
            self.done += count
            if time.monotonic() - self.last > QUIET_SECONDS:
                self._show(min(self.done / self.total, 1) if self.total else 0)

    def finish(self) -> None:
        if self.shown:
            self._show(1)

    def _show(self, share: float) -> None:
        self.last, self.shown = time.monotonic(), True
        state = f"{self.done:,} of {self.total:,} {self.unit}" if self.unit else f"{self.done / 1e6:,.0f} MB"
        log.info(state, extra={"task": self.task, "done": share})


def worker_count() -> int:
    if asked := os.environ.get(VARIABLE):
        if not (asked.isdecimal() and 1 <= int(asked) <= 1024):
            raise HchunkError(f'{VARIABLE}: should be a whole number from 1 to 1024 (it is "{asked}").')
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_BY_DEFAULT)


def run(jobs: Iterable[Job[T]], meter: Meter, *, parallel: bool) -> Generator[T, None, None]:
    """Yield the jobs' results in order. If `parallel`, workers run them, only a few jobs ahead of the caller."""
    if (count := worker_count()) > 1 and parallel:
        yield from _in_workers(jobs, meter.advance, count)
    else:
        yield from (job(meter.advance) for job in jobs)
    meter.finish()


def _in_workers(jobs: Iterable[Job[T]], advance: Advance, count: int) -> Generator[T, None, None]:
    idle: SimpleQueue[Worker] = SimpleQueue()

    def call(job: Job[T]) -> T:
        worker = idle.get()
        try:
            return worker.run(job, advance)
        finally:
            idle.put(worker)

    waiting = iter(jobs)
    first = list(islice(waiting, 2 * count))
    with ThreadPoolExecutor(count) as threads, ExitStack() as workers:
        for _ in first[:count]:
            idle.put(workers.enter_context(closing(Worker())))
        running = deque(threads.submit(call, job) for job in first)
        while running:
            yield running.popleft().result()
            running.extend(threads.submit(call, job) for job in islice(waiting, 1))


def _log_here(record: logging.LogRecord) -> None:
    if log.isEnabledFor(record.levelno):
        log.handle(record)


@dataclass(frozen=True)
class _Outcome:
    """A job's last message. Those before it are log records, and counts for `advance`."""

    result: Any = None
    error: Exception | None = None
    traceback: str = ""


class Worker:
    """A process that runs jobs one at a time. It ends when this process does, however that happens.

    A worker ignores Ctrl-C and SIGHUP, which are for its parent to act on. It ignores SIGTERM too, since a run that is
    told to stop needs data until it has saved a step. A `graceful` worker is instead ended by SIGTERM, so its job can
    catch that and save first.
    """

    def __init__(self, *, one_thread: bool = True, graceful: bool = False) -> None:
        self._connection, connection = Pipe()
        # Nothing is sent on this one. The worker waits for it to be closed, which the system does if we are killed.
        lifeline, self._lifeline = Pipe(duplex=False)
        ends = connection.fileno(), lifeline.fileno()
        command = [sys.executable, "-P", "-u", "-c", f"from {__name__} import _serve; _serve(*{ends}, {graceful})"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= dict.fromkeys(THREAD_LIMITS if one_thread else (), "1")
        # The worker inherits the mask, so that none of them can end it before it has come to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with connection, lifeline:
                # What a job prints goes to standard error, since standard output is for results.
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=ends, env=environment
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self, job: Job[T], advance: Advance, relay: Callable[[logging.LogRecord], None] = _log_here) -> T:
        """Wait for the job's result, while `advance` gets its progress and `relay` its log records.

        Raises the job's `HchunkError` or `OSError`, `JobError` for any other exception, or `Ended` after a crash.
        """
        _send(self._connection, job)
        while not isinstance(message := self._receive(), _Outcome):
            (relay if isinstance(message, logging.LogRecord) else advance)(message)
        if message.error:
            raise message.error from WorkerTraceback(message.traceback)
        return message.result

    def stop(self) -> None:
        """Tell the worker to end, and do not wait."""
        self._lifeline.close()

    def close(self) -> None:
        """Kill the worker, if it has not ended."""
        self.process.kill()
        self.process.wait()
        self.stop()

    def _receive(self) -> Any:
        try:
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise Ended(self.process.wait()) from None
        return pickle.loads(message)


def _send(connection: Connection, message: object) -> None:
    content = pickle.dumps(message)  # `Connection.send` would move tensors to shared memory.
    with suppress(OSError):  # The other process has ended, which the next read or the lifeline will show.
        connection.send_bytes(content)


class _Replies:
    """The worker's end of the connection, as the queue that a `QueueHandler` wants."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.lock = connection, threading.Lock()
        self.task, self.last = "", 0.0

    def put_nowait(self, message: object) -> None:
        with self.lock:
            if task := getattr(message, "task", ""):  # Training logs its progress at every step.
                if task == self.task and time.monotonic() - self.last < SECONDS_BETWEEN_UPDATES:
                    return
                self.task, self.last = task, time.monotonic()
            _send(self.connection, message)


def _serve(connection_end: int, lifeline_end: int, graceful: bool) -> None:
    """The worker's main program."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL if graceful else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def end_with_parent() -> None:
        os.read(lifeline_end, 1)
        os.kill(os.getpid(), signal.SIGTERM if graceful else signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    replies = _Replies(connection := Connection(connection_end))
    # A job's own children must not hold the connection open, which would hide a crash from the parent.
    os.set_inheritable(connection_end, False)
    os.register_at_fork(after_in_child=connection.close)
    log.setLevel(logging.INFO)
    log.addHandler(QueueHandler(replies))  # type: ignore[arg-type]  # It only ever puts.
    log.propagate = False
    with suppress(EOFError, OSError):
        while job := connection.recv_bytes():
            try:
                replies.put_nowait(_Outcome(pickle.loads(job)(replies.put_nowait)))
            except Exception as error:
                replies.put_nowait(_Outcome(None, _portable(error), traceback.format_exc().rstrip()))


def _portable(error: Exception) -> Exception:
    """The error in a form that is sure to unpickle, which a library's or a user's own class is not."""
    if isinstance(error, HchunkError):  # A job's own `Ended` must not pass for the end of this worker.
        return HchunkError(str(error))
    if isinstance(error, OSError):
        return error if type(error).__module__ == "builtins" else OSError(str(error))
    return JobError(": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]))


Item = TypeVar("Item")


def batched(items: Iterable[Item], max_bytes: int, size: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """Group consecutive items into batches of at most `max_bytes`. A batch always has at least one item."""
    batch: list[Item] = []
    filled = 0
    for item in items:
        needed = size(item)
        if batch and filled + needed > max_bytes:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += needed
    if batch:
        yield batch
