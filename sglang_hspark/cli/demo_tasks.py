"""What `hspark demo` asks: its own edit and question, or an edit of the user's file."""

import re
from argparse import ArgumentParser, Namespace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

from sglang_hspark.errors import InputError

# A file of the pinned SGLang release, so the same on every machine.
SOURCE_FILE = "sglang/srt/entrypoints/request_headers.py"
EDIT = (
    "Rename `apply_header_overrides` to `apply_headers`.\n\n"
    "```python\n{}```\n\nWrite the same code with `apply_headers`."
)
QUESTION = "How can I get better at running long distances?"
LONGEST_FILE = 2**20  # characters
SPARE = 64  # tokens, for the words and fences around a file in an answer


class Task(NamedTuple):
    title: str
    prompt_ids: list[int]
    limits: dict[str, Any]


def prompts() -> dict[str, str]:
    source = distribution("sglang").locate_file(SOURCE_FILE).read_text()
    return {"edit": EDIT.format(source), "chat": QUESTION}


def usual_tasks(tokenizer: Any) -> dict[str, Task]:
    limits: dict[str, dict[str, Any]] = {
        "edit": {"max_new_tokens": 600, "stop": "\n```", "no_stop_trim": True},
        "chat": {"max_new_tokens": 200},
    }
    return {
        name: Task(prompt.splitlines()[0], _ids(prompt, tokenizer), limits[name])
        for name, prompt in prompts().items()
    }


def read_source(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(LONGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror})") from error
    except UnicodeError:
        source = "\0"
    if "\0" in source:
        raise InputError(f"{path} is binary, or text that is not UTF-8")
    if len(source) > LONGEST_FILE:
        raise InputError(f"{path} is too long: it has over {LONGEST_FILE:,} characters")
    if not source.strip():
        raise InputError(f"{path} is empty")
    return source.removesuffix("\n") + "\n"


def own_task(source: str, args: Namespace, tokenizer: Any) -> Task:
    fence = max(["``", *re.findall("``+", source)], key=len) + "`"
    prompt = f"{args.instruction}\n\n{fence}\n{source}{fence}\n\nWrite out the whole file, changed."
    ids, context = _ids(prompt, tokenizer), _context(args.model_path, args.server_flags)
    answer = len(tokenizer.encode(source)) + SPARE
    if len(ids) + answer >= context:
        raise InputError(
            f"{args.file} is too long: to read it and write it out takes {len(ids) + answer:,} "
            f"tokens, and the model's context is {context:,}"
        )
    limit = min(answer * 3 // 2, context - len(ids) - 1)  # an edit may add to the file
    return Task(args.instruction, ids, {"max_new_tokens": limit})


def _ids(prompt: str, tokenizer: Any) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    try:
        chat = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False
        )
    except ValueError as error:
        raise InputError("the model has no chat template; give an instruct model") from error
    return chat["input_ids"]


def _context(model: str, server_flags: list[str]) -> int:
    from sglang.srt.utils.hf_transformers_utils import get_config, get_context_length

    parser = ArgumentParser(prog="hspark demo", add_help=False, allow_abbrev=False)
    parser.add_argument("--context-length", type=int)
    parser.add_argument("--trust-remote-code", action="store_true")
    given, _ = parser.parse_known_args(server_flags)
    config = get_config(model, trust_remote_code=given.trust_remote_code)
    return given.context_length or get_context_length(config.get_text_config())
