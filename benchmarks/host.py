"""CPU time that a step costs the scheduler, the detokenizer and the HTTP process. Needs no GPU.

python -m benchmarks.host [REGEX OF CASES]

A real server with SmolLM2's tokenizer copies Python source out of a long prompt. Its models cost
nothing, so every step emits 4 x 128 tokens, or 32 x 32. The clocks run from the first such step
until the last reply has been sent. So they leave out reading the prompts, and include the ends.

The scheduler's time leaves out what a GPU runs: the two models, the drafter's heads and KV update,
the select, sample and commit stages, and masking and scoring the logits. It so also lacks the calls
that launch these there, and the attention backend's plan. All else of a step is in it, in
two parts: planning and launching the step, and the rest, which is mostly work on the tokens.
"""

import argparse
import inspect
import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks.gpu_report.dummy_qwen import write_models
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.server import Server, serve

SHAPES = (4, 128), (32, 32)  # requests, and the tokens that each gains in a step
PROMPT_TOKENS, FILE_TOKENS = 8000, 4000
SMALL = {"vocab_size": 49152, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "eos_token_id": 2}
FREE_ROWS = {"base_ms": 6, "verify_tokens": [0, 256], "verify_ms": [0, 0.01]}

CHAT = "/v1/chat/completions"
FILE = {"type": "object", "properties": {key: {"type": "string"} for key in ("path", "content")}}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "write", "parameters": FILE}}],
    "/v1/responses": [{"type": "function", "name": "write", "parameters": FILE}],
    "/v1/messages": [{"name": "write", "input_schema": FILE}],
}


class Case(NamedTuple):
    path: str
    answer: str
    fields: dict[str, Any]
    parsers: tuple[str | None, str | None] = None, None  # of reasoning, and of tool calls

    def body(self, prompt: str) -> dict[str, Any]:
        if self.path == "/generate":
            sampling = {"temperature": 0, "max_new_tokens": 4 * FILE_TOKENS}
            return {"text": prompt, "sampling_params": sampling} | self.fields
        body = {"model": "default", "temperature": 0, "stream": True} | self.fields
        if self.path == "/v1/responses":
            return body | {"input": prompt, "max_output_tokens": 4 * FILE_TOKENS}
        messages = [{"role": "user", "content": prompt}]
        return body | {"messages": messages, "max_tokens": 4 * FILE_TOKENS}


def cases(file: str) -> dict[str, Case]:
    arguments = json.dumps({"path": "a.py", "content": file})
    calls = {
        "qwen25": f'\n{{"name": "write", "arguments": {arguments}}}\n',
        "qwen3_coder": "\n<function=write>\n<parameter=path>\na.py\n</parameter>\n"
        f"<parameter=content>\n{file}\n</parameter>\n</function>\n",
        "glm": "write\n<arg_key>path</arg_key>\n<arg_value>a.py</arg_value>\n"
        f"<arg_key>content</arg_key>\n<arg_value>{file}</arg_value>\n",
    }

    def call(path: str, parser: str) -> Case:
        answer = f"<think>I will write it.</think>Here:\n<tool_call>{calls[parser]}</tool_call>"
        return Case(path, answer, {"tools": TOOLS[path]}, ("qwen3", parser))

    schema = {"type": "json_schema", "json_schema": {"name": "file", "schema": FILE}}
    thought = f"<think>{file[: len(file) // 2]}</think>{file[len(file) // 2 :]}"
    return {
        "unstreamed": Case("/generate", file, {}),
        "streamed /generate": Case("/generate", file, {"stream": True}),
        "streamed chat": Case(CHAT, file, {}),
        "stop strings": Case(CHAT, file, {"stop": ["\nObservation:", "</answer>"]}),
        "stop regex": Case(CHAT, file, {"stop_regex": r"\nFinal answer: \d{1,4}"}),
        "stop regex, unbounded": Case(CHAT, file, {"stop_regex": r"\nFinal answer: \d+\n"}),
        "logprobs": Case(CHAT, file, {"logprobs": True}),
        "top 5 logprobs": Case(CHAT, file, {"logprobs": True, "top_logprobs": 5}),
        "logprobs, unstreamed": Case("/generate", file, {"return_logprob": True}),
        "grammar": Case(CHAT, arguments, {"response_format": schema}),
        "reasoning": Case(CHAT, thought, {}, ("qwen3", None)),
        **{f"tool call, {parser}": call(CHAT, parser) for parser in calls},
        **{f"tool call, {path}": call(path, "qwen25") for path in TOOLS if path != CHAT},
    }


def launch_flags(folder: Path) -> list[str]:
    (folder / "curve.json").write_text(json.dumps(FREE_ROWS))
    return [
        *write_models(folder, SMALL),
        *("--dtype", "float32"),
        *("--tokenizer-path", SMALL_MODEL, "--served-model-name", "default", "--device", "cpu"),
        *("--speculative-algorithm", "HYBRID_SPARK", "--sleep-on-idle", "--skip-server-warmup"),
        *("--speculative-hspark-cost-curve", str(folder / "curve.json")),
        *("--speculative-hspark-self-check", "off"),
        *("--max-running-requests", "40", "--max-total-tokens", "1000000"),
    ]


def measure(server: Server, case: Case, prompts: list[str], result: Path) -> list[float]:
    def ask(prompt: str) -> bytes:
        """Keeps only the end, as a stream of /generate repeats itself."""
        end = b""
        for part in server.post(case.path, **case.body(prompt)).iter_content(2**20):
            end = (end + part)[-(2**22) :]
        return end

    with ThreadPoolExecutor(len(prompts)) as pool:
        for reply in pool.map(ask, prompts):
            if not re.search(rb'"(stop|tool_calls|tool_use|response.completed)"', reply):
                raise RuntimeError(f"The answer did not run to its end: {reply[-500:]!r}")
    while not result.exists():
        time.sleep(0.01)
    ms = json.loads(result.read_text())
    result.unlink()
    return ms


def main(wanted: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    source = tokenizer.encode(inspect.getsource(argparse))
    prompt, file = (tokenizer.decode(source[:size]) for size in (PROMPT_TOKENS, FILE_TOKENS))
    processes = "launch", "scheduler's rest", "detokenizer", "HTTP"
    headers = (f"{requests} x {gain}, {name}" for requests, gain in SHAPES for name in processes)
    table = Table("CPU ms a step", *headers)
    with TemporaryDirectory() as name:
        script = (folder := Path(name)) / "case.json"
        script.write_text(json.dumps({"tokens": [2], "requests": 2, "gain": 1}))  # for /health
        env = os.environ | {"CASE": str(script), "OMP_NUM_THREADS": "1", "HSPARK_CPU_GRAPHS": "0"}
        launcher = [str(Path(__file__).with_name("host_server.py"))]
        with serve(launch_flags(folder), folder / "server.log", launcher, env) as server:
            server.http.headers["Connection"] = "close"  # an idle one may be closed as we reuse it
            server.post("/freeze_gc")  # as SGLang does after its warm-up
            for title, case in cases(file).items():
                if not re.search(wanted, title):
                    continue
                row = []
                tokens = [*tokenizer.encode(case.answer), tokenizer.eos_token_id]
                for requests, gain in SHAPES:
                    own = {"tokens": tokens, "parsers": case.parsers}
                    script.write_text(json.dumps(own | {"requests": requests, "gain": gain}))
                    prompts = [f"{prompt}\nCopy {number}." for number in range(requests)]
                    row += measure(server, case, prompts, script.with_suffix(".ms"))
                table.add_row(title, *(f"{ms:.1f}" for ms in row))
                print(title, *(f"{ms:.1f}" for ms in row), file=sys.stderr)
    Console().print(table)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "")
