"""Fits SGLang's attention backends to chains of uneven length.

Our FlashInfer backend takes the stock one's name, until the stock one verifies such chains.

The verify graphs of FlashAttention and TensorRT-LLM bake in the full width as their longest query,
and launch work for that many rows a request, padding included. No request has more rows than the
graph's tier, so we lower it to that. Triton's graphs keep a whole context's KV indices for every
row, of which a verify pass reads one for each request. Both go when SGLang does the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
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


def _create_with_few_indices(create: Callable[[Any], Any], runner: Any) -> Any:
    backend = create(runner)
    stock, table = backend.init_cuda_graph_state, runner.req_to_token_pool.req_to_token

    def init_cuda_graph_state(max_bs: int, max_num_tokens: int) -> None:
        stock(max_bs, max_num_tokens, table.new_zeros(max_bs * table.shape[1], dtype=torch.int64))

    backend.init_cuda_graph_state = init_cuda_graph_state
    return backend


ATTENTION_BACKENDS["triton"] = partial(_create_with_few_indices, ATTENTION_BACKENDS["triton"])
for _name in ("fa3", "fa4", "trtllm_mha"):
    ATTENTION_BACKENDS[_name] = partial(_create_with_short_queries, ATTENTION_BACKENDS[_name])

HOOKS: list[Hook] = []
