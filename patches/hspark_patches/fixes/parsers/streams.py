"""Cuts a chain into the pieces that the streaming parsers of reasoning and tool calls need.

Most take one action a chunk, such as sending a call's name, so a chain that holds whole calls
loses them. `splitting` says where to cut, and each piece gives one event. This goes when their
results no longer depend on how the text is chunked, and take linear time.
"""

import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_serving

from hspark_patches.fixes.parsers.splitting import Splitter
from hspark_patches.fixes.token_texts import split_by_token
from sglang_hspark.hooks import Hook

Chunk = dict[str, Any]
Events = Callable[..., AsyncIterator[str]]
GLM_PARTS = re.compile("<[/a-z_]*[^<]?|[^<]+")  # what may be a tag, and what cannot


class _Stream:
    """One choice of a request. Its chunks hold either the new text and ids, or all so far."""

    def __init__(self, serving: Any, tool_parser: Callable[[], Any]) -> None:
        self._tokenizer = serving.tokenizer_manager.tokenizer
        self.splitter = Splitter(serving.reasoning_parser, serving.tool_call_parser, tool_parser)
        self._incremental = get_serving().incremental_streaming_output
        self._ids = self._characters = self._passed = 0

    def chunks(self, chunk: Chunk) -> Iterator[tuple[Chunk, bool]]:
        """Those that stand for `chunk`, each with whether it is the last of them."""
        text, ids, info = chunk["text"], chunk["output_ids"], chunk["meta_info"]
        if not self._incremental:
            text, ids = text[self._characters :], ids[self._ids : info["completion_tokens"]]
            self._characters, self._ids = len(chunk["text"]), info["completion_tokens"]
        tokens = split_by_token(self._tokenizer, ids, text)
        for piece, last in self.splitter.pieces(tokens, info["finish_reason"] is not None):
            self._passed += len(piece)
            own = {"text": piece if self._incremental else chunk["text"][: self._passed]}
            yield chunk | own if last else own | {"meta_info": info | {"finish_reason": None}}, last


async def _chat_events(
    original: Events, serving: Any, *, content: Chunk, **state: Any
) -> AsyncIterator[str]:
    request, index, offsets = state["request"], state["index"], state["stream_offsets"]
    if (key := (_Stream, index)) not in offsets:  # a dict that lives as long as the request
        reasons = serving.reasoning_parser and request.separate_reasoning
        parsed = reasons or serving._tool_call_parsing_active(request)
        parsed = parsed and serving._encoding_output() is None  # such an adapter parses the ids
        parsers = state["parser_dict"]
        offsets[key] = parsed and _Stream(serving, lambda: parsers.get(index))
    stream = offsets[key]
    for chunk, last in stream.chunks(content) if stream else [(content, True)]:
        own = state if last else state | {"choice_logprobs": None, "finish_reason_type": None}
        async for event in original(serving, content=chunk, **own):
            if stream:
                stream.splitter.unanswered = 0
            yield event


async def _response_events(
    original: Events, serving: Any, request: Any, params: Any, chunks: Any, *args: Any, **rest: Any
) -> AsyncIterator[str]:
    async def split() -> AsyncIterator[Chunk]:
        async for context in chunks:
            for chunk, _ in stream.chunks(getattr(context, "last_output", context)):
                yield chunk

    # SGLang keeps the parser nowhere but in this local variable.
    stream = _Stream(serving, cache(lambda: events.ag_frame.f_locals["tool_parser"]))
    parsed = (serving.reasoning_parser or request.tools) and serving._encoding_output() is None
    events: Any = original(serving, request, params, split() if parsed else chunks, *args, **rest)
    async for event in events:
        stream.splitter.unanswered = 0
        yield event


def _glm_value(original: Callable[..., str], detector: Any, text: str, *args: Any) -> str:
    """GLM's parsers escape a string a character at a time, though only a `<` can end it."""
    written = ""
    for part in GLM_PARTS.findall(text):
        in_string = detector._value_started and detector._cached_value_type == "string"
        if in_string and not detector._xml_tag_buffer and "<" not in part:
            detector._current_value += part
            written += json.dumps(part, ensure_ascii=False)[1:-1]
        else:
            written += original(detector, part, *args)
    return written


_OPENAI, _CALLS = "srt.entrypoints.openai", "srt.function_call"
HOOKS = [
    Hook(
        f"{_OPENAI}.serving_chat.OpenAIServingChat._generate_stream_content", "around", _chat_events
    ),
    Hook(
        f"{_OPENAI}.serving_responses.OpenAIServingResponses._responses_stream_generator_non_harmony",
        "around",
        _response_events,
    ),
    *(
        Hook(f"{_CALLS}.{detector}._process_xml_to_json_streaming", "around", _glm_value)
        for detector in ("glm4_moe_detector.Glm4MoeDetector", "glm47_moe_detector.Glm47MoeDetector")
    ),
]
