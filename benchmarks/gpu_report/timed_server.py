"""The server of the jobs on Qwen3-4B's shape, with a timeline of each run. It follows the job's
script. If there is none, every step verifies as many rows as the drafter's whole blocks take.

A run starts when its batch size is set, on /set_internal_state, and ends when the cache is
flushed. Its split, and the cost curve as it then stands, are written to the job's folder.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from benchmarks.gpu_report import script
from benchmarks.gpu_report.dummy_qwen import DUMMY_WEIGHTS, draw_weights
from benchmarks.gpu_report.gated_server import FOLDER, SCHEDULER, launch
from benchmarks.gpu_report.timeline import DRAFTER, KERNELS, PREFILL, TARGET, Timeline
from hspark_patches.install import install
from sglang_hspark.bench.results import save
from sglang_hspark.policy.tiers import tiers_up_to

IS_SCRIPTED = (FOLDER / "script.jsonl").exists()
IS_OURS = os.environ["DECODING"] != "stock"
# The passes within a decode step. What is left of the step is the decoding's own kernels.
PASSES = {
    script.PROPOSE: DRAFTER,
    "sglang_hspark.drafters.staged.StagedDrafter.propose": DRAFTER,
    "sglang_hspark.drafters.staged.StagedDrafter.commit": DRAFTER,
    "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation": TARGET,
    "torch.cuda.CUDAGraph.replay": None,
}
timeline: Timeline | None = None


@plugin_hook(f"{SCHEDULER}.set_internal_state", HookType.AFTER)
def start_run(result: Any, scheduler: Any, request: Any) -> None:
    """As in replay, the policy starts with nothing learned of the text."""
    global timeline
    scheduler.device_module.synchronize()
    if IS_SCRIPTED:
        script.start(scheduler.device)
    if IS_OURS:
        scheduler.draft_worker.decoder.policy.reset()
    scheduler.device_module.synchronize()
    timeline = Timeline(scheduler.forward_stream)


@plugin_hook(f"{SCHEDULER}.flush_cache", HookType.AFTER)
def end_run(flushed: bool, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    global timeline
    if flushed and timeline:
        scheduler.device_module.synchronize()
        save(FOLDER / "split.json", timeline.split())
        if IS_OURS:
            save(FOLDER / "curve.json", scheduler.draft_worker.decoder.policy.curve)
        timeline = None


@plugin_hook(f"{SCHEDULER}.run_batch", HookType.AROUND)
def time_batch(original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any) -> Any:
    if not timeline:
        return original(scheduler, batch, *args)
    if decodes := batch.forward_mode.is_decode():
        timeline.batches.append(len(batch.reqs))
    with timeline.running(KERNELS if decodes else PREFILL):
        return original(scheduler, batch, *args)


def time_pass(part: str | None, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not timeline:
        return original(*args, **kwargs)
    with timeline.running(part if part and timeline.part == KERNELS else timeline.part):
        return original(*args, **kwargs)


def plan_whole_blocks(
    original: Callable[..., Any], policy: Any, pool_indices: list[int], tier: int | None = None
) -> Any:
    """Random weights draft nothing that would pay."""
    tiers = tiers_up_to(policy.shape.row_cap, policy.curve.tier_tokens)
    rows = len(pool_indices) * (policy.shape.gamma + 1)
    return original(policy, pool_indices, tier or int(tiers[tiers.searchsorted(rows)]))


for target, part in PASSES.items():
    plugin_hook(target, HookType.AROUND)(partial(time_pass, part))
plugin_hook(DUMMY_WEIGHTS, HookType.REPLACE)(draw_weights)
if IS_SCRIPTED:
    script.install(IS_OURS)
else:
    plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AROUND)(plan_whole_blocks)
if not IS_OURS and torch.cuda.device_count() and os.environ["DRAFTER"] in ("dspark", "dflash"):
    # On SGLang's own FlashInfer backend, these wait for the device in every step, which they
    # would not on their default. Ours spares them that, but cannot run EAGLE's passes.
    install("integration.attention")

if __name__ == "__main__":
    launch()
