"""`hspark demo`: one edit and one chat answer from a live server, with their speed."""

import time
from argparse import Namespace
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from rich.table import Table
from transformers import AutoTokenizer

from sglang_hspark.cli.common import console
from sglang_hspark.cli.server import Server, serve
from sglang_hspark.options import ALGORITHM, SOURCES, SOURCES_KEY

# A file of the pinned SGLang release, so the same on every machine.
SOURCE_FILE = "sglang/srt/entrypoints/request_headers.py"
EDIT = (
    "Rename `apply_header_overrides` to `apply_headers`.\n\n"
    "```python\n{}```\n\nWrite the same code with `apply_headers`."
)
QUESTION = "How can I get better at running long distances?"
LIMITS: dict[str, dict[str, Any]] = {
    "edit": {"max_new_tokens": 600, "stop": "\n```", "no_stop_trim": True},
    "chat": {"max_new_tokens": 200},
}
PLAIN = "plain"


class Answer(NamedTuple):
    ids: list[int]
    seconds: float  # from the request to its last token, so with prefill
    info: dict[str, Any]


def prompts() -> dict[str, str]:
    source = distribution("sglang").locate_file(SOURCE_FILE).read_text()
    return {"edit": EDIT.format(source), "chat": QUESTION}


def run(args: Namespace) -> None:
    model, compare, server_flags = args.model_path, args.compare, args.server_flags
    tokenizer = AutoTokenizer.from_pretrained(model)
    # In float32 the algorithms agree token for token; in bfloat16 near ties can part them.
    common = ["--model-path", model, *([] if torch.cuda.is_available() else ["--dtype", "float32"])]
    answers: dict[str, dict[str, Answer]] = {task: {} for task in LIMITS}
    for algorithm in [ALGORITHM, *(["DSPARK", PLAIN] if compare else [])]:
        flags = [] if algorithm == PLAIN else ["--speculative-algorithm", algorithm]
        console.print(f"Starting a server for {algorithm} decoding, in about a minute...")
        with (
            TemporaryDirectory() as folder,
            serve([*common, *flags, *server_flags], Path(folder, "server.log")) as server,
        ):
            for task, prompt in prompts().items():
                console.rule(f"{algorithm}: {task}")
                console.print(prompt.splitlines()[0], style="bold", end="\n\n")
                messages = [{"role": "user", "content": prompt}]
                chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
                answers[task][algorithm] = _stream(server, chat["input_ids"], LIMITS[task])
    console.print(_table(answers))


def _stream(server: Server, ids: list[int], limits: dict[str, Any]) -> Answer:
    start, shown = time.perf_counter(), 0
    sampling = {"temperature": 0, **limits}
    for event in server.stream("/generate", input_ids=ids, sampling_params=sampling):
        console.out(event["text"][shown:], end="")
        shown = len(event["text"])
    seconds = time.perf_counter() - start
    console.line(2)
    return Answer(event["output_ids"], seconds, event["meta_info"])


def _table(answers: dict[str, dict[str, Answer]]) -> Table:
    table = Table("Task", "Decoding", box=None)
    for heading in ("Tokens/s", "Tokens/step", "DSpark", "Copied", "Target", "Output"):
        table.add_column(heading, justify="right")
    for task, by_algorithm in answers.items():
        for algorithm, (ids, seconds, info) in by_algorithm.items():
            sources = info.get(SOURCES_KEY, dict.fromkeys(SOURCES, ""))
            agreement = "same" if ids == by_algorithm[ALGORITHM].ids else "differs"
            table.add_row(
                task,
                algorithm,
                f"{len(ids) / seconds:.1f}",
                f"{info.get('spec_accept_length', 1):.2f}",
                *(str(sources[source]) for source in SOURCES),
                str(len(ids)) if algorithm == ALGORITHM else agreement,
            )
    return table
