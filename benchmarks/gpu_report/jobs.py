"""The jobs, most valuable first. Run as a program, this does one of them."""

import pkgutil
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report.servers import Context
from benchmarks.gpu_report.sizes import OTHER_DRAFTERS, sizes_here
from sglang_hspark.errors import InputError, ServerError
from sglang_hspark.server import cause_of


class Job(NamedTuple):
    function: str  # in this package. It takes a Context, and raises if the job fails
    arguments: tuple[str, ...]
    kind: str  # which of the estimates in `sizes.py` holds for it


JOBS = {
    "compile": Job("kernels:compile_all", (), "compile"),
    "smollm-plain": Job("real_weights:bench_peer", ("plain",), "peer"),
    "smollm-reference": Job("real_weights:record_reference", (), "reference"),
    "smollm-hspark": Job("real_weights:default_launch", (), "default"),
    "smollm-dspark": Job("real_weights:bench_peer", ("dspark",), "peer"),
    "smollm-ngram": Job("real_weights:bench_peer", ("ngram",), "peer"),
    "qwen-hspark": Job("traces:serve_traces", ("hspark",), "policy"),
    "qwen-stock": Job("traces:serve_traces", ("stock",), "stock"),
    "qwen-dspark": Job("traces:serve_traces", ("dspark",), "policy"),
    "qwen-paper": Job("traces:serve_traces", ("paper",), "policy"),
    **{
        f"{kind}-{decoding}": Job("steps:time_steps", (kind, decoding), "steps")
        for kind in OTHER_DRAFTERS
        for decoding in ("hspark", "stock")
    },
    "tests": Job("jobs:run_tests", (), "tests"),
    "selection": Job("jobs:time_selection", (), "selection"),
}


def run_tests(job: Context) -> None:
    """Nothing in them is timed, so they share the card with each other."""
    _run(job, "make", "--silent", "test-gpu", f"FLAGS=-q -ra {job.sizes.tests}")


def time_selection(job: Context) -> None:
    _run(job, sys.executable, "benchmarks/gpu_selection.py")


def _run(job: Context, *command: str) -> None:
    """The report shows the end of what it prints."""
    job.turn.wait()
    with (job.folder / "output.txt").open("w") as output:
        if subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode:
            raise ServerError(f"`{shlex.join(command)}` failed")


if __name__ == "__main__":
    folder, traces = map(Path, sys.argv[1:])
    own = JOBS[folder.name]
    try:
        function = pkgutil.resolve_name(f"{__package__}.{own.function}")
        function(Context(folder, sizes_here(), traces), *own.arguments)
    except (InputError, ServerError) as error:
        print(error, flush=True)
        sys.exit(cause_of(error))
