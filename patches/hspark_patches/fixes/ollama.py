"""Mends Ollama's endpoints: a stream keeps its last chunk's text, and a bad request gets a 400.

SGLang answers the last chunk with an empty closing message, which here would lose a whole chain. So
the chunk is shown to it twice, at first as unfinished. It answers a bad request with a bare 500, or
breaks off the stream. This goes when it treats both as on its other endpoints.
"""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse

from sglang_hspark.hooks import Hook


def _stream(original: Callable[..., Any], serving: Any, *args: Any, **kwargs: Any) -> Any:
    async def generate_request(*request: Any) -> AsyncIterator[dict[str, Any]]:
        async for chunk in serving.tokenizer_manager.generate_request(*request):
            if chunk["meta_info"]["finish_reason"] is not None:
                yield {"text": chunk["text"]}
            yield chunk

    stand_in = copy.copy(serving)
    stand_in.tokenizer_manager = SimpleNamespace(generate_request=generate_request)
    return original(stand_in, *args, **kwargs)


async def _serve(original: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    try:
        reply = await original(*args)
        if isinstance(reply, StreamingResponse):
            # A stream's request is checked only when its first chunk is asked for.
            chunks = aiter(reply.body_iterator)
            reply.body_iterator = _joined(await anext(chunks), chunks)
        return reply
    except ValueError as error:
        return JSONResponse({"error": str(error)}, status_code=400)


async def _joined(first: Any, rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
    yield first
    async for chunk in rest:
        yield chunk


_OLLAMA, _KINDS = "srt.entrypoints.ollama.serving.OllamaServing", ("chat", "generate")
HOOKS = [
    *(Hook(f"{_OLLAMA}._stream_{kind}_response", "around", _stream) for kind in _KINDS),
    *(Hook(f"{_OLLAMA}.handle_{kind}", "around", _serve) for kind in _KINDS),
]
