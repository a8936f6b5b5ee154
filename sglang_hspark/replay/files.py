"""Trace and request files: one JSON object a line, gzipped or not."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from xopen import xopen

from sglang_hspark.errors import InputError

TRACE_VERSION = 1
LONGEST_BLOCK = 32

Token = Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
Chance = Annotated[float, msgspec.Meta(ge=0, le=1)]
Line = TypeVar("Line")


class Trace(msgspec.Struct, kw_only=True):
    """`draft_ids[t]` is the drafter's block for `output_ids[t:]`."""

    version: int = TRACE_VERSION
    id: Any = None
    tokenizer: str | None = None
    prompt_ids: list[Token]
    output_ids: Annotated[list[Token], msgspec.Meta(min_length=1)]
    draft_ids: list[list[Token]]
    draft_confidence: list[list[Chance]]

    def __post_init__(self) -> None:
        if self.version != TRACE_VERSION:
            raise ValueError(f"its version is {self.version}; this release reads {TRACE_VERSION}")
        for name in ("draft_ids", "draft_confidence"):
            blocks = getattr(self, name)
            if len(blocks) != len(self.output_ids):
                raise ValueError(f"{len(blocks)} {name} for {len(self.output_ids)} output_ids")
            if set(map(len, blocks)) != {self.gamma}:
                raise ValueError(f"not every block of {name} has {self.gamma} entries")
        if not 1 <= self.gamma <= LONGEST_BLOCK:
            raise ValueError(f"blocks have {self.gamma} tokens, not 1 to {LONGEST_BLOCK}")

    @property
    def gamma(self) -> int:
        return len(self.draft_ids[0])


class Request(msgspec.Struct, kw_only=True):
    """A conversation for the model's chat template, or a `prompt` to be continued as it is."""

    id: Any = None
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reference: str | None = None  # an answer, which only `calibrate` reads

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("a request needs either `messages` or `prompt`")
        for message in self.messages or []:
            if "role" not in message or not {"content", "tool_calls"} & set(message):
                raise ValueError("a message needs `role` and `content`")

    def prompt_ids(self, tokenizer: Any) -> list[int]:
        if self.messages is None:
            return tokenizer.encode(self.prompt)
        try:
            chat = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template failed ({error})") from error
        return chat["input_ids"]


def text_lines(path: Path) -> Iterator[str]:
    try:
        with xopen(path.expanduser(), "rt", encoding="utf-8-sig", threads=0) as file:
            yield from file
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"cannot read {path} ({error})") from error


def read_lines(path: Path, parse: Callable[[str], Line]) -> list[Line]:
    """Every line that is not blank. `parse` says what is wrong with one in a ValueError."""
    parsed = []
    for number, line in enumerate(text_lines(path), start=1):
        try:
            if line.strip():
                parsed.append(parse(line))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    if not parsed:
        raise InputError(f"{path} is empty")
    return parsed


def read_traces(path: Path) -> list[Trace]:
    first: list[Trace] = []

    def parse(line: str) -> Trace:
        trace = msgspec.json.decode(line, type=Trace)
        first[:] = first or [trace]
        for name, what in (("gamma", "block size"), ("tokenizer", "tokenizer")):
            if (own := getattr(trace, name)) != (usual := getattr(first[0], name)):
                raise ValueError(f"its {what} is {own}, but the first trace's is {usual}")
        return trace

    return read_lines(path, parse)
