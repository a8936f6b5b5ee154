"""Gives packed rows their M-RoPE positions, which an image earlier in a request shifts.

SGLang takes every request to have as many rows, and copies the shifts to the device with a wait.
This goes when it does neither.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.utils.common import async_h2d_stack

from sglang_hspark.hooks import Hook


def _positions(
    original: Callable[..., None], forward: Any, runner: Any, batch: Any, seq_positions: Any = None
) -> None:
    chains = batch.spec_info
    if (requests := getattr(chains, "hspark_requests", None)) is None:
        return original(forward, runner, batch, seq_positions)
    positions = chains.positions
    if any(images := batch.multimodal_inputs):
        none = torch.zeros(1, dtype=torch.int64)
        shifts = [own.mrope_position_delta.flatten() if own else none for own in images]
        shift = async_h2d_stack(shifts, device=positions.device)[:, 0]
        positions = (positions + shift[requests]).clamp_(min=0)  # padding reads as request 0's
    forward.mrope_positions = positions.repeat(3, 1)


_BATCH = "srt.model_executor.forward_batch_info.ForwardBatch"
HOOKS = [Hook(f"{_BATCH}.compute_spec_mrope_positions", "around", _positions)]
