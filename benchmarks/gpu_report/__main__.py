"""Measures and tests HYBRID_SPARK on a GPU, for one stretch of time. Run it again to go on."""

import argparse
import shutil
import signal
import sys
import tarfile
from functools import partial
from pathlib import Path

from benchmarks.gpu_report import report
from benchmarks.gpu_report.jobs import JOBS
from benchmarks.gpu_report.sizes import sizes_here
from benchmarks.gpu_report.stretch import State, Stretch, Task, load
from benchmarks.gpu_report.workloads import SAMPLE, files_of
from sglang_hspark.bench.results import save
from sglang_hspark.errors import InputError


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-report", description=__doc__)
    names = {"nargs": "+", "choices": JOBS, "metavar": "JOB"}
    parser.add_argument("--traces", type=Path, default=SAMPLE, help="a folder of traces, or a file")
    parser.add_argument("--output", type=Path, default=Path("gpu-report"), metavar="FOLDER")
    parser.add_argument("--jobs", **names, default=JOBS, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--again", **names, default=[], help="discard these jobs' results first")
    parser.add_argument("--stretch", type=float, metavar="SECONDS", help="the most for this run")
    parser.add_argument("--total", type=float, metavar="SECONDS", help="the most for all runs")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    sizes, work = sizes_here(), args.output.resolve() / "work"
    files = files_of(args.traces, sizes)
    cells = [cell for cell in sizes.cells if cell.workload in files]
    work.mkdir(parents=True, exist_ok=True)
    state = load(work / "state.json", State) or State()
    for name in args.again:
        shutil.rmtree(work / name, ignore_errors=True)
        state.outcomes.pop(name, None)
        state.turns.pop(name, None)
    save(work / "state.json", state)

    command = [sys.executable, "-m", f"{__package__}.jobs"]
    tasks = [
        Task(
            name,
            [*command, str(work / name), str(args.traces.resolve())],
            sizes.estimates[job.kind],
            timed=job.kind != "compile",
        )
        for name, job in JOBS.items()
        if name in args.jobs and name not in sizes.absent
    ]
    total = args.total or sizes.total
    seconds = min(args.stretch or sizes.stretch, total - state.seconds)
    stretch = Stretch(work, seconds, sizes.overlaps, partial(report.write, work, sizes, cells))
    try:
        stretch.run(tasks if seconds > 0 else [])
    finally:
        with tarfile.open(args.output / "work.tar.gz", "w:gz", compresslevel=1) as tar:
            tar.add(work, "work", filter=lambda one: None if _is_traces(one.name) else one)

    outcomes = stretch.state.outcomes
    print((args.output / "report.md").read_text())
    if left := [task.name for task in tasks if task.name not in outcomes]:
        spent = f", with a --total above {total:.0f}" * (stretch.state.seconds >= total)
        print(f"Not finished: {', '.join(left)}. Run the command again{spent}.")
    else:
        print(f"Finished. The report is {args.output / 'report.md'}.")
    if failed := [name for name, error in outcomes.items() if error]:
        sys.exit(f"These jobs failed: {' '.join(failed)}. --again runs a job once more.")


def _is_traces(name: str) -> bool:
    """They are large, and can be drawn again."""
    return name.endswith(".jsonl")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped
    try:
        main(arguments())
    except InputError as error:
        sys.exit(f"gpu-report: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
