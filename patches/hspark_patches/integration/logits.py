"""Keeps a tier's logits to one buffer, in the model's own type.

SGLang makes a pass's logits whole, then copies them to float32: at 8,192 rows of Qwen3's
vocabulary, 7.5 GB where 2.5 will do. This goes when its logits processor can do without the copy.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from sglang_hspark.hooks import Hook

HEAD_ROWS = 1024  # enough that the head's product is bound by arithmetic, not by its weights
TUNING_ROWS = 2048


def _some_rows_at_a_time(
    original: Callable[..., Tensor],
    processor: Any,
    hidden: Tensor,
    head: Any,
    metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    buffer = metadata.next_token_logits_buffer
    is_adapted = hasattr(head, "apply_lora")  # LoRA's kernels index the whole batch's rows
    if buffer is None or is_adapted or not metadata.forward_mode.is_target_verify():
        return original(processor, hidden, head, metadata, *args, **kwargs)
    part = copy(metadata)
    for rows, out in zip(hidden.split(HEAD_ROWS), buffer.split(HEAD_ROWS), strict=True):
        part.next_token_logits_buffer = out
        if (logits := original(processor, rows, head, part, *args, **kwargs)) is not out:
            out.copy_(logits)
    return buffer


def _keep_type(
    original: Callable[..., Tensor], processor: Any, logits: Tensor, metadata: Any, **kwargs: Any
) -> Tensor:
    buffer = metadata.next_token_logits_buffer
    if buffer is None or buffer.dtype == torch.float32:
        return original(processor, logits, metadata, **kwargs)
    return buffer.copy_(logits[:, : buffer.shape[1]])


def _tune_on_fewer_rows(original: Callable[[Any], Any], runner: Any) -> Any:
    """FlashInfer's autotuner would make logits for every request at the full width."""
    whole = runner._eager_max_bs
    runner._eager_max_bs = min(whole, TUNING_ROWS // runner._eager_num_tokens_per_req)
    try:
        return original(runner)
    finally:
        runner._eager_max_bs = whole


_PROCESSOR = "srt.layers.logits_processor.LogitsProcessor"
HOOKS = [
    Hook(f"{_PROCESSOR}._get_logits", "around", _some_rows_at_a_time),
    Hook(f"{_PROCESSOR}._copy_logits_to_buffer", "around", _keep_type),
    Hook(
        "srt.model_executor.runner.eager_runner.EagerRunner._autotune_buffers",
        "around",
        _tune_on_fewer_rows,
    ),
]
