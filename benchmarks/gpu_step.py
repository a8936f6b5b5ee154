"""A whole decode step on a GPU, beside stock DSPARK's, on Qwen3-4B's shape with dummy weights.

Random weights copy nothing, as on chat, and all servers verify 8 rows a request. A step's time
runs from its start to the next one's, so it holds all that the server does, scheduling too.
On FlashInfer, stock DSPARK waits for the device in every step; "unsynced" is stock DSPARK on our
attention backend, where it does not. Flags that this does not know are passed to the servers.
"""

import argparse
import os
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from dummy_qwen import launch_flags
from rich.console import Console
from rich.table import Table

from sglang_hspark.cli.server import Server, serve

PROMPT, TOKENS = 512, 100
LAUNCHER = [str(Path(__file__).with_name("timed_server.py"))]


def step_ms(server: Server, starts: Path, batch: int, temperature: float) -> float:
    """The median over the steps that ran the whole batch."""
    rng = random.Random(batch)
    prompts = [rng.choices(range(1000, 150_000), k=PROMPT) for _ in range(batch)]
    sampling = {"temperature": temperature, "max_new_tokens": TOKENS, "ignore_eos": True}
    starts.write_text("")
    server.post("/generate", input_ids=prompts, sampling_params=sampling)
    size, seconds = np.loadtxt(starts).T
    return 1e3 * float(np.median(np.diff(seconds[size == batch])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 32, 128])
    args, extra = parser.parse_known_args()
    if not (torch.cuda.is_available() and find_spec("sglang")):
        return print("The step's benchmark is skipped: it needs a CUDA device and SGLang.")
    cases = [(batch, temperature) for batch in args.batch_sizes for temperature in (0.0, 0.7)]
    times, free = [], []
    with tempfile.TemporaryDirectory() as name:
        folder, starts = Path(name), Path(name, "starts")
        for algorithm, ours in [("DSPARK", "0"), ("DSPARK", "1"), ("HYBRID_SPARK", "0")]:
            flags = [
                *launch_flags(folder, 128, PROMPT + TOKENS + 300),
                *extra,
                "--speculative-algorithm",
                algorithm,
            ]
            env = os.environ | {"STEP_STARTS": str(starts), "OUR_ATTENTION": ours}
            with serve(flags, folder / f"{len(times)}.log", LAUNCHER, env) as server:
                times.append([step_ms(server, starts, *case) for case in cases])
                free.append(torch.cuda.mem_get_info()[0])
    columns = "batch", "temp.", "stock ms", "unsynced ms", "ours ms", "/ stock", "/ unsynced"
    added = f"memory added to stock's: {(free[0] - free[-1]) / 1e9:.2f} GB"
    table = Table(*columns, title=torch.cuda.get_device_name(), caption=added)
    for case, *ms in zip(cases, *times, strict=True):
        ratios = (f"{ms[-1] / theirs:.3f}" for theirs in ms[:-1])
        table.add_row(*map(str, case), *(f"{own:.2f}" for own in ms), *ratios)
    Console().print(table)


if __name__ == "__main__":
    main()
