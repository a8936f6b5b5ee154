"""Lets EAGLE and its relatives run on the CPU platform."""

from typing import Any

import torch

from hspark_patches.cpu.linear import pack_weights
from sglang_hspark.hooks import Hook

# Some drafters call it whatever the device, when they take the target's head.
torch.cuda.synchronize = lambda device=None: None


def _repack(_: None, worker: Any) -> None:
    """The drafter has just taken the target's head in place of the one that was packed."""
    for runner in worker.draft_runners:
        pack_weights(runner.model)


_SPECULATIVE = "srt.speculative"
HOOKS = [
    Hook(f"{_SPECULATIVE}.eagle_worker_v2.EagleDraftWorker.init_lm_head", "after", _repack),
    Hook(
        f"{_SPECULATIVE}.multi_layer_eagle_worker_v2.MultiLayerEagleDraftWorker.init_lm_head",
        "after",
        _repack,
    ),
]
