"""Takes the long strings of a call's arguments past SGLang's JSON parsers. For the patch `streams`.

Those parse the whole call again for every piece, so a file as an argument takes quadratic time.
Inside a string they only repeat what they are given. So we repeat it ourselves, and the parser
sees a call whose strings are short.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem
from sglang.srt.function_call.hermes_detector import HermesDetector
from sglang.srt.function_call.json_array_parser import JsonArrayParser
from sglang.srt.function_call.mistral_detector import MistralDetector
from sglang.srt.function_call.qwen25_detector import Qwen25Detector
from sglang.srt.function_call.utils import Allow, _partial_json_loads

DETECTORS = HermesDetector, JsonArrayParser, MistralDetector, Qwen25Detector
_HEX = "[0-9a-fA-F]"
# Whole characters of a JSON string. Half of a surrogate pair is not one.
STRING_BODY = re.compile(
    rf'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})*"
)
OPEN_ESCAPE = re.compile(rf"(?:\\(?:u{_HEX}{{0,4}})?){{0,2}}")
_dumps = json.JSONEncoder(ensure_ascii=False).encode


def busy_detector(parser: Any) -> Any:
    """The parser's detector, if it reads JSON and has come to a call. From there on, any token
    outside a string may matter to it."""
    detector = getattr(parser, "detector", parser)
    busy = isinstance(detector, DETECTORS) and (detector._buffer or detector.current_tool_id > 0)
    return detector if busy else None


def _whole(text: str) -> int:
    """The length of the start of `text` that would lie inside a string."""
    return STRING_BODY.match(text).end()  # type: ignore[union-attr]


def count_within_string(tokens: list[str]) -> tuple[int, bool]:
    """How many of `tokens` lie inside a string, up to one that holds only whole characters. Also,
    whether the rest stay inside too, perhaps with an escape that is still open."""
    text = "".join(tokens)
    end, inside = len(text), _whole(text)
    for count in range(len(tokens), 0, -1):
        start = end - len(last := tokens[count - 1])
        # The parser does not read the white space at the end of a string until more follows.
        read = last.strip() and not text[start - 1 : start].isspace()
        if end <= inside and read and _whole(last) == len(last) and _whole(text[:start]) == start:
            return count, bool(OPEN_ESCAPE.fullmatch(text, inside))
        end = start
    return 0, False


def is_in_string(detector: Any) -> bool:
    """Whether the detector has stopped between two characters of a string in the arguments. It has
    if one more character would lengthen the last string of the arguments that it has read."""
    if not detector.current_tool_name_sent or detector.current_tool_id >= len(
        detector.prev_tool_call_arr
    ):
        return False
    try:
        call, _ = _partial_json_loads(
            detector._buffer[detector._buffer.index("{") :] + "~", Allow.ALL
        )
    except ValueError:
        return False
    longer = _without_closers(call.get("parameters", call.get("arguments")))
    return longer == _read(detector) + "~"


def _without_closers(arguments: Any) -> str:
    return _dumps(arguments).rstrip("]}").removesuffix('"')


def _read(detector: Any) -> str:
    return _without_closers(detector.prev_tool_call_arr[detector.current_tool_id].get("arguments"))


@contextmanager
def passing_through(detector: Any) -> Iterator[None]:
    """Within the block, a detector that is inside a string is spared the text that stays there."""
    detector.parse_streaming_increment = partial(_repeat, detector)
    try:
        yield
    finally:
        del detector.parse_streaming_increment


def _repeat(detector: Any, text: str, tools: Any) -> StreamingParseResult:
    if not text or _whole(text) < len(text):  # a reasoning parser has held some of it back
        return type(detector).parse_streaming_increment(detector, text, tools)
    index, streamed = detector.current_tool_id, detector.streamed_args_for_tool
    unsent = _read(detector)[len(streamed[index]) :]
    streamed[index] += unsent
    arguments = unsent + _dumps(json.loads(f'"{text}"'))[1:-1]
    return StreamingParseResult(calls=[ToolCallItem(tool_index=index, parameters=arguments)])
