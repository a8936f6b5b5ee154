"""`sglang.launch_server`, with each HYBRID_SPARK decode step written to WATCH/steps.jsonl.

While a file WATCH/plant exists, its text is evaluated in the middle of every step.
FAULT names a function of `faults` or `step_faults`, which plants some.
WATCH_READS=0, or a file WATCH/unwatched, saves the time of looking for host reads.
WHOLE_CHAINS=1 gives every step room for all its chains. POISON=1 fills new KV slots with NaN.
WIDTHS_BY_TURNS=1 takes each width of even verification in turn.
DRAFTS=1 writes every draft to WATCH/drafts.jsonl. TRANSFER=1 stands in for Mooncake.
"""

import itertools
import json
import multiprocessing
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import drafts
import faults
import stand_ins
import step_faults
import torch
import transfer
import triton
from host_reads import HostReads
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

WATCH = Path(os.environ["WATCH"])
ALLOCATORS = "sglang.srt.mem_cache.allocator"
DSPARKS = [  # SGLang itself imports every model's file, and with them some helpers of DSpark's
    "sglang_hspark.drafters.dspark",
    "hspark_patches.integration.drafters.dspark",
    "sglang.srt.speculative.dspark_components.dspark_worker_v2",
]
reads, launched, replayed, offered, planned = HostReads(), [], [], [], []


def watch_on_cpu(run, batch):
    launched.clear()
    replayed.clear()
    offered.clear()
    unwatched = triton.knobs.runtime.interpret or os.environ.get("WATCH_READS") == "0"
    unwatched = unwatched or (WATCH / "unwatched").exists()
    with nullcontext([]) if unwatched else reads.step() as found:
        result = run()
    return result, {
        "host_reads": found,
        "kernels": launched,
        "graphs": len(replayed),
        "rows": result.cap_lens.tolist(),
        "accept_lengths": result.accept_lens.tolist(),
        "process": os.getpid(),
        "modules": [name for name in DSPARKS if name in sys.modules],
        "rids": [req.rid for req in batch.reqs],
        "offered": sorted({token for chains in offered for token in chains.unique().tolist()}),
        # For each request: the KV slots that the step wrote up to, those it holds, and the most.
        "reach": (
            result.new_seq_lens - result.accept_lens + result.cap_lens.clamp(min=planned[0].width)
        ).tolist(),
        "held": [req.kv.kv_allocated_len for req in batch.reqs],
        "row": batch.req_to_token_pool.req_to_token.shape[1],
    }


def watch_on_gpu(run, batch):
    """A wait for the device ends the server. We add none, so that steps overlap as ever."""
    replayed.clear()
    torch.cuda.set_sync_debug_mode("default" if batch.has_grammar else "error")
    result = run()
    torch.cuda.set_sync_debug_mode("default")
    return result, {"host_reads": [], "graphs": len(replayed)}


@plugin_hook("sglang_hspark.worker.worker.HybridSparkWorker._decode", HookType.AROUND)
def record_step(original, worker, batch, *args):
    synced = batch.seq_lens_cpu is not None
    watch = watch_on_cpu if worker.decoder.device.type == "cpu" else watch_on_gpu
    result, step = watch(lambda: original(worker, batch, *args), batch)
    step["width"] = planned[0].width
    step["host_reads"] += ["seq_lens_cpu"] * synced
    with (WATCH / "steps.jsonl").open("ab", buffering=0) as file:
        file.write(f"{json.dumps(step)}\n".encode())  # at once, as ranks share the file
    return result


@plugin_hook("sglang_hspark.policy.policy.Policy.propose", HookType.BEFORE)
def plant(policy, pool_indices, block, confidence, greedy, span):
    if (WATCH / "plant").exists():
        eval((WATCH / "plant").read_text())


@plugin_hook("sglang_hspark.policy.policy.Policy.report", HookType.BEFORE)
def note_chains(policy, plan, proposal, *args):
    offered[:], planned[:] = [proposal.chains.tokens], [plan]


@plugin_hook("torch.cuda.CUDAGraph.replay", HookType.BEFORE)
@plugin_hook("hspark_patches.cpu.recording.Recording.replay", HookType.BEFORE)
def count_replay(graph):
    replayed.append(graph)


@plugin_hook("sglang.srt.sampling.penaltylib.BatchedPenalizerOrchestrator.__init__", HookType.AFTER)
def order_penalties(result, orchestrator, *args, **kwargs):
    """Without overlap, plain decoding takes them in the order of a set, which differs from launch
    to launch. This is their order with overlap."""
    ordered = sorted(orchestrator.penalizers.items(), key=lambda own: own[1].is_multiplicative)
    orchestrator.penalizers = dict(ordered)


if torch.cuda.device_count():
    stand_ins.install_where_missing()
if fault := os.environ.get("FAULT"):
    (vars(faults) | vars(step_faults))[fault]()


if os.environ.get("WHOLE_CHAINS") == "1":

    @plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AROUND)
    def plan_the_widest_tier(original, policy, pool_indices, tier=None):
        """A forecast tier cuts chains by which requests happened to arrive together."""
        widest = min(len(pool_indices) * (policy.shape.chain + 1), policy.shape.row_cap)
        return original(policy, pool_indices, tier or widest)


if os.environ.get("TRANSFER") == "1":
    transfer.install()

if os.environ.get("WIDTHS_BY_TURNS") == "1":
    turns = itertools.count()

    @plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AROUND)
    def plan_the_next_width(original, policy, pool_indices, tier=None):
        width = policy.shape.widths[next(turns) % len(policy.shape.widths)]
        return original(policy, pool_indices, tier or len(pool_indices) * width)


if os.environ.get("DRAFTS") == "1":
    drafts.watch(WATCH / "drafts.jsonl")

if os.environ.get("POISON") == "1":

    @plugin_hook(f"{ALLOCATORS}.token.TokenToKVPoolAllocator.alloc", HookType.AFTER)
    def poison(slots, allocator, *args):
        """A slot holds NaN from when it is handed out until it is written."""
        pool = allocator.get_kvcache()
        for buffer in () if slots is None else (*pool.k_buffer, *pool.v_buffer):
            buffer[slots] = torch.nan


if triton.knobs.runtime.interpret:

    @plugin_hook("triton.runtime.interpreter.InterpretedFunction.run", HookType.BEFORE)
    def record_launch(function, *args, **kwargs):
        launched.append(function.fn.__name__)


if __name__ == "__main__":
    # Forked children need not import SGLang again, which is most of a launch. CUDA forbids it.
    if not torch.cuda.device_count():
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
