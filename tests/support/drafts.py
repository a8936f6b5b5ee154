"""Writes down what a server's drafter proposes: ours, or that of one of SGLang's own workers."""

import json
from itertools import cycle

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

SHARES = cycle([1, 1, 0, 1, 0, 0, 1, 0.5])  # of the drafter's passes, step by step


def watch(log):
    ours = []

    def write(batch, *fields):
        with log.open("a") as file:
            for req, *own in zip(batch.reqs, *(field.tolist() for field in fields), strict=True):
                print(json.dumps([req.rid, *own]), file=file)

    # SGLang allows Domino only in bfloat16 on a GPU, where drafts could not be compared.
    domino = "sglang.srt.speculative.domino_utils.validate_domino_runtime"
    plugin_hook(domino, HookType.REPLACE)(lambda **_: None)

    if not torch.cuda.device_count():  # it allows Gemma 4 only on backends that it knows
        model_hook.attention_backends_of = lambda _: ("intel_amx", "intel_amx")

    @plugin_hook("sglang.srt.models.dflash.DFlashDraftModel.forward", HookType.AROUND)
    def round_alike(forward, model, *args, input_embeds=None, **kwargs):
        """SGLang's eager runner gives it embeddings in bfloat16, whatever its dtype."""
        if input_embeds is not None:
            kwargs["input_embeds"] = input_embeds.bfloat16().to(model.norm.weight.dtype)
        return forward(model, *args, **kwargs)

    @plugin_hook("sglang_hspark.worker.step.Decoder._draft", HookType.AFTER)
    def keep_ours(draft, decoder, batch, plan):
        ours[:] = batch.seq_lens.clone(), draft.tokens.clone(), draft.confidence.clone()

    @plugin_hook("sglang_hspark.worker.worker.HybridSparkWorker.forward_batch_generation")
    def write_ours(result, worker, batch, **kwargs):
        """Outside the step, in which nothing may read the device."""
        if result.accept_lens is not None:
            write(batch, *ours)

    @plugin_hook("sglang_hspark.policy.policy.Policy.plan", HookType.AFTER)
    def skip_some_passes(plan, policy, *args):
        return plan._replace(drafts=next(SHARES)) if log.with_name("skips").exists() else plan

    @plugin_hook("sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new")
    def write_stocks(forward_batch, _, batch, runner, **kwargs):
        if batch.forward_mode.is_target_verify() and not ours and not runner.is_draft_worker:
            write(batch, batch.seq_lens, batch.input_ids.view(len(batch.reqs), -1)[:, 1:])
