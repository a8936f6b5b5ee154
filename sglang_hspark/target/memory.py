"""What a step's rows cost in device memory, and so how many there may be."""

from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from sglang_hspark.policy.policy import Shape
from sglang_hspark.policy.tiers import MOST_ROWS

# Of what is free once the KV pool stands. The rest is for prefill and the drafter's graphs.
SHARE_OF_FREE = 0.4
# Under tensor parallelism, the most rows that a collective with a buffer of its own is built for.
FAST_COLLECTIVE_ROWS = 512


def logits_dtype(model: Any, dtype: torch.dtype) -> torch.dtype:
    """The model's `dtype`, where its head gives no finer logits: SGLang's float32 only pads."""
    finer = ("final_logit_softcapping", "use_fp32_lm_head", "use_fp32_lm_head_output")
    if any(getattr(module, name, None) for module in model.modules() for name in finer):
        return torch.float32
    return dtype


def bytes_per_row(config: Any, dtype: torch.dtype, tapped_layers: int) -> int:
    """Logits, the hidden states that the drafter reads, and one layer's activations."""
    inner = getattr(config.hf_text_config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    activations = 3 * inner + (tapped_layers + 4) * config.hidden_size
    # Under DSA a row spans the context three times: in the indexer's scores, and in the slot tables
    # of the target and of its MTP head.
    spanning = 3 * 4 * config.context_len * is_deepseek_dsa(config.hf_config)
    return config.vocab_size * dtype.itemsize + activations * config.dtype.itemsize + spanning


def shared_logits_rows(shape: Shape, dtype: torch.dtype) -> int:
    """Float32 rows that hold the top tier's logits, and as many as the drafter's graphs ask for."""
    return max(-(-shape.row_cap * dtype.itemsize // 4), shape.pool * (shape.gamma + 1))


def capturers_rows() -> list[int]:
    """What SGLang's buffers hold, if the server returns routed experts or an indexer's choices."""
    capturers = filter(None, (get_global_experts_capturer(), get_global_indexer_capturer()))
    return [len(capturer.device_cache.buffer) for capturer in capturers]


def row_cap(free_bytes: int, row_bytes: int, requests: int, width: int) -> int:
    """The largest tier. Whatever the memory, it holds every anchor, and one whole chain."""
    affordable = int(free_bytes * SHARE_OF_FREE) // row_bytes
    return max(min(affordable, MOST_ROWS, requests * width), requests, width)
