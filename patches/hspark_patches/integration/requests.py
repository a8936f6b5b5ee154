"""Checks a request before it leaves the HTTP process, so that a bad one gets a 400 which names the
field. Goes when a plugin can declare request fields."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from sglang.srt.managers.io_struct import GenerateReqInput

from sglang_hspark.hooks import Hook
from sglang_hspark.options import ALGORITHM, asks_for_hybrid
from sglang_hspark.prediction import prediction_ids
from sglang_hspark.request_options import PREDICTION, RequestOptions

Replies = AsyncGenerator[dict[str, Any], None]


def _generate(
    original: Callable[..., Replies], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> Replies:
    """Tokenises predictions off the event loop, and only once if several prompts share one."""
    given = getattr(obj, "sampling_params", None)
    each = given if isinstance(given, list) else [given]
    replies = original(manager, obj, *args, **kwargs)  # which reads `obj` only when it is started

    async def predicted() -> Replies:
        tokenised = await asyncio.to_thread(_with_prediction_ids, manager, each)
        obj.sampling_params = tokenised if isinstance(given, list) else tokenised[0]
        async with aclosing(replies):
            async for reply in replies:
                yield reply

    predicts = any(map(_prediction, each)) and asks_for_hybrid(manager.server_args)
    return predicted() if predicts else replies


def _prediction(sampling: Any) -> Any:
    custom = sampling.get("custom_params") if isinstance(sampling, dict) else None
    return custom.get(PREDICTION) if isinstance(custom, dict) else None


def _with_prediction_ids(manager: Any, samplings: list[Any]) -> list[Any]:
    known: dict[str, list[int]] = {}

    def with_ids(sampling: Any) -> Any:
        if (given := _prediction(sampling)) is None:
            return sampling
        if (key := repr(given)) not in known:
            known[key] = prediction_ids(given, manager.tokenizer, manager.model_config.vocab_size)
        return sampling | {"custom_params": sampling["custom_params"] | {PREDICTION: known[key]}}

    return [*map(with_ids, samplings)]


def _check(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    if not (isinstance(obj, GenerateReqInput) and asks_for_hybrid(manager.server_args)):
        return
    sampling = (manager.preferred_sampling_params or {}) | obj.sampling_params
    # Stock DSPARK has neither.
    if obj.return_hidden_states:
        raise ValueError(f"{ALGORITHM} does not support return_hidden_states.")
    if (sampling.get("beam_width") or 1) != 1:
        raise ValueError(f"{ALGORITHM} does not support beam_width.")

    if (custom := sampling.get("custom_params")) is None:
        return
    if _prediction(sampling) is not None:  # text is left only in the server's preferred settings
        ids = prediction_ids(custom[PREDICTION], manager.tokenizer, manager.model_config.vocab_size)
        custom = custom | {PREDICTION: ids}
    RequestOptions.of(custom)
    obj.sampling_params = obj.sampling_params | {"custom_params": custom}


def _check_in_scheduler(refusal: str | None, scheduler: Any, req: Any) -> str | None:
    """A gRPC front end may hand it requests that no tokenizer manager has seen. We join the one
    check that it runs under every algorithm."""
    try:
        RequestOptions.of(req.sampling_params.custom_params)
    except ValueError as error:
        return str(error)
    return refusal


_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
HOOKS = [
    Hook(f"{_MANAGER}.generate_request", "around", _generate),
    Hook(f"{_MANAGER}._create_tokenized_object", "before", _check),
    Hook(
        "srt.dllm.mixin.scheduler.SchedulerDllmMixin.validate_dllm_request",
        "after",
        _check_in_scheduler,
    ),
]
