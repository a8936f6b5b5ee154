"""Where the device's time goes, from events that are read only after the run.

An event is recorded at each edge of a batch, of a model's pass and of a graph's replay. The time
between two events belongs to the part that was being launched. But if the stream is empty when the
second is recorded, the device has caught up with the host, and that time counts as waiting. It
also holds the few small kernels between two graphs, so waiting is overstated a little.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import torch

PARTS = PREFILL, DRAFTER, TARGET, KERNELS, WAITING = (
    *("prefill", "drafter", "target", "kernels", "waiting"),
)


class Mark(NamedTuple):
    event: Any
    part: str  # that was launched since the mark before
    starved: bool  # the device had run out of work


class Split(msgspec.Struct):
    ms: dict[str, float]  # by part, from the first batch's start to the last one's end
    steps: int
    request_steps: int

    def step_ms(self, waiting: bool = True) -> float:
        left_out = [PREFILL] if waiting else [PREFILL, WAITING]
        return sum(ms for part, ms in self.ms.items() if part not in left_out) / self.steps

    def share(self, part: str) -> float:
        return self.ms[part] / sum(self.ms.values())


def ms_by_part(marks: Sequence[Mark]) -> dict[str, float]:
    ms = dict.fromkeys(PARTS, 0.0)
    for start, end in pairwise(marks):
        ms[WAITING if end.starved else end.part] += start.event.elapsed_time(end.event)
    return ms


class Instant(NamedTuple):
    """An event on a CPU, whose work is done when its launch returns."""

    seconds: float

    def elapsed_time(self, end: "Instant") -> float:
        return 1e3 * (end.seconds - self.seconds)


class Timeline:
    def __init__(self, stream: Any) -> None:
        """`stream` is the one that the batches run on."""
        self._stream, self._marks, self.part = stream, list[Mark](), WAITING
        self.batches: list[int] = []  # the requests of each decode step

    @contextmanager
    def running(self, part: str) -> Iterator[None]:
        self._mark()
        outer, self.part = self.part, part
        yield
        self._mark()
        self.part = outer

    def _mark(self) -> None:
        """Neither the query nor the record waits for the device."""
        if not isinstance(self._stream, torch.cuda.Stream):
            return self._marks.append(Mark(Instant(time.perf_counter()), self.part, False))
        starved, event = self._stream.query(), torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append(Mark(event, self.part, starved))

    def split(self) -> Split:
        """The device must have finished all that was launched."""
        return Split(ms_by_part(self._marks), len(self.batches), sum(self.batches))
