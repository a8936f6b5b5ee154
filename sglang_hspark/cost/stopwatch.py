"""Times the steps and prefills of a running server, without making the host wait for the device.

An event on the forward stream marks the end of each pass. A pass's time runs from the end of the
one before to its own end, which is what it cost whether the device was busy or was waiting for
the host. So every moment of a busy server belongs to one pass, and each chunk of a long prompt is
a pass of its own. Events are read only once two more steps have been launched.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang_hspark.cost.curve import Load

MOST_PREFILLS = 16  # that are kept between two steps. Some servers never run a step


class HostEvent:
    """A CPU's work is done when its launch returns."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


class Span(NamedTuple):
    start: Any  # None if other work may lie between the two events
    end: Any


class Lap(NamedTuple):
    step_ms: float | None
    prefills: list[tuple[Load, float]]  # those just before the step, with their milliseconds


class Stopwatch:
    def __init__(self, new_event: Callable[[], Any], lag: int) -> None:
        """The device has finished a step by the time that `lag` more have been launched."""
        self._new_event, self._lag = new_event, lag
        self._last_end: Any = None
        self._prefills: deque[tuple[Load, Span]] = deque(maxlen=MOST_PREFILLS)
        self._under_way: deque[tuple[Span, list[tuple[Load, Span]]]] = deque()

    def restart(self) -> None:
        """The next pass starts here: what came before it was idleness, or other work."""
        self._last_end = self._new_event()
        self._last_end.record()

    def interrupt(self) -> None:
        """The pass in hand gets no time."""
        self._last_end = None

    def end_prefill(self, load: Load) -> None:
        if (span := self._end()).start is not None:
            self._prefills.append((load, span))

    def end_step(self) -> Lap | None:
        """Gives the times of the step `lag` before this one, if there was one."""
        self._under_way.append((self._end(), list(self._prefills)))
        self._prefills.clear()
        if len(self._under_way) <= self._lag:
            return None
        step, prefills = self._under_way.popleft()
        step.end.synchronize()
        step_ms = None if step.start is None else step.start.elapsed_time(step.end)
        return Lap(step_ms, [(load, start.elapsed_time(end)) for load, (start, end) in prefills])

    def _end(self) -> Span:
        start = self._last_end
        self.restart()
        return Span(start, self._last_end)
