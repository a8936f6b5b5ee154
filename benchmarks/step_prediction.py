"""How well the learned cost curve foretells a live server's steps.

    python benchmarks/step_prediction.py --dtype float32

Each step is set against the curve as it stood before it had learned from that step, and against
the curve from start-up. The server starts with an empty cache. The requests are the samples of
`hspark bench`, and any other flag goes to the server.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from sglang_hspark.bench.workloads import SAMPLES
from sglang_hspark.cost.cache import FOLDER_VARIABLE
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.options import ALGORITHM
from sglang_hspark.replay.requests import read_requests
from sglang_hspark.server import Server, serve

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--requests", nargs="+", type=Path, default=SAMPLES)
parser.add_argument("--model-path", default=SMALL_MODEL)
parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8])
parser.add_argument("--num-requests", type=int, default=3, help="or the concurrency, if more")
parser.add_argument("--max-tokens", type=int, default=160)
parser.add_argument("--keep", type=Path, help="a folder for the log, the steps and the curve")
args, server_flags = parser.parse_known_args()
tokenizer = AutoTokenizer.from_pretrained(args.model_path)


def run(server: Server, path: Path, concurrency: int) -> None:
    requests = list(read_requests(path).items())

    def ask(at: int) -> None:
        place, request = requests[at % len(requests)]
        ids = request.prompt_ids(tokenizer, place)
        sampling = {"temperature": 0, "max_new_tokens": args.max_tokens}
        server.post("/generate", input_ids=ids, sampling_params=sampling)

    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(ask, range(max(args.num_requests, concurrency))))


def figures(steps: list[dict[str, float]]) -> list[str]:
    if not steps:
        return ["0"]
    of = {key: np.array([step[key] for step in steps]) for key in steps[0]}
    error, first = (abs(of[key] / of["ms"] - 1) for key in ("expected", "first"))
    shares = of["drafts"].mean(), np.median(error), np.percentile(error, 90), np.median(first)
    return [str(len(steps)), f"{of['tier'].mean():.1f}", *(f"{share:.1%}" for share in shares)]


table = Table(
    *("Requests", "At once", "Steps", "Rows", "Drafted"),
    *("Median error", "90th percentile", "Median at start-up"),
    box=None,
)
with TemporaryDirectory() as scratch:
    (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
    log, noted = folder / "server.log", folder / "steps.jsonl"
    noted.write_text("")
    flags = ["--model-path", args.model_path, "--speculative-algorithm", ALGORITHM, *server_flags]
    env = os.environ | {"STEP_TIMES": str(noted), FOLDER_VARIABLE: scratch}
    launcher = [str(Path(__file__).with_name("learning_server.py"))]
    with serve(flags, log, launcher, env) as server, noted.open() as lines:
        every = []
        for path, concurrency in product(args.requests, args.concurrency):
            run(server, path, concurrency)
            every += (steps := [*map(json.loads, lines.readlines())])
            table.add_row(path.name, str(concurrency), *figures(steps))
        table.add_row("all", "", *figures(every))
    print(*(line for line in log.read_text().splitlines() if "HYBRID_SPARK: " in line), sep="\n")
Console(markup=False, width=120).print(table)
