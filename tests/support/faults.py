"""Faults that do no harm to an eager step, and that a graph does not survive."""

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

STEP = "sglang_hspark.worker.worker.HybridSparkWorker.step"
SELECT = "sglang_hspark.worker.stages.Stages.select"


def baked_value():
    """A lone request's length goes through Python."""
    length = [1]

    @plugin_hook(STEP, HookType.BEFORE)
    def note(worker, plan, batch, *args):
        length[0] = int(batch.seq_lens[0])

    @plugin_hook(SELECT, HookType.AROUND)
    def use(original, stages, places, *args):
        before = torch.full_like(places.before, length[0])
        return original(stages, places._replace(before=before), *args)


def reallocated_buffer():
    @plugin_hook(STEP, HookType.BEFORE)
    def move(worker, *args):
        worker.stages.verdicts = worker.stages.verdicts.clone()


def host_read():
    @plugin_hook(SELECT, HookType.BEFORE)
    def read(stages, places, *args):
        places.before.max().item()
