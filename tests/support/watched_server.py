"""`sglang.launch_server`, with each HYBRID_SPARK decode step written to WATCH/steps.jsonl.

While a file WATCH/plant exists, its text is evaluated in the middle of every step.
FAULT names a fault of `faults` to plant.
"""

import json
import multiprocessing
import os
import runpy
from contextlib import nullcontext
from pathlib import Path

import faults
import stand_ins
import torch
import triton
from host_reads import HostReads
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

WATCH = Path(os.environ["WATCH"])
reads, launched, replayed = HostReads(), [], []


def watch_on_cpu(run, batch):
    launched.clear()
    replayed.clear()
    with nullcontext([]) if triton.knobs.runtime.interpret else reads.step() as found:
        result = run()
    return result, {
        "host_reads": found,
        "kernels": launched,
        "graphs": len(replayed),
        "rows": result.cap_lens.tolist(),
        "gained": result.accept_lens.tolist(),
    }


def watch_on_gpu(run, batch):
    """A wait for the device ends the server. We add none, so that steps overlap as ever."""
    replayed.clear()
    torch.cuda.set_sync_debug_mode("default" if batch.has_grammar else "error")
    result = run()
    torch.cuda.set_sync_debug_mode("default")
    return result, {"host_reads": [], "graphs": len(replayed)}


@plugin_hook("sglang_hspark.worker.worker.HybridSparkWorker._forward_decode", HookType.AROUND)
def record_step(original, worker, batch, *args):
    synced = batch.seq_lens_cpu is not None
    watch = watch_on_cpu if worker.device == "cpu" else watch_on_gpu
    result, step = watch(lambda: original(worker, batch, *args), batch)
    step["host_reads"] += ["seq_lens_cpu"] * synced
    with (WATCH / "steps.jsonl").open("a") as file:
        print(json.dumps(step), file=file)
    return result


@plugin_hook("sglang_hspark.policy.policy.Policy.propose", HookType.BEFORE)
def plant(policy, rows, block, confidence, greedy, span):
    if (WATCH / "plant").exists():
        eval((WATCH / "plant").read_text())


@plugin_hook("torch.cuda.CUDAGraph.replay", HookType.BEFORE)
@plugin_hook("sglang_hspark.cpu.recording.Recording.replay", HookType.BEFORE)
def count_replay(graph):
    replayed.append(graph)


if torch.cuda.device_count():
    stand_ins.install_where_missing()
if fault := os.environ.get("FAULT"):
    getattr(faults, fault)()


if triton.knobs.runtime.interpret:

    @plugin_hook("triton.runtime.interpreter.InterpretedFunction.run", HookType.BEFORE)
    def record_launch(function, *args, **kwargs):
        launched.append(function.fn.__name__)


if __name__ == "__main__":
    # Forked children need not import SGLang again, which is most of a launch. CUDA forbids it.
    if not torch.cuda.device_count():
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
