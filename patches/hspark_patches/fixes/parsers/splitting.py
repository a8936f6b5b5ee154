"""Where a stream's text must be cut for its parsers. For the patch `streams`.

A parser takes decisions only near its markers, and there the result depends on where a chunk ends.
So it gets those tokens one at a time, as in plain decoding. The tokens between go in one piece.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

from hspark_patches.fixes.parsers import json_strings

TAGS = (  # how the names of all parsers' tags begin
    r"[|｜]|\]minimax|arg_|atem|channel|dots_|function|ifm|invoke|iquest|minimax|mm:|param|rfl|s>"  # noqa: RUF001
    r"|steptml|think|tool"
)
MARKERS = (
    rf"</?(?:{TAGS})[^<>\n]*>?\s*",
    r"\[/?(?:TOOL_CALLS|ARGS|THINK)\]?\s*",
    r"◁/?think▷?\s*",
)
# What may yet become a marker. A parser holds back a piece that ends so, and may then drop it.
UNDECIDED = r"<[^\s<>]{0,32}\s*\Z", r"\[[/A-Z_]*\Z", r"◁[/a-z]*\Z"
ENDS_UNDECIDED = re.compile("|".join(UNDECIDED))
LOOK_BACK = 48  # characters
AFTER = 2  # tokens past a marker. Most parsers take one action a call, and so lag behind it
SILENCE = 512  # characters. A parser that has sent nothing for so long is waiting for a marker

EVERYTHING = r"(?s:.+)"
# What a parser acts on besides the markers. A pattern that ends in `.*` holds to the stream's end.
QUIRKS = {
    "beam": r"\bto\b",
    "deepseekv3": r"[`}]",
    "deepseekv31": r"\}",
    "gigachat3": r'[}"]',
    "gpt-oss": r"<|(?is:(?<!\|>)(?:analysis|commentary|assistantfinal).*)",
    "llama3": r"'|(?s:\{.*)",
    "minicpm5": r"<",
    "mistral": r"[}\]]",
    "pythonic": r"[\[\]]",
    "response_template": EVERYTHING,  # its markers come with the model
}


@cache
def _signals(reasoning: str | None, tools: str | None) -> re.Pattern[str]:
    kinds = (
        ReasoningParser.DetectorMap.get(reasoning),
        FunctionCallParser.ToolCallParserEnum.get(tools),
    )
    if not all(kind.__module__.startswith("sglang.") for kind in kinds if kind):
        return re.compile(EVERYTHING)  # a plugin's parser, whose markers we do not know
    quirks = (QUIRKS[name] for name in (reasoning, tools) if name in QUIRKS)
    return re.compile("|".join([*MARKERS, *UNDECIDED, *quirks]))


def _ends_undecided(text: str, end: int) -> bool:
    return ENDS_UNDECIDED.search(text, end - LOOK_BACK, end) is not None


class Splitter:
    """For one stream. `tool_parser` returns its parser of tool calls, or None if it has none."""

    def __init__(self, reasoning: str | None, tools: str | None, tool_parser: Callable[[], Any]):
        self._signals, self._tool_parser = _signals(reasoning, tools), tool_parser
        self._tail, self._resume = "", 0  # the end of the text so far, and where to search it from
        self._owed = 1 + AFTER  # tokens that are still to go alone
        self._held: list[str] = []
        self.unanswered = 0  # characters since the parsers last sent an event; the caller resets it

    def pieces(self, tokens: list[str], finished: bool) -> Iterator[tuple[str, bool]]:
        """The pieces of a chunk, each with whether it is the last. The parsers must have taken a
        piece before the next is asked for, as the cuts depend on their state."""
        held, self._held = self._held, []
        alone = [len(held) + at for at in self._near_signals(tokens)]
        tokens = held + tokens
        at, count = 0, len(tokens)
        waits = self.unanswered > SILENCE and not json_strings.busy_detector(self._tool_parser())
        if waits and not (alone or finished):  # it would only search its whole buffer again
            self._held = tokens
            return
        alone = sorted([*alone, count - 1 if finished else count])
        while at < count:
            stop = alone[bisect_left(alone, at)]
            way: AbstractContextManager[None] = nullcontext()
            if (detector := json_strings.busy_detector(self._tool_parser())) is not None:
                # Such a parser sends a string a token late. So the last token inside the string
                # goes to the parser itself, or waits for the next chunk if the string goes on.
                inside, goes_on = json_strings.count_within_string(tokens[at:stop])
                if inside > 1 and ((held and at == 0) or json_strings.is_in_string(detector)):
                    if goes_on and stop == count:
                        count = at + inside - 1
                        self._held = tokens[count:]
                    stop, way = at + inside - 1, json_strings.passing_through(detector)
                else:
                    stop = at
            stop = max(stop, at + 1)
            self.unanswered += len(piece := "".join(tokens[at:stop]))
            with way:
                yield piece, stop == count
            at = stop

    def _near_signals(self, tokens: list[str]) -> list[int]:
        """The places of the tokens that must go alone."""
        tail, text = len(self._tail), self._tail + "".join(tokens)
        alone, resume = list(range(self._owed)), max(len(text) - LOOK_BACK // 2, 0)
        starts: list[int] = []
        for match in self._signals.finditer(text, self._resume):
            if match.end() == len(text):  # it may go on in the next chunk
                resume = min(resume, match.start())
            if match.end() > tail:
                starts = starts or [*accumulate(map(len, tokens), initial=tail)]
                first = max(bisect_right(starts, match.start()) - 1, 0)
                while first and _ends_undecided(text, starts[first]):
                    first -= 1
                alone += range(first, bisect_left(starts, match.end()) + AFTER)
        self._owed = max(alone, default=-1) + 1 - len(tokens)
        kept = max(resume - LOOK_BACK // 2, 0)
        self._tail, self._resume = text[kept:], resume - kept
        return alone
