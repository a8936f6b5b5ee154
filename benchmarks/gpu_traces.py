"""Tokens per second of the real server on a GPU, on traces, under each policy.

The server is that of gpu_step.py, with the cost curve that it times itself. Only the tokens come
from the traces: the time is what scheduling, prefill, drafting and verifying take. Flags that this
does not know are passed to the servers.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from uuid import uuid4

import requests
import torch
from dummy_qwen import launch_flags
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sglang_hspark.cli.server import Server, serve
from sglang_hspark.replay.files import Trace, read_traces

LAUNCHER = [str(Path(__file__).with_name("scripted_server.py"))]


def tokens_per_second(server: Server, traces: list[Trace], first: int, batch: int) -> float:
    """`batch` clients work through the traces, repeated whole to at least two for each."""
    server.http.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=batch))

    def ask(number: int) -> int:
        trace = traces[number]
        sampling = {"temperature": 0, "max_new_tokens": len(trace.output_ids), "ignore_eos": True}
        body = {"input_ids": trace.prompt_ids, "sampling_params": sampling}
        reply = server.post("/generate", rid=f"{first + number}-{uuid4().hex}", **body).json()
        if reply["output_ids"] != trace.output_ids:
            raise SystemExit(f"the output left trace {trace.id}")
        return len(trace.output_ids)

    queue, start = [*range(len(traces))] * -(-2 * batch // len(traces)), time.perf_counter()
    with ThreadPoolExecutor(batch) as clients:
        return sum(clients.map(ask, queue)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4])
    parser.add_argument("--policies", nargs="+", default=["paper", "hspark"])
    args, extra = parser.parse_known_args()
    files = [read_traces(path) for path in args.traces]
    firsts = accumulate(map(len, files), initial=0)
    cases = [
        (path.name, traces, first, batch)
        for path, traces, first in zip(args.traces, files, firsts, strict=False)
        for batch in args.batch_sizes
    ]
    longest = max(len(t.prompt_ids) + len(t.output_ids) for traces in files for t in traces)
    env, speeds = os.environ | {"TRACES": os.pathsep.join(map(str, args.traces))}, []
    with tempfile.TemporaryDirectory() as name:
        flags = launch_flags(Path(name), max(args.batch_sizes), longest + 1024)
        flags += ["--speculative-algorithm", "HYBRID_SPARK", "--disable-radix-cache", *extra]
        for policy in args.policies:
            log = Path(name, f"{policy}.log")
            with serve(
                [*flags, "--speculative-hspark-policy", policy], log, LAUNCHER, env
            ) as server:
                speeds.append([tokens_per_second(server, *case[1:]) for case in cases])
    table = Table("traces", "batch", *args.policies, title=torch.cuda.get_device_name())
    for (file, _, _, batch), *figures in zip(cases, *speeds, strict=True):
        table.add_row(Text(file), str(batch), *(f"{figure:.0f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
