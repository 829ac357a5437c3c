"""Handlers that turn a scheduler's signal, or Ctrl-C, into a request to stop at the end of the step."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from supcon_mpl.common.errors import StoppedBySignal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
FORCE_STOP_DELAY_SECONDS = 5
"""A signal repeated within this time is a launcher forwarding one that the ranks also received."""
GRACE_PERIOD_SECONDS = 5.0
"""A loop that cannot save its progress may run this long from its start, so that a short one is not discarded."""
_request_times: list[float] = []


def is_stop_requested() -> bool:
    return bool(_request_times)


def should_interrupt(start_time: float) -> bool:
    """Return whether a loop that began at `start_time`, by `time.monotonic`, must stop now."""
    return is_stop_requested() and time.monotonic() - start_time >= GRACE_PERIOD_SECONDS


def iterate_until_stopped[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, or raise `StoppedBySignal` after a stop signal. For work that one rank does alone."""
    start_time = time.monotonic()
    for item in items:
        if should_interrupt(start_time):
            raise StoppedBySignal("stopped by a signal; run the same command to resume")
        yield item


def _handle_signal(signal_number: int, _: object) -> None:
    _request_times.append(time.monotonic())
    if signal_number == signal.SIGINT and _request_times[-1] - _request_times[0] > FORCE_STOP_DELAY_SECONDS:
        raise KeyboardInterrupt


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Record `STOP_SIGNALS` as stop requests within the context, which may be nested.

    Ctrl-C more than `FORCE_STOP_DELAY_SECONDS` after the first request raises KeyboardInterrupt immediately.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _handle_signal:
        yield
        return
    previous_handlers = {signal_number: signal.signal(signal_number, _handle_signal) for signal_number in STOP_SIGNALS}
    try:
        yield
    finally:
        _request_times.clear()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
