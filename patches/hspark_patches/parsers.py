"""Shows the streaming parsers of reasoning and tool calls a chain one token at a time.

Most take one action a chunk, such as sending a call's name, so a chain that holds whole calls
loses them. This goes when their results no longer depend on how the text is chunked.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from sglang.srt.runtime_context import get_serving

from hspark_patches.hooks import Hook
from hspark_patches.partial_text import UNFINISHED

Chunk = dict[str, Any]
Events = Callable[..., AsyncIterator[str]]


def token_ends(tokenizer: Any, text: str) -> Iterator[int]:
    """Where tokens end inside `text`. It is tokenised afresh, as the ids run ahead of the text."""
    ids, end = tokenizer.encode(text, add_special_tokens=False), 0
    for piece in tokenizer.batch_decode([[token] for token in ids]) if len(ids) > 1 else ():
        if (piece := piece.strip(UNFINISHED)) and (start := text.find(piece, end)) >= 0:
            if start > end:  # characters that are spread over several tokens
                yield start
            if (end := start + len(piece)) < len(text):
                yield end


def _by_token(serving: Any, chunk: Chunk, sent: int) -> Iterator[Chunk]:
    """Chunks that end with `chunk` itself, of a stream that has had `sent` characters."""
    incremental, text = get_serving().incremental_streaming_output, chunk["text"]
    first, start = 0 if incremental else sent, 0
    unfinished = chunk["meta_info"] | {"finish_reason": None}
    for end in token_ends(serving.tokenizer_manager.tokenizer, text[first:]):
        yield {"text": text[start : first + end], "meta_info": unfinished}
        start = end if incremental else 0
    yield chunk | {"text": text[start:]}


async def _chat_events(
    original: Events, serving: Any, *, content: Chunk, **state: Any
) -> AsyncIterator[str]:
    request, sent = state["request"], state["stream_offsets"].get(state["index"], 0)
    reasons = serving.reasoning_parser and request.separate_reasoning
    parsed = reasons or serving._tool_call_parsing_active(request)
    chunks = [content]
    if parsed and serving._encoding_output() is None:  # such an adapter parses the ids
        chunks = list(_by_token(serving, content, sent))
    early = state | {"choice_logprobs": None, "finish_reason_type": None}
    for chunk in chunks:
        own = state if chunk is chunks[-1] else early
        async for event in original(serving, content=chunk, **own):
            yield event


def _response_events(
    original: Events, serving: Any, request: Any, params: Any, chunks: Any, *args: Any, **rest: Any
) -> AsyncIterator[str]:
    if (serving.reasoning_parser or request.tools) and serving._encoding_output() is None:
        chunks = _response_chunks(serving, chunks)
    return original(serving, request, params, chunks, *args, **rest)


async def _response_chunks(serving: Any, contexts: AsyncIterator[Any]) -> AsyncIterator[Chunk]:
    sent = 0
    async for context in contexts:
        whole = getattr(context, "last_output", context)
        for chunk in _by_token(serving, whole, sent):
            yield chunk
        sent = len(whole["text"])


_OPENAI = "srt.entrypoints.openai"
HOOKS = [
    Hook(
        f"{_OPENAI}.serving_chat.OpenAIServingChat._generate_stream_content", "around", _chat_events
    ),
    Hook(
        f"{_OPENAI}.serving_responses.OpenAIServingResponses._responses_stream_generator_non_harmony",
        "around",
        _response_events,
    ),
]
