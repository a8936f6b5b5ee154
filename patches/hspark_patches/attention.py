"""Puts our FlashInfer backend under the stock one's name. Goes when that verifies ragged chains."""

from typing import Any

from sglang.srt.layers.attention.attention_registry import (
    create_flashinfer_backend,
    register_attention_backend,
)

from hspark_patches.hooks import Hook


@register_attention_backend("flashinfer")
def _create(runner: Any) -> Any:
    if runner.use_mla_backend:
        return create_flashinfer_backend(runner)
    from sglang_hspark.attention.backend import RaggedFlashInferBackend

    return RaggedFlashInferBackend(runner)


HOOKS: list[Hook] = []
