"""Runs jobs for a stretch of time, each in a process of its own, and keeps what became of them.

Only one job uses the card at a time, its server's start-up included. What can overlap is the work
on the host: the later jobs import SGLang while the kernels compile, and then wait for their turn.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec
import psutil

from sglang_hspark.bench.results import save
from sglang_hspark.server import kill_tree

Stored = TypeVar("Stored")

# A job counts as hung after twice its estimate, and so many seconds more for a first compile.
GRACE = 90
IMPORT_SECONDS = 180  # the longest that the others wait for a job to import
POLL = 0.05  # seconds


def load(path: Path, kind: type[Stored]) -> Stored | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None


class Turn(NamedTuple):
    """A job's turn on the card. The job and the runner signal with empty files in its folder."""

    folder: Path

    def signal(self, word: Literal["waiting", "go", "done"]) -> None:
        (self.folder / f".{word}").touch()

    def has(self, word: Literal["waiting", "go", "done"]) -> bool:
        return (self.folder / f".{word}").exists()

    def wait(self) -> None:
        self.signal("waiting")
        while not self.has("go"):
            time.sleep(POLL)

    def began(self) -> float:
        """When the job both had its turn and was ready for it, by `time.time`."""
        return max((self.folder / f".{word}").stat().st_mtime for word in ("waiting", "go"))

    def clear(self) -> None:
        for file in self.folder.glob(".*"):
            file.unlink()


class Task(NamedTuple):
    name: str
    command: list[str]
    seconds: float  # an estimate
    timed: bool = True  # so it starts only when no other job is still importing


class State(msgspec.Struct):
    seconds: float = 0  # of all stretches
    stretches: int = 0
    turns: dict[str, float] = {}  # the seconds that each job has had the card
    # Of each job that has ended, its error if it failed. The others are run again.
    outcomes: dict[str, str | None] = {}


class _Running:
    def __init__(self, task: Task, work: Path) -> None:
        self.task, self.turn, self.was_stopped = task, Turn(work / task.name), False
        self.turn.folder.mkdir(exist_ok=True)
        self.turn.clear()
        with (self.turn.folder / "job.log").open("a") as log:
            self.process = psutil.Popen(task.command, stdout=log, stderr=subprocess.STDOUT)

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def is_off_the_card(self) -> bool:
        return self.has_ended() or self.turn.has("done")

    def has_imported(self) -> bool:
        return self.is_off_the_card() or self.turn.has("waiting")

    def error(self) -> str | None:
        if not (status := self.process.returncode):
            return None
        said = (self.turn.folder / "job.log").read_text(errors="replace").strip().splitlines()
        return said[-1] if said and status > 0 else f"exit status {status}"


class Stretch:
    def __init__(
        self, work: Path, seconds: float, overlaps: bool, publish: Callable[[State], None]
    ) -> None:
        """`publish` is called whenever there is more to report."""
        self.state = load(work / "state.json", State) or State()
        self._work, self._overlaps, self._publish = work, overlaps, publish
        self._start, self._before = time.monotonic(), self.state.seconds
        self._end = self._start + seconds

    def run(self, tasks: Sequence[Task]) -> None:
        """In order, for as long as the next one is likely to fit. The first is always begun, and
        one that the end of the stretch cuts short is begun again in the next."""
        waiting = [task for task in tasks if task.name not in self.state.outcomes]
        self.state.stretches += bool(waiting)
        first = waiting[:1]
        try:
            while waiting and (waiting[:1] == first or self._fits(waiting[0])):
                group = self._group(waiting)
                waiting = waiting[len(group) :] if self._run_group(group) else []
        finally:
            self._save()

    def _fits(self, task: Task) -> bool:
        return time.monotonic() + task.seconds <= self._end

    def _group(self, tasks: Sequence[Task]) -> list[Task]:
        """Those that start together: all that should fit, and one more in case they run early."""
        group, finish = [], time.monotonic()
        for task in tasks if self._overlaps else tasks[:1]:
            group.append(task)
            if (finish := finish + task.seconds) > self._end:
                break
        return group

    def _run_group(self, group: Sequence[Task]) -> bool:
        """Whether all of them got their turn."""
        with ExitStack() as stack:
            jobs = [_Running(task, self._work) for task in group]
            for job in jobs:
                stack.callback(kill_tree, job.process)
            begun: list[_Running] = []
            imported_by = time.monotonic() + IMPORT_SECONDS
            for job in jobs:
                if job.task.timed:
                    self._wait(lambda: all(each.has_imported() for each in jobs), imported_by)
                if begun and not self._fits(job.task):
                    break
                begun.append(job)
                self._give_turn(job)
                self._collect(begun)
            self._wait(lambda: all(job.has_ended() for job in begun), self._end)
            self._collect(begun)
            return begun == jobs

    def _give_turn(self, job: _Running) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {job.task.name}", flush=True)
        start = time.monotonic()
        name, before = job.task.name, self.state.turns.get(job.task.name, 0)
        limit = start + 2 * job.task.seconds + GRACE - before
        job.turn.signal("go")
        ended = self._wait(job.is_off_the_card, limit)
        self.state.turns[name] = before + time.monotonic() - start
        if not ended:
            kill_tree(job.process)
            job.was_stopped = True
            if limit < self._end:
                self.state.outcomes[name] = f"stopped after {self.state.turns[name]:.0f} s"
        elif not self._overlaps:
            self._wait(job.has_ended, self._end)

    def _wait(self, condition: Callable[[], bool], until: float) -> bool:
        while not condition():
            if time.monotonic() >= min(until, self._end):
                return False
            time.sleep(POLL)
        return True

    def _collect(self, jobs: Sequence[_Running]) -> None:
        for job in jobs:
            if job.has_ended() and not job.was_stopped and job.task.name not in self.state.outcomes:
                error = self.state.outcomes[job.task.name] = job.error()
                if error:
                    print(f"{job.task.name} failed: {error}", file=sys.stderr, flush=True)
        self._save()

    def _save(self) -> None:
        self.state.seconds = self._before + time.monotonic() - self._start
        save(self._work / "state.json", self.state)
        self._publish(self.state)
