"""Which traces each cell serves."""

import random
from functools import cache
from pathlib import Path

import msgspec

from benchmarks.gpu_report.dummy_qwen import TARGET
from benchmarks.gpu_report.sizes import Cell, Sizes
from sglang_hspark.errors import InputError
from sglang_hspark.policy.config import LONGEST_CHAIN
from sglang_hspark.replay.files import Trace, read_traces

SAMPLE = Path(__file__).parents[2] / "examples/traces.jsonl.gz"
DRAWS = 1000
_read = cache(read_traces)


def files_of(source: Path, sizes: Sizes) -> dict[str, Path]:
    """By workload. A folder has a file named after each. One file may also hold several
    workloads, if the first word of each trace's id names its own."""
    names = dict.fromkeys(cell.workload for cell in sizes.cells)
    files = sorted(source.glob("*.jsonl*")) if source.is_dir() else [source]
    found = {name: file for name in names for file in files if _stem(file) == name}
    if not found and len(files) == 1:
        found = {name: files[0] for name in names if _traces_in(files[0], name)}
    if not found:
        raise InputError(f"{source} has no traces of {', '.join(names)}; name a file after each")
    return found


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]


def _traces_in(file: Path, workload: str) -> list[Trace]:
    return [one for one in _read(file) if workload in (_stem(file), str(one.id).partition("-")[0])]


def traces_of(source: Path, sizes: Sizes) -> dict[Cell, list[Trace]]:
    files = files_of(source, sizes)
    cells = [cell for cell in sizes.cells if cell.workload in files]
    return {
        cell: draw(_traces_in(files[cell.workload], cell.workload), cell, sizes) for cell in cells
    }


def draw(traces: list[Trace], cell: Cell, sizes: Sizes) -> list[Trace]:
    """A seeded sample. It is drawn again until the prefix cache can hold all that its queue has
    cached, and what the queue then adds, since a prefix that was evicted would be computed anew."""
    from sglang_hspark.replay.replay import queue_of

    room = (TARGET | sizes.shape)["max_position_embeddings"] - 2 * (LONGEST_CHAIN + 1)
    usable = [_cut(trace, *sizes.longest) if sizes.longest else trace for trace in traces]
    usable = [trace for trace in usable if _length(trace) <= room]
    rng = random.Random(0)
    for _ in range(DRAWS if usable else 0):
        sample = rng.sample(usable, min(cell.traces, len(usable)))
        held = sum(_length(trace) for trace in queue_of(sample, cell.batch) if trace.cached_tokens)
        if held <= sizes.cached_tokens:
            return sample
    raise InputError(f"the traces of {cell.workload} are too long to serve at batch {cell.batch}")


def _length(trace: Trace) -> int:
    return len(trace.prompt_ids) + len(trace.output_ids)


def _cut(trace: Trace, prompt: int, output: int) -> Trace:
    """The prompt keeps its end, and the same share of it is cached."""
    kept = trace.prompt_ids[-prompt:]
    return msgspec.structs.replace(
        trace,
        prompt_ids=kept,
        cached_tokens=trace.cached_tokens * len(kept) // len(trace.prompt_ids),
        output_ids=trace.output_ids[:output],
        draft_ids=trace.draft_ids[:output],
        draft_confidence=trace.draft_confidence[:output],
    )


def write_traces(traces: list[Trace], path: Path) -> None:
    path.write_bytes(msgspec.json.Encoder().encode_lines(traces))
