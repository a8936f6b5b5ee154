"""Trace files: one JSON object a line, gzipped or not."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from xopen import xopen

from sglang_hspark.errors import InputError

TRACE_VERSION = 1
LONGEST_BLOCK = 32
MOST_TOKENS = 2**23  # in a trace
VOCAB = 2**24  # ids lie below this

Token = Annotated[int, msgspec.Meta(ge=0, lt=VOCAB)]
Chance = Annotated[float, msgspec.Meta(ge=0, le=1)]
Line = TypeVar("Line")


class Trace(msgspec.Struct, kw_only=True):
    """`draft_ids[t]` is the drafter's block for `output_ids[t:]`."""

    version: int = TRACE_VERSION
    id: Any = None
    tokenizer: str | None = None
    prompt_ids: list[Token]
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # of the prompt, which need no prefill
    output_ids: Annotated[list[Token], msgspec.Meta(min_length=1)]
    draft_ids: list[list[Token]]
    draft_confidence: list[list[Chance]]

    def __post_init__(self) -> None:
        if self.version != TRACE_VERSION:
            raise ValueError(f"its version is {self.version}; this release reads {TRACE_VERSION}")
        if len(self.prompt_ids) + len(self.output_ids) > MOST_TOKENS:
            raise ValueError(f"it has more than {MOST_TOKENS:,} tokens")
        if self.cached_tokens > len(self.prompt_ids):
            raise ValueError(
                f"{self.cached_tokens} cached_tokens for {len(self.prompt_ids)} prompt_ids"
            )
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

    @property
    def new_tokens(self) -> int:
        """The tokens of the prompt that a prefill computes."""
        return len(self.prompt_ids) - self.cached_tokens


class Text(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]


def text_lines(path: Path) -> Iterator[str]:
    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as file:
            yield from file
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"cannot read {path} ({error})") from error


def read_lines(path: Path, parse: Callable[[str], Line]) -> dict[int, Line]:
    """Every line that is not blank, by number. `parse` says what is wrong in a ValueError."""
    parsed = {}
    for number, line in enumerate(text_lines(path), start=1):
        try:
            if line.strip():
                parsed[number] = parse(line)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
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

    return list(read_lines(path, parse).values())
