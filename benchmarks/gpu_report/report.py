"""Writes the report from whatever the jobs have stored so far."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from rich import box
from rich.table import Table

from benchmarks.gpu_report.figures import Compared, Replayed, Served
from benchmarks.gpu_report.jobs import JOBS
from benchmarks.gpu_report.servers import IS_BUNDLED, Launch
from benchmarks.gpu_report.sizes import GPU, OTHER_DRAFTERS, Cell, Sizes
from benchmarks.gpu_report.stretch import State, load
from benchmarks.gpu_report.targets import OURS, Row, targets
from benchmarks.gpu_report.timeline import PARTS, Split
from sglang_hspark.bench import report as bench_report
from sglang_hspark.bench.appended import Appended
from sglang_hspark.bench.results import save
from sglang_hspark.cli.bench import APPENDED
from sglang_hspark.cli.common import hardware

OUTPUT_LINES = 25
REHEARSAL = "**This is a rehearsal on a CPU, at small sizes. Its figures say nothing of a GPU.**"
FELL_BACK = "**Not every server started with its default flags.** The next table says why."
BUNDLED = (
    "It ran from the bundle, which lacks SGLang's prebuilt kernels. So on a GPU the other "
    "decodings use FlashInfer's attention, not their default; qwen-stock has our backend for it, "
    "which spares it a wait in every step. All prefill with FlashInfer's paged kernel."
)
TRACES = (
    "The models have random weights, and their tokens are overwritten with the traces'. Each cell "
    "is one run, and is replayed under the curve that its server had learned by its end."
)


def write(work: Path, sizes: Sizes, cells: list[Cell], state: State) -> None:
    """`cells` are those that there are traces for."""
    launches = {name: one for name in JOBS if (one := load(work / name / "launch.json", Launch))}
    rows = {
        (cell, name): Row(served, load(work / name / f"{cell.name}.replayed.json", Replayed))
        for cell in sorted(cells)
        for name in JOBS
        if (served := load(work / name / f"{cell.name}.served.json", Served))
    }
    checks = {
        name: launches[name].self_check_seconds if name in launches else None
        for name in ("smollm-hspark", OURS)
    }
    steps = {
        (kind, batch): [_splits(work / f"{kind}-{side}").get(batch) for side in ("hspark", "stock")]
        for kind in OTHER_DRAFTERS
        for batch in sizes.step_batches
    }
    ratios = {
        f"{kind}-{batch}": ours and stock and ours.step_ms() / stock.step_ms()
        for (kind, batch), (ours, stock) in steps.items()
    }
    judged = targets(cells, rows, checks, ratios)
    appended = load(work / "bench" / APPENDED, Appended)
    bench = appended.results if appended else None
    features = load(work / "smollm-hspark/features.json", list[Compared]) or []
    setup = ", ".join([hardware(), *(f"{n} {version(n)}" for n in ("torch", "triton", "sglang"))])
    sections = [
        "# GPU report",
        f"Measured on {setup}, with {os.cpu_count()} cores. "
        f"It has taken {state.seconds:.0f} s so far. Stretches: {state.stretches}.",
        REHEARSAL * (sizes is not GPU),
        BUNDLED * IS_BUNDLED,
        "## Targets",
        _table(
            ("Target", "Verdict", "Worst", "Missed in"), ((*t[:3], ", ".join(t[3])) for t in judged)
        ),
        FELL_BACK * any(launch.first_failure for launch in launches.values()),
        "## Jobs",
        _table(
            ("Job", "Outcome", "Seconds", "Attention", "Start-up s", "Self-check s"),
            _jobs(sizes, state, launches),
        ),
        "\n".join(f"- {name}: `{_flags(one, work)}`" for name, one in launches.items()),
        "## Real weights",
        bench_report.markdown(bench) if bench else "",
        _table(
            ("Feature", "Agrees with plain decoding", "Detail"),
            ((one.feature, "yes" if one.agrees else "NO", one.detail) for one in features),
        ),
        "## Traces on Qwen3-4B's shape",
        TRACES,
        _table(
            SPEED,
            (_speed(cell, job, row, rows.get((cell, OURS))) for (cell, job), row in rows.items()),
        ),
        "The device's time, from the first batch's start to the last one's end:",
        _table(TIME, (_time(*key, row.served) for key, row in rows.items())),
        "## A chat step with the other drafters",
        _table(STEPS, (_step(*key, *pair) for key, pair in steps.items() if any(pair))),
        *_outputs(work),
    ]
    work.with_name("report.md").write_text("\n\n".join(filter(None, sections)) + "\n", "utf-8")
    figures = {
        "setup": setup,
        "targets": [target._asdict() for target in judged],
        "state": state,
        "launches": launches,
        "bench": bench,
        "features": features,
        "cells": [c._asdict() | {"job": job} | row._asdict() for (c, job), row in rows.items()],
    }
    save(work.with_name("report.json"), figures)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(text.replace("|", r"\|") for text in row))
    return bench_report.plain_text(table).strip() if table.rows else ""


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _flags(launch: Launch, work: Path) -> str:
    return shlex.join(flag.replace(str(work), "work") for flag in launch.flags)


def _jobs(sizes: Sizes, state: State, launches: dict[str, Launch]) -> Iterator[list[str]]:
    for name in JOBS:
        if name in state.outcomes:
            words = f"FAILED: {error}" if (error := state.outcomes[name]) else "done"
        else:
            words = f"left out: {sizes.absent[name]}" if name in sizes.absent else "not finished"
        row = [name, words, _number(state.turns.get(name), ".0f")]
        if launch := launches.get(name):
            row += (
                str(launch.attention),
                f"{launch.seconds:.0f}",
                _number(launch.self_check_seconds, ".1f"),
            )
            if launch.first_failure:
                row[1] += f"; STARTED ONLY WITH FALLBACK FLAGS, after: {launch.first_failure}"
        yield row


SPEED = (
    *("Workload", "Batch", "Requests", "Mean prompt", "Job", "Tokens/s", "hspark ÷ this"),
    *("Replayed", "Measured ÷ replayed", "Accept length", "Replayed"),
)


def _speed(cell: Cell, job: str, row: Row, ours: Row | None) -> list[str]:
    served, replayed = row
    return [
        *(cell.workload, str(cell.batch), str(served.requests), f"{served.mean_prompt:,.0f}", job),
        f"{served.tokens_per_second:,.0f}",
        _number(ours and ours.over(row), ".3f"),
        _number(replayed and replayed.tokens_per_second, ",.0f"),
        _number(row.over_replay, ".3f"),
        f"{served.tokens / served.split.request_steps:.2f}",
        _number(replayed and replayed.accept_length, ".2f"),
    ]


TIME = (
    *("Workload", "Batch", "Job", "Seconds", *map(str.capitalize, PARTS)),
    *("Steps", "Mean batch", "Step ms", "Client's extra ms"),
)


def _time(cell: Cell, job: str, served: Served) -> list[str]:
    split, ms = served.split, sum(served.split.ms.values())
    return [
        *(cell.workload, str(cell.batch), job, f"{ms / 1e3:.2f}"),
        *(f"{split.share(part):.1%}" for part in PARTS),
        str(split.steps),
        f"{split.request_steps / split.steps:.1f}",
        f"{split.step_ms():.2f}",
        f"{1e3 * served.seconds - ms:.0f}",
    ]


STEPS = "Drafter", "Batch", "Our ms", "Without waiting", "Stock's ms", "Without waiting"


def _splits(folder: Path) -> dict[int, Split]:
    return load(folder / "steps.json", dict[int, Split]) or {}


def _step(kind: str, batch: int, *splits: Split | None) -> list[str]:
    times = (split and split.step_ms(waiting) for split in splits for waiting in (True, False))
    return [kind, str(batch), *(_number(ms, ".2f") for ms in times)]


def _outputs(work: Path) -> Iterator[str]:
    for name in JOBS:
        if (path := work / name / "output.txt").exists():
            lines = path.read_text(errors="replace").splitlines()[-OUTPUT_LINES:]
            yield "\n".join([f"## {name.capitalize()}", "", "```", *lines, "```"])
