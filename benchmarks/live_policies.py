"""Accept length and speed of live servers on a file of requests, one request at a time.

    python benchmarks/live_policies.py examples/requests.jsonl --only copy edit --dtype float32

Any other flag goes to the servers.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from transformers import AutoTokenizer

from sglang_hspark.cli.server import serve
from sglang_hspark.drafters import SMALL_MODEL
from sglang_hspark.options import ALGORITHM, COST_CURVE, POLICY
from sglang_hspark.replay.files import read_lines
from sglang_hspark.replay.requests import Request

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("requests", type=Path)
parser.add_argument("--model-path", default=SMALL_MODEL)
parser.add_argument("--only", nargs="+", default=[""], help="requests whose id starts so")
parser.add_argument("--servers", nargs="+", default=["hspark", "paper", "DSPARK"])
parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 0.6])
parser.add_argument("--cost-curve", help="by default each server times its own")
args, server_flags = parser.parse_known_args()

tokenizer = AutoTokenizer.from_pretrained(args.model_path)
requests = read_lines(args.requests, msgspec.json.Decoder(Request).decode).values()
requests = [request for request in requests if str(request.id).startswith(tuple(args.only))]

for name in args.servers:
    flags = ["--model-path", args.model_path, "--random-seed", "0", *server_flags]
    flags += ["--speculative-algorithm", name if name == "DSPARK" else ALGORITHM]
    if name != "DSPARK":
        flags += [
            POLICY.option,
            name,
            *([COST_CURVE.option, args.cost_curve] * bool(args.cost_curve)),
        ]
    with TemporaryDirectory() as folder, serve(flags, Path(folder, "server.log")) as server:
        for temperature in args.temperatures:
            tokens, steps, start = 0, 0, time.perf_counter()
            for request in requests:
                sampling = {
                    "temperature": temperature,
                    "max_new_tokens": request.max_tokens or 1024,
                }
                ids = request.prompt_ids(tokenizer)
                reply = server.post("/generate", input_ids=ids, sampling_params=sampling).json()
                tokens += reply["meta_info"]["completion_tokens"]
                steps += reply["meta_info"]["spec_verify_ct"]
            speed = tokens / (time.perf_counter() - start)
            print(
                f"{name}, temperature {temperature}: {tokens} tokens, "
                f"accept length {tokens / steps:.2f}, {speed:.1f} tokens/s",
                flush=True,
            )
