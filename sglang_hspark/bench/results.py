"""What a benchmark has measured so far. It is the JSON file, field for field."""

from pathlib import Path
from statistics import median
from typing import Any

import msgspec

VERSION = 1


class Difference(msgspec.Struct):
    """Where an answer first leaves the first answer that the same request got."""

    request: str
    position: int
    expected: int | None  # token ids; None past the end of an answer
    got: int | None
    logprob_gap: float | None
    near_tie: bool


class Run(msgspec.Struct):
    seconds: float
    output_tokens: int
    steps: int
    ttft_ms: float  # medians over its requests
    tpot_ms: float | None
    differences: list[Difference]


class Cell(msgspec.Struct, kw_only=True):
    workload: str
    concurrency: int
    column: str
    requests: int
    tokens_per_second: float  # the median of the runs
    slowest: float
    fastest: float
    ttft_ms: float
    tpot_ms: float | None
    accept_length: float
    outputs: str  # same, near ties, differ, or not compared
    runs: list[Run]

    @classmethod
    def of(cls, runs: list[Run], compared: bool, **which: Any) -> "Cell":
        speeds = [run.output_tokens / run.seconds for run in runs]
        ties = [one.near_tie for run in runs for one in run.differences]
        outputs = "same" if not ties else "near ties" if all(ties) else "differ"
        return cls(
            **which,
            tokens_per_second=median(speeds),
            slowest=min(speeds),
            fastest=max(speeds),
            ttft_ms=median(run.ttft_ms for run in runs),
            tpot_ms=middle([run.tpot_ms for run in runs if run.tpot_ms is not None]),
            accept_length=sum(run.output_tokens for run in runs) / sum(run.steps for run in runs),
            outputs=outputs if compared else "not compared",
            runs=runs,
        )


class Results(msgspec.Struct, kw_only=True):
    version: int = VERSION
    model: str
    hardware: str
    temperature: float
    workloads: dict[str, int]  # the requests in each one's file
    servers: dict[str, list[str] | str | None]  # each column's flags or address
    side_by_side: bool = False
    complete: bool = False
    skipped: dict[str, str] = {}  # why a column did not start
    failed: dict[str, str] = {}  # why one stopped part of the way
    cells: list[Cell] = []

    def keep(self, cell: Cell) -> None:
        """In place of the same cell with fewer runs, and in the order of the table."""
        by_key = {self._key(one): one for one in [*self.cells, cell]}
        self.cells = [by_key[key] for key in sorted(by_key)]

    def _key(self, cell: Cell) -> tuple[int, int, int]:
        workload, column = list(self.workloads), list(self.servers)
        return workload.index(cell.workload), cell.concurrency, column.index(cell.column)

    def by_workload(self) -> dict[str, list[Cell]]:
        names = dict.fromkeys(cell.workload for cell in self.cells)
        return {name: [cell for cell in self.cells if cell.workload == name] for name in names}

    def encode(self) -> bytes:
        return _encode(self)


def _encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def save(path: Path, value: object) -> None:
    """As JSON, and whole or not at all, whenever the process is stopped."""
    draft = path.with_suffix(".part")
    draft.write_bytes(_encode(value))
    draft.replace(path)


def middle(values: list[float]) -> float | None:
    return median(values) if values else None
