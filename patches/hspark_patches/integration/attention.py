"""Fits SGLang's attention backends to chains of uneven length.

Our FlashInfer backend takes the stock one's name, until the stock one verifies such chains.

The verify graphs of FlashAttention and TensorRT-LLM bake in the full width as their longest query,
and launch work for that many rows a request, padding included. No request has more rows than the
graph's tier, so we lower it to that. That goes when SGLang does the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.layers.attention.attention_registry import (
    ATTENTION_BACKENDS,
    create_flashinfer_backend,
    register_attention_backend,
)

from sglang_hspark.hooks import Hook


@register_attention_backend("flashinfer")
def _create(runner: Any) -> Any:
    if runner.use_mla_backend:
        return create_flashinfer_backend(runner)
    from sglang_hspark.attention.backend import RaggedFlashInferBackend

    return RaggedFlashInferBackend(runner)


def _create_with_short_queries(create: Callable[[Any], Any], runner: Any) -> Any:
    """A hook on the class would import each backend's kernels, even where it is not in use."""
    backend = create(runner)
    stock = backend.init_forward_metadata_out_graph

    def init_forward_metadata_out_graph(forward_batch: Any, in_capture: bool = False) -> None:
        stock(forward_batch, in_capture)
        if in_capture and forward_batch.forward_mode.is_target_verify():
            metadata = backend.forward_metadata
            metadata.max_seq_len_q = min(metadata.max_seq_len_q, len(forward_batch.positions))

    backend.init_forward_metadata_out_graph = init_forward_metadata_out_graph
    return backend


for _name in ("fa3", "fa4", "trtllm_mha"):
    ATTENTION_BACKENDS[_name] = partial(_create_with_short_queries, ATTENTION_BACKENDS[_name])

HOOKS: list[Hook] = []
