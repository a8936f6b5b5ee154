"""Torch stand-ins for the Triton kernels that SGLang launches whatever the platform says.

Each goes when its caller checks `supports_triton`.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from torch import Tensor
from xgrammar import apply_token_bitmask_inplace

from hspark_patches.cpu.platform import slot_index
from sglang_hspark.hooks import Hook

torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
# Asked for no device in particular, a CUDA build of torch answers with CUDA's module.
_device_module = torch.get_device_module
torch.get_device_module = lambda device=None: _device_module(device or "cpu")  # type: ignore[assignment]


def _assign_slots(
    rows: Tensor, req_to_token: Tensor, start: Tensor, end: Tensor, slots: Tensor, _: int
) -> None:
    req_to_token[slot_index(rows, start, end, len(slots))] = slots.to(req_to_token.dtype)


def _murmur(seed: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """MurmurHash3 [rows, columns] of four words: the seed's two, the position and the column."""

    def turned(word: NDArray[Any], bits: int) -> NDArray[Any]:
        return word << bits | word >> 32 - bits

    state = np.zeros((1, 1), np.uint32)
    halves = seed.contiguous().numpy().view(np.uint32).reshape(-1, 2).T[..., None]
    for word in (*halves, positions.numpy()[:, None], columns.numpy()):
        mixed = turned(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = turned(state ^ mixed, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return torch.from_numpy(state)


def _mask_logits(logits: Tensor, vocab_mask: Tensor) -> None:
    """For a request that thinks under --enable-strict-thinking, and has no grammar of its own."""
    apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")


HOOKS = [
    Hook(
        "srt.constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask",
        "replace",
        _mask_logits,
    ),
    Hook("srt.mem_cache.pool_host.common._cuda_host_register", "replace", lambda *_, **__: None),
    Hook("kernels.ops.sampling.murmur_hash.murmur_hash32", "replace", _murmur),
    Hook(
        "srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode",
        "replace",
        lambda _: None,
    ),
    Hook("srt.mem_cache.allocation.get_last_loc", "replace", get_last_loc_torch),
    Hook("srt.mem_cache.allocation.assign_req_to_token_pool_func", "replace", _assign_slots),
    Hook(
        "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup",
        "replace",
        lambda pool: setattr(pool, "_kv_copy_config", None),
    ),
]
