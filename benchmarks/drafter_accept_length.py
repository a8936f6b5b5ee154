"""The small drafter's greedy accept length under stock DSPARK, on a live server.

python benchmarks/drafter_accept_length.py [REQUESTS]

REQUESTS has one {"messages": [...]} a line. By default the prompts below are used. The drafter
saw none of them: it was trained only on conversations that the model made up.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.server import serve

PROMPTS = [
    "My sourdough never rises. Any advice?",
    "Summarise the causes of the First World War.",
    "In what ways do frogs differ from toads?",
    "Draft a polite note asking my neighbour to trim a hedge.",
    "Should I learn the piano or the guitar first?",
    "Plan three days in Lisbon on a small budget.",
    "Where does the energy in a thunderstorm come from?",
    "Teach me how binary search works.",
    "Recommend some ways to save for retirement.",
    "Pretend that you are a ship's cook, and talk about your day.",
    "Do electric cars really help the climate?",
    "Outline a lesson on fractions for ten-year-olds.",
]


def accept_length(conversations: list[list[dict[str, str]]]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    ids = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    flags = ["--model-path", SMALL_MODEL, "--dtype", "float32", "--speculative-algorithm", "DSPARK"]
    sampling = {"temperature": 0, "max_new_tokens": 128}
    with TemporaryDirectory() as folder, serve(flags, Path(folder, "server.log")) as server:
        replies = server.post("/generate", input_ids=ids, sampling_params=sampling).json()
    # A request's first token comes from prefill, not from a step.
    infos = [reply["meta_info"] for reply in replies]
    tokens = sum(info["completion_tokens"] - 1 for info in infos)
    return tokens / sum(info.get("spec_verify_ct", 0) for info in infos)


if __name__ == "__main__":
    conversations = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    if len(sys.argv) > 1:
        lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").split("\n")
        conversations = [json.loads(line)["messages"] for line in lines if line.strip()]
    print(f"{accept_length(conversations):.3f}")
