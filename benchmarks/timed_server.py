"""`sglang.launch_server` for gpu_step.py. Each decode step's batch size and start go to the file
STEP_STARTS. With OUR_ATTENTION=1, stock DSPARK gets our FlashInfer backend."""

import os
import runpy
import time
from collections.abc import Callable
from typing import Any

from dummy_qwen import DUMMY_WEIGHTS, draw_weights
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from hspark_patches.hooks import install

DSPARK = "sglang.srt.speculative.dspark_components.dspark_worker_v2.DSparkWorkerV2"
OURS = "sglang_hspark.worker.worker.HybridSparkWorker"
ROWS_EACH = 8


@plugin_hook(f"{OURS}.forward_batch_generation", HookType.BEFORE)
@plugin_hook(f"{DSPARK}.forward_batch_generation", HookType.BEFORE)
def note_start(worker: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
    if batch.forward_mode.is_decode():
        with open(os.environ["STEP_STARTS"], "a") as file:
            print(len(batch.reqs), time.perf_counter(), file=file)


@plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AROUND)
def match_dsparks_rows(original: Callable[..., Any], policy: Any, rows: Any, tier: int = 0) -> Any:
    return original(policy, rows, tier or ROWS_EACH * 2 ** (len(rows) - 1).bit_length())


plugin_hook(DUMMY_WEIGHTS, HookType.REPLACE)(draw_weights)
if os.environ["OUR_ATTENTION"] == "1":
    install("attention")

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
