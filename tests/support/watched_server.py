"""`sglang.launch_server`, with each HYBRID_SPARK decode step written to WATCH/steps.jsonl.

While a file WATCH/plant exists, its text is evaluated in the middle of every step.
"""

import json
import multiprocessing
import os
import runpy
from contextlib import nullcontext
from pathlib import Path

import triton
from host_reads import HostReads
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

WATCH = Path(os.environ["WATCH"])
reads, launched = HostReads(), []


@plugin_hook("sglang_hspark.worker.worker.HybridSparkWorker._forward_decode", HookType.AROUND)
def record_step(original, worker, batch, *args):
    launched.clear()
    synced = batch.seq_lens_cpu is not None
    with nullcontext([]) if triton.knobs.runtime.interpret else reads.step() as found:
        result = original(worker, batch, *args)
    step = {
        "host_reads": found + ["seq_lens_cpu"] * synced,
        "kernels": launched,
        "rows": result.cap_lens.tolist(),
        "gained": result.accept_lens.tolist(),
    }
    with (WATCH / "steps.jsonl").open("a") as file:
        print(json.dumps(step), file=file)
    return result


@plugin_hook("sglang_hspark.policy.policy.Policy.propose", HookType.BEFORE)
def plant(policy, rows, block, confidence, greedy, span):
    if (WATCH / "plant").exists():
        eval((WATCH / "plant").read_text())


if triton.knobs.runtime.interpret:

    @plugin_hook("triton.runtime.interpreter.InterpretedFunction.run", HookType.BEFORE)
    def record_launch(function, *args, **kwargs):
        launched.append(function.fn.__name__)

    @plugin_hook(
        "sglang.kernels.ops.speculative.dspark.dspark_verify_window"
        ".BuildRaggedVerifyWindow.execute",
        HookType.REPLACE,
    )
    def pack_as_on_a_gpu(cls, **kwargs):
        return cls.triton(**kwargs)


if __name__ == "__main__":
    # Forked children need not import SGLang again, which is most of a launch.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
