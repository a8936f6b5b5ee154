"""Faults that the start-up self-check must find, and noise that it must not take for one."""

import json
import os
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

CHECK = "sglang_hspark.worker.self_check.start_up.SelfCheck"
ATTENTION = "hspark_patches.cpu.attention"
VERIFY = "sglang_hspark.target.packed.PackedTarget.verify"
STAGES = "sglang_hspark.stages.eager.EagerStages"
WRITE = "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer"
WINDOW, CHUNK = 50, 96
FAULTS = {}


def fault(target):
    """Registers a function that stands around `target`, and is given it as its first argument."""

    def register(function):
        FAULTS[function.__name__] = target, function
        return function

    return register


def planted(name):
    target, function = FAULTS[name]
    original = resolve_name(target)
    return patch(target, lambda *args, **kwargs: function(original, *args, **kwargs))


@fault(VERIFY)
def wrong_position(run, target, batch, rows, *args, **kwargs):
    """Only at the far end of the longest chain."""
    rows = rows._replace(position=rows.position - (rows.offset == target.width - 1).long())
    return run(target, batch, rows, *args, **kwargs)


@fault(VERIFY)
def slots_run_on_past_a_page(run, target, batch, rows, *args, **kwargs):
    anchors = rows.slot[torch.arange(len(rows.slot)) - rows.offset]
    slots = (anchors + rows.offset).clamp(max=target.runner.token_to_kv_pool.size)
    return run(target, batch, rows._replace(slot=slots), *args, **kwargs)


@fault(f"{STAGES}.select")
def padding_writes_to_a_real_slot(select, stages, *args):
    selection = select(stages, *args)
    slots = stages.buffers.rows(args[-1]).slot
    slots.copy_(slots.where(slots > 0, slots[0]))
    return selection


@fault(f"{STAGES}.commit")
def rejected_row_is_committed(commit, stages, selection):
    outcome = commit(stages, selection)
    partly = (outcome.acceptance.length > 1) & (
        outcome.acceptance.length <= selection.proposal.grants.granted
    )
    return outcome._replace(after=outcome.after + partly)


@fault(f"{STAGES}.sample")
def target_tokens_are_of_other_rows(sample, stages, logits, *args):
    sample(stages, logits.roll(1, 0), *args)


@fault(f"{ATTENTION}._masks")
def lost_mask(masks, lengths, group, causal, *args):
    return masks(lengths, group, False, *args)


@fault(f"{ATTENTION}._masks")
def mask_is_one_too_long(masks, *args):
    def widened(mask):
        return mask.maximum(torch.nn.functional.pad(mask, (1, -1), value=-torch.inf))

    return [mask if mask is None else widened(mask) for mask in masks(*args)]


@fault(f"{ATTENTION}._masks")
def lost_window(masks, lengths, group, causal, window, *args):
    return masks(lengths, group, causal, -1, *args)


@fault(f"{ATTENTION}._masks")
def window_is_one_too_long(masks, lengths, group, causal, window, *args):
    return masks(lengths, group, causal, window + (window > 0), *args)


@fault(f"{ATTENTION}._masks")
def window_is_one_too_short(masks, lengths, group, causal, window, *args):
    return masks(lengths, group, causal, window - (window > 0), *args)


@fault(f"{ATTENTION}._masks")
def lost_chunk(masks, lengths, group, causal, window, chunk, dtype):
    return masks(lengths, group, causal, window, 0, dtype)


@fault(WRITE)
def stale_slot(write, pool, layer, where, keys, values, *args):
    """One row's KV is not written, so its slot keeps what it held."""
    slots = where.loc.clone()
    slots[3:4] = 0
    write(pool, layer, type(where)(slots), keys, values, *args)


@fault(f"{ATTENTION}.attend")
def another_requests_slot(attend, queries, keys, values, slots, *args):
    slots = slots.clone()
    slots[2, 1] = slots[1, 1]
    return attend(queries, keys, values, slots, *args)


@fault(f"{ATTENTION}.attend")
def far_rows_are_not_computed(attend, *args):
    output = attend(*args)
    output[128:] = 0
    return output


def spans():
    """Gives the first layer a sliding window, and the second attention chunks."""

    @plugin_hook(f"{ATTENTION}.CpuAttention.__init__", HookType.BEFORE)
    def set_spans(backend, runner):
        if not runner.is_draft_worker:
            first, second, _ = (layer.self_attn.attn for layer in runner.model.model.layers)
            first.sliding_window_size, second.use_irope = WINDOW, True
            runner.attention_chunk_size = CHUNK


def each_fault():
    """Before the self-check proper, runs it with each fault, and saves what it says of them."""
    spans()

    @plugin_hook(f"{CHECK}._check_steps", HookType.AROUND)
    def try_each(check, *args):
        from sglang_hspark.worker.self_check.trial import StepFault

        said = dict.fromkeys(FAULTS)
        for name in FAULTS:
            try:
                with planted(name):
                    check(*args)
            except StepFault as found:
                said[name] = str(found)
        Path(os.environ["WATCH"], "faults.json").write_text(json.dumps(said))
        check(*args)


def one_fault():
    """The one that STEP_FAULT names, from before the graphs are captured."""

    @plugin_hook(f"{CHECK}.__init__", HookType.BEFORE)
    def plant(*args):
        planted(os.environ["STEP_FAULT"]).start()


def gpu_rounding():
    """What a GPU's kernels do and the CPU platform's do not: every dense layer rounds its input to
    FP8 at one scale for all rows, and the layers' sums come out differently from run to run."""
    spans()

    def to_fp8(layer, args):
        scale = args[0].abs().amax().clamp(min=1e-6) / 448
        return (args[0] / scale).to(torch.float8_e4m3fn).to(scale.dtype) * scale, *args[1:]

    def jitter(layer, args, output):
        return output.where(torch.rand_like(output) > 0.001, output * (1 + 1 / 64))

    @plugin_hook(f"{CHECK}.__init__", HookType.BEFORE)
    def add_noise(check, decoder, *args):
        for name, layer in decoder.target.runner.model.named_modules():
            if name.endswith("_proj"):
                layer.register_forward_pre_hook(to_fp8)
            elif name.endswith("mlp"):
                layer.register_forward_hook(jitter)
