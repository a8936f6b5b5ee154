"""Faults that do no harm to an eager step, and that a graph does not survive."""

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

STEP = "sglang_hspark.worker.step.Decoder.step"
SELECT = "sglang_hspark.stages.eager.EagerStages.select"


def baked_value():
    """A lone request's length goes through Python."""
    length = [1]

    @plugin_hook(STEP, HookType.BEFORE)
    def note(decoder, plan, batch, *args):
        length[0] = int(batch.seq_lens[0])

    @plugin_hook(SELECT, HookType.AROUND)
    def use(original, stages, positions, *args):
        before = torch.full_like(positions.before, length[0])
        return original(stages, positions._replace(before=before), *args)


def reallocated_buffer():
    @plugin_hook(STEP, HookType.BEFORE)
    def move(decoder, *args):
        decoder.buffers.target_tokens = decoder.buffers.target_tokens.clone()


def host_read():
    @plugin_hook(SELECT, HookType.BEFORE)
    def read(stages, positions, *args):
        positions.before.max().item()
