"""OpenAI's predicted outputs: the `prediction` field in, and its two counts out.

SGLang's OpenAI endpoints drop unknown fields, and their usage has no place for these counts. This
goes when they know `prediction`.
"""

import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid
from sglang_hspark.prediction import prediction_usage
from sglang_hspark.request_options import PREDICTION

Replies = AsyncIterator[dict[str, Any]]


def _count(
    original: Callable[..., Replies], manager: Any, obj: Any, request: Any = None
) -> Replies:
    """For one choice of a request, on any endpoint or in an `Engine`."""
    replies, state = original(manager, obj, request), manager.rid_to_state[obj.rid]
    prediction = (obj.sampling_params.get("custom_params") or {}).get(PREDICTION)
    if not (prediction and asks_for_hybrid(manager.server_args)):
        return replies

    async def counted() -> Replies:
        async for reply in replies:
            if reply["meta_info"].get("finish_reason") and state.output_ids:
                usage = prediction_usage(prediction, state.output_ids)
                reply["meta_info"] |= usage
                if request is not None and hasattr(request.state, PREDICTION):
                    request.state.prediction.update(usage)
            yield reply

    return counted()


async def _serve(
    original: Callable[..., Awaitable[Any]], endpoint: Any, request: Any, raw_request: Any
) -> Any:
    ours = asks_for_hybrid(endpoint.tokenizer_manager.server_args)
    # A call over gRPC has no JSON body to read again.
    if not (ours and isinstance(raw_request, Request) and hasattr(request, "custom_params")):
        return await original(endpoint, request, raw_request)
    if (prediction := (await raw_request.json()).get(PREDICTION)) is not None:
        request.custom_params = (request.custom_params or {}) | {PREDICTION: prediction}
    if (request.custom_params or {}).get(PREDICTION) is None:
        return await original(endpoint, request, raw_request)

    raw_request.state.prediction = usage = Counter(prediction_usage([], []))
    reply = await original(endpoint, request, raw_request)
    if isinstance(reply, StreamingResponse):
        reply.body_iterator = _stream_with(usage, reply.body_iterator)
    elif isinstance(reply, BaseModel):
        reply = JSONResponse(_with(usage, reply.model_dump(mode="json", by_alias=True)))
    return reply


def _with(usage: dict[str, int], body: dict[str, Any]) -> dict[str, Any]:
    if own := body.get("usage"):
        own["completion_tokens_details"] = {**(own.get("completion_tokens_details") or {}), **usage}
    return body


async def _stream_with(usage: dict[str, int], events: Any) -> AsyncIterator[str]:
    async for event in events:
        if '"usage":{' in event:
            event = f"data: {json.dumps(_with(usage, json.loads(event.removeprefix('data:'))))}\n\n"
        yield event


HOOKS = [
    Hook("srt.managers.tokenizer_manager.TokenizerManager._wait_one_response", "around", _count),
    Hook("srt.entrypoints.openai.serving_base.OpenAIServingBase.handle_request", "around", _serve),
]
