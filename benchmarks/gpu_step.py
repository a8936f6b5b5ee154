"""A whole decode step on a GPU, beside stock DSPARK's, on Qwen3-4B's shape with dummy weights.

Both verify 8 rows a request, as on chat: ours under a cost curve that is flat up to there and
steep beyond. A step's time is the difference between a long and a short run, over the difference
in steps, so it holds all that the server does: scheduling too. Flags are passed to both servers.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from sglang_hspark.cli.server import Server, serve

TARGET = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,  # tied dummy weights would repeat one token
}
DRAFTER = TARGET | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "block_size": 7,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "num_target_layers": 36,
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
PROMPT, SHORT, LONG, REPEATS = 512, 8, 72, 3


def step_ms(server: Server, batch: int, temperature: float) -> tuple[float, float]:
    """The median step, and the accept length."""
    rng = random.Random(batch)
    prompts = [rng.choices(range(1000, 150_000), k=PROMPT) for _ in range(batch)]

    def run(tokens: int) -> tuple[float, float]:
        sampling = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
        start = time.perf_counter()
        replies = server.post("/generate", input_ids=prompts, sampling_params=sampling).json()
        steps = statistics.mean(reply["meta_info"]["spec_verify_ct"] for reply in replies)
        return 1e3 * (time.perf_counter() - start), steps

    run(SHORT)  # fills the prefix cache
    pairs = [(run(SHORT), run(LONG)) for _ in range(REPEATS)]
    times = [(long[0] - short[0]) / (long[1] - short[1]) for short, long in pairs]
    return statistics.median(times), (LONG - 1) / pairs[0][1][1]


def launch_flags(folder: Path) -> list[str]:
    for name, config in {"target": TARGET, "drafter": DRAFTER}.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return [
        *("--model-path", str(folder / "target"), "--load-format", "dummy"),
        *("--speculative-draft-model-path", str(folder / "drafter"), "--skip-tokenizer-init"),
        *("--max-running-requests", "128", "--cuda-graph-backend-prefill", "disabled"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 128])
    args, extra = parser.parse_known_args()
    if not (torch.cuda.is_available() and find_spec("sglang")):
        return print("The step's benchmark is skipped: it needs a CUDA device and SGLang.")
    cases = [(batch, temperature) for batch in args.batch_sizes for temperature in (0.0, 0.7)]
    ours = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*launch_flags(folder), *extra, "--speculative-algorithm"]
        with serve([*flags, "DSPARK"], folder / "log") as server:
            stock = {case: step_ms(server, *case) for case in cases}
        for batch in args.batch_sizes:
            curve = {"base_ms": 9, "verify_tokens": [0, 8 * batch, 9**5], "verify_ms": [0, 0, 9e8]}
            (folder / "curve.json").write_text(json.dumps(curve))
            env = os.environ | {"HSPARK_COST_CURVE": str(folder / "curve.json")}
            with serve([*flags, "HYBRID_SPARK"], folder / "log", env=env) as server:
                ours |= {case: step_ms(server, *case) for case in cases if case[0] == batch}
    columns = "batch", "temperature", "DSPARK ms", "accepts", "ours ms", "accepts", "ours / DSPARK"
    table = Table(*columns, title=torch.cuda.get_device_name())
    for case in cases:
        figures = *stock[case], *ours[case], ours[case][0] / stock[case][0]
        table.add_row(*map(str, case), *(f"{figure:.3f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
