"""What a prediction is worth, on a live server: chat answers, which the prompt does not hold.

python benchmarks/prediction.py [SERVER FLAGS]

Each prompt is asked with no prediction, with another prompt's answer, and with its own answer in
which three tokens of every sixty are inserted, dropped or changed: scattered, or in a row.
"""

import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from drafter_accept_length import PROMPTS
from transformers import AutoTokenizer

from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.server import Server, serve

TOKENS, PERIOD, WRONG = 240, 60, 3


def edited(answer: list[int], scattered: bool, rng: random.Random) -> list[int]:
    tokens = list(answer)
    for first in reversed(range(0, len(answer), PERIOD)):
        start = rng.randrange(PERIOD - WRONG)
        places = rng.sample(range(PERIOD), WRONG) if scattered else range(start, start + WRONG)
        for at in sorted((first + place for place in places), reverse=True):
            stray = rng.randrange(100, 20000)
            tokens[at : at + 1] = rng.choice([[], [stray], [*tokens[at : at + 1], stray]])
    return tokens


def ask(server: Server, ids: list[int], prediction: list[int]) -> tuple[list[int], Counter[str]]:
    sampling = {"temperature": 0, "max_new_tokens": TOKENS}
    sampling |= {"custom_params": {"prediction": prediction}}
    start = time.perf_counter()
    reply = server.post("/generate", input_ids=ids, sampling_params=sampling).json()
    seconds, output = time.perf_counter() - start, reply["output_ids"]
    return output, Counter(
        tokens=len(output), steps=reply["meta_info"]["spec_verify_ct"], s=seconds
    )


def main() -> None:
    conversations = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    tokenizer, rng = AutoTokenizer.from_pretrained(SMALL_MODEL), random.Random(0)
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    flags = ["--model-path", SMALL_MODEL, "--speculative-algorithm", "HYBRID_SPARK", *sys.argv[1:]]
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with TemporaryDirectory() as folder, serve(flags, Path(folder, "server.log")) as server:
        other, _ = ask(server, prompts[0], [])
        for ids in prompts[1:]:
            answer, spent = ask(server, ids, [])
            totals["none"] += spent
            predictions = {
                "wrong": other,
                "scattered": edited(answer, True, rng),
                "in a row": edited(answer, False, rng),
            }
            for name, prediction in predictions.items():
                output, spent = ask(server, ids, prediction)
                totals[name] += spent + Counter(differing=output != answer)
            other = answer
    for name, total in totals.items():
        speed, length = total["tokens"] / total["s"], total["tokens"] / total["steps"]
        print(f"{name}: {speed:.1f} tokens/s, {length:.2f} a step, {total['differing']} differ")


if __name__ == "__main__":
    main()
