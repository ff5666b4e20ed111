"""Hold back Ctrl-C, SIGTERM and SIGHUP until a step has ended and been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from hchunk.support.workers import STOP_SIGNALS


@dataclass
class Stop:
    """The number of the signal that asked to stop, or 0 while none has."""

    signal: int = 0


@contextmanager
def deferring_signals() -> Iterator[Stop]:
    """Record a signal to stop, and give it its usual effect only after the block. A second Ctrl-C acts at once."""
    stop = Stop()

    def defer(number: int, frame: FrameType | None) -> None:
        if number == stop.signal == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    # Only the main thread may set handlers, and a signal that the caller ignores, as nohup does, stays ignored.
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: signal.signal(number, defer)
        for number in numbers
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if stop.signal:
        if callable(handler := before.get(signal.Signals(stop.signal))):
            handler(stop.signal, None)
        raise SystemExit(128 + stop.signal)
