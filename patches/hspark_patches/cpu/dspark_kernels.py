"""Torch in place of two of DSpark's kernels. This goes when SGLang has torch versions of them."""

from typing import Any

import torch
from torch import Tensor

from hspark_kernels.accept import accept_chains_torch
from hspark_kernels.allocate import Grants
from hspark_kernels.common import NO_TOKEN
from hspark_kernels.pack import Rows
from hspark_kernels.sample import COLDEST_DRAFT
from sglang_hspark.hooks import Hook
from sglang_hspark.stages.sampling import Mode, SamplingParams, sample_rows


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
    (batch, width), tokens = candidates.shape, candidates[:, 1:].contiguous()
    lengths = torch.full((batch,), width) if cutoff_verify_lens is None else cutoff_verify_lens
    granted = lengths.int() - 1
    grants = Grants(granted, torch.arange(batch, dtype=torch.int32) * width)
    row = torch.arange(batch * width)
    request, offset = row // width, row % width
    sample = candidates.flatten().roll(-1).where(offset < granted[request], NO_TOKEN.value)
    rows, params = Rows(row, row, row, request, offset, sample), SamplingParams.of(sampling_info)
    drafter = draft_probs.log() * params.temperature.clamp(min=COLDEST_DRAFT.value)[:, None, None]
    target_tokens = sample_rows(target_logits, rows, Mode.of(sampling_info), params, drafter)
    acceptance = accept_chains_torch(tokens, grants, target_tokens)
    return acceptance.length - 1, acceptance.bonus_token, torch.zeros_like(granted)


HOOKS = [
    Hook("srt.models.dspark.DSparkDraftMixin._fused_kv_write_bundle", "replace", lambda *_: None),
    Hook(
        "kernels.ops.speculative.dspark.dspark_accept.accept_sampling", "replace", _accept_sampled
    ),
]
