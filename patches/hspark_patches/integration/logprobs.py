"""Hands on a chain's logprobs in bulk, in the scheduler and in the HTTP process.

SGLang wants a tensor for each token of the whole verify width. It then decodes every token that it
names anew, and builds a pydantic model for it. This goes when it does these a chunk at a time.
"""

from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from sglang.srt.entrypoints.openai.utils import _is_byte_level_tokenizer, token_id_to_bytes
from sglang.srt.runtime_context import get_serving

from hspark_patches.fixes.token_texts import text_of
from sglang_hspark.hooks import Hook

Entry = tuple[float, int, str | None]  # a logprob, and its token's id and text


def _take_in(
    processor: Any, *, req: Any, i: int, next_token_id: list[int], logits_output: Any, **step: Any
) -> None:
    """Reads what `features.logprobs` has attached."""
    own, count = req.logprob, len(next_token_id)
    top_values, top_ids, of_ids = logits_output.hspark_logprobs
    own.output_token_logprobs_val += step["next_token_logprobs"][i][:count]
    own.output_token_logprobs_idx += next_token_id
    if own.top_logprobs_num > 0:
        own.output_top_logprobs_val += top_values.numpy()[
            i, :count, : own.top_logprobs_num
        ].tolist()
        own.output_top_logprobs_idx += top_ids.numpy()[i, :count, : own.top_logprobs_num].tolist()
    if own.token_ids_logprob is not None:
        own.output_token_ids_logprobs_val += of_ids[i][:count].tolist()
        own.output_token_ids_logprobs_idx += [own.token_ids_logprob] * count


def _drop_unasked(accumulator: Any, *, req: Any) -> None:
    """Under speculation a request for no tokens is sampled one, whose logprob SGLang would send."""
    if req.return_logprob and req.sampling_params.max_new_tokens == 0:
        req.logprob.output_token_logprobs_val = []
        req.logprob.output_token_logprobs_idx = []


def _top_entries(
    manager: Any, values: list[list[float]], ids: list[list[int]], with_text: bool
) -> list[list[Entry] | None]:
    text = text_of(manager.tokenizer) if with_text else lambda token: None
    return [
        [*zip(row, own, map(text, own), strict=False)] if row else None
        for row, own in zip(values, ids, strict=False)
    ]


def _entries(manager: Any, values: list[float], ids: list[int], with_text: bool) -> list[Entry]:
    return _top_entries(manager, [values], [ids], with_text)[0] or []


@cache
def _bytes_of(tokenizer: Any) -> Callable[[int], list[int]]:
    text, byte_level = text_of(tokenizer), _is_byte_level_tokenizer(tokenizer)
    return cache(
        lambda token: (
            (byte_level and token_id_to_bytes(tokenizer, token)) or [*text(token).encode()]
        )
    )


def _chat_entries(serving: Any, chosen: list[Entry], tops: Any) -> list[dict[str, Any]]:
    """OpenAI's form, as plain data."""
    bytes_of = _bytes_of(serving.tokenizer_manager.tokenizer)
    return [
        {
            "token": text,
            "bytes": bytes_of(token),
            "logprob": value,
            "top_logprobs": [{"token": t, "bytes": bytes_of(i), "logprob": v} for v, i, t in top]
            if top
            else [],
        }
        for (value, token, text), top in zip_longest(chosen, (tops or [])[: len(chosen)])
    ]


def _streamed_entries(serving: Any, chunk: dict[str, Any], sent: int, total: int) -> Any:
    """SGLang only dumps the model that it makes of these."""
    info = chunk["meta_info"]
    new = slice(None) if get_serving().incremental_streaming_output else slice(sent, total)
    chosen, tops = info["output_token_logprobs"][new], info.get("output_top_logprobs", [])[new]
    return SimpleNamespace(model_dump=lambda: {"content": _chat_entries(serving, chosen, tops)})


_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
_CHAT = "srt.entrypoints.openai.serving_chat.OpenAIServingChat"
HOOKS = [
    Hook(
        "srt.managers.scheduler_components.batch_result_processor"
        ".SchedulerBatchResultProcessor._apply_decode_logprobs",
        "replace",
        _take_in,
    ),
    Hook(
        "srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator.accept",
        "before",
        _drop_unasked,
    ),
    Hook(f"{_MANAGER}.detokenize_logprob_tokens", "replace", _entries),
    Hook(f"{_MANAGER}.detokenize_top_logprobs_tokens", "replace", _top_entries),
    Hook(f"{_CHAT}._build_token_logprobs_from_raw", "replace", _chat_entries),
    Hook(f"{_CHAT}._process_streaming_logprobs", "replace", _streamed_entries),
]
