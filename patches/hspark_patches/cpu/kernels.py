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

from hspark_kernels.accept import settle_torch
from hspark_kernels.allocate import Slots
from hspark_kernels.common import NO_TOKEN
from hspark_kernels.draw import COLDEST_DRAFT
from hspark_kernels.pack import Rows
from hspark_patches.hooks import Hook
from sglang_hspark.cpu.platform import slot_index

torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
# Asked for no device in particular, a CUDA build of torch answers with CUDA's module.
_device_module = torch.get_device_module
torch.get_device_module = lambda device=None: _device_module(device or "cpu")  # type: ignore[assignment]


def _assign_slots(
    rows: Tensor, req_to_token: Tensor, start: Tensor, end: Tensor, slots: Tensor, _: int
) -> None:
    req_to_token[slot_index(rows, start, end, len(slots))] = slots.to(req_to_token.dtype)


def _accept_sampled(
    *,
    candidates: Tensor,
    target_logits: Tensor,
    draft_probs: Tensor,
    sampling_info: Any,
    cutoff_verify_lens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Stock DSPARK's sampled acceptance: ours, on chains with no copy, at a fixed stride."""
    from sglang_hspark.worker.sampling import Mode, Settings, verdicts_for

    (batch, width), tokens = candidates.shape, candidates[:, 1:].contiguous()
    lengths = torch.full((batch,), width) if cutoff_verify_lens is None else cutoff_verify_lens
    granted = lengths.int() - 1
    slots = Slots(granted, torch.arange(batch, dtype=torch.int32) * width)
    row = torch.arange(batch * width)
    request, offset = row // width, row % width
    sample = candidates.flatten().roll(-1).where(offset < granted[request], NO_TOKEN.value)
    rows, settings = Rows(row, row, row, request, offset, sample), Settings.of(sampling_info)
    drafter = draft_probs.log() * settings.temperature.clamp(min=COLDEST_DRAFT.value)[:, None, None]
    verdicts = verdicts_for(target_logits, rows, Mode.of(sampling_info), settings, drafter)
    gains = settle_torch(tokens, slots, verdicts)
    return gains.length - 1, gains.anchor, torch.zeros_like(granted)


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
    Hook("srt.models.dspark.DSparkDraftMixin._fused_kv_write_bundle", "replace", lambda *_: None),
    Hook(
        "kernels.ops.speculative.dspark.dspark_accept.accept_sampling", "replace", _accept_sampled
    ),
]
