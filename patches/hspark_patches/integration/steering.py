"""Reads `custom_params` on the Responses, Messages and Ollama endpoints.

SGLang's models of those requests drop the field in silence. So it is read from the body, and joins
the sampling parameters that the endpoint makes. This goes when those models have `custom_params`.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import HTTPException, Request

from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid
from sglang_hspark.request_options import PREDICTION, RequestOptions

FIELD = "custom_params"


async def _read(
    original: Callable[..., Awaitable[Any]], endpoint: Any, request: Any, raw_request: Any = None
) -> Any:
    # A call over gRPC has no JSON body to read again.
    if isinstance(raw_request, Request) and (custom := (await raw_request.json()).get(FIELD)):
        try:
            # A stream would have sent its 200 by the time of the usual check. That one still covers
            # the prediction, which has to be tokenised first.
            RequestOptions.of(custom | {PREDICTION: None} if isinstance(custom, dict) else custom)
        except ValueError as error:
            raise HTTPException(400, str(error)) from error
        setattr(raw_request.state, FIELD, custom)
    return await original(endpoint, request, raw_request)


def _join(manager: Any, obj: Any, request: Any = None) -> None:
    custom = getattr(request.state, FIELD, None) if isinstance(request, Request) else None
    if custom and asks_for_hybrid(manager.server_args):
        # The endpoint keeps keys of its own there, for reasoning.
        own = obj.sampling_params.get(FIELD) or {}
        obj.sampling_params = obj.sampling_params | {FIELD: custom | own}


HOOKS = [
    Hook("srt.managers.tokenizer_manager.TokenizerManager.generate_request", "before", _join),
    *(
        Hook(f"srt.entrypoints.{handler}", "around", _read)
        for handler in (
            "openai.serving_responses.OpenAIServingResponses.create_responses",
            "anthropic.serving.AnthropicServing.handle_messages",
            "ollama.serving.OllamaServing.handle_chat",
            "ollama.serving.OllamaServing.handle_generate",
        )
    ),
]
