"""Writes down what a server's drafter proposes: ours, or that of one of SGLang's own workers."""

import json
from itertools import cycle

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

SHARES = cycle([1, 1, 0, 1, 0, 0, 1, 0.5])  # of the drafter's passes, step by step


def watch(log):
    ours = []

    def write(batch, *fields):
        if torch.cuda.is_available():  # the step's own waits are still errors
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("default")
            fields = [field.cpu() for field in fields]
            torch.cuda.set_sync_debug_mode(mode)
        with log.open("a") as file:
            for req, *own in zip(batch.reqs, *(field.tolist() for field in fields), strict=True):
                print(json.dumps([req.rid, *own]), file=file)

    # SGLang allows Domino only in bfloat16 on a GPU, where drafts could not be compared.
    domino = "sglang.srt.speculative.domino_utils.validate_domino_runtime"
    plugin_hook(domino, HookType.REPLACE)(lambda **_: None)

    @plugin_hook("sglang_hspark.worker.step.Decoder._draft", HookType.AFTER)
    def write_ours(draft, decoder, batch, plan):
        ours.append(True)
        write(batch, batch.seq_lens, draft.tokens, draft.confidence)

    @plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AFTER)
    def skip_some_passes(plan, policy, *args):
        return plan._replace(drafts=next(SHARES)) if log.with_name("skips").exists() else plan

    @plugin_hook("sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new")
    def write_stocks(forward_batch, _, batch, runner, **kwargs):
        if batch.forward_mode.is_target_verify() and not ours and not runner.is_draft_worker:
            write(batch, batch.seq_lens, batch.input_ids.view(len(batch.reqs), -1)[:, 1:])
