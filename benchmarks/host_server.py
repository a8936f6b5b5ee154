"""`sglang.launch_server` for host.py: models that cost nothing, and three processes' CPU clocks.

The file CASE says what every request writes, how many run together, and how many tokens each gains
in a step. When the last of them has finished, the CPU times go to the file of that name + ".ms".
"""

import json
import multiprocessing
import os
import runpy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

CASE = Path(os.environ["CASE"])
SRT, OURS = "sglang.srt", "sglang_hspark"
DRAFT = f"{SRT}.speculative.dspark_components.dspark_draft"
PATIENCE = 20  # seconds
SCORED = 2048  # tokens, among which the top logprobs are drawn

case = SimpleNamespace(
    tokens=None, start=None, steps=0, left_out=0.0, launching=0.0, on_device=False
)


@contextmanager
def left_out() -> Iterator[None]:
    """Takes the block's CPU time off the scheduler's."""
    nested, case.on_device, start = case.on_device, True, time.thread_time()
    yield
    case.on_device = nested
    case.left_out += 0 if nested else time.thread_time() - start


def others() -> list[psutil.Process]:
    """The detokenizer and the HTTP process."""
    if not hasattr(case, "others"):
        http = psutil.Process().parent()
        case.others = [*(p for p in http.children() if "detok" in p.name()), http]
        # As on a server with cores to spare, the scheduler keeps its own, and so its caches.
        own, *rest = psutil.Process().cpu_affinity()
        psutil.Process().cpu_affinity([own])
        for other in (*case.others, http.parent()):
            for thread in other.threads():
                os.sched_setaffinity(thread.id, rest or [own])
    return case.others


def clocks() -> list[float]:
    """CPU seconds, once the others have caught up. A stream that lags would merge its chunks."""
    with left_out():
        idle = 0
        while idle < 2:
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:  # a sleep would give the core away
                pass
            idle = 0 if any(p.status() == psutil.STATUS_RUNNING for p in others()) else idle + 1
        theirs = [time.clock_gettime(~p.pid << 3 | 2) for p in others()]  # clock_getcpuclockid(3)
    return [case.launching, time.process_time() - case.left_out - case.launching, *theirs]


@plugin_hook(
    f"{SRT}.entrypoints.openai.serving_chat.OpenAIServingChat._validate_request", HookType.BEFORE
)
@plugin_hook(
    f"{SRT}.entrypoints.openai.serving_responses.OpenAIServingResponses.create_responses",
    HookType.BEFORE,
)
def choose_parsers(serving: Any, *args: Any, **kwargs: Any) -> None:
    serving.reasoning_parser, serving.tool_call_parser = json.loads(CASE.read_text())["parsers"]


@plugin_hook(f"{OURS}.policy.policy.Policy.admit", HookType.BEFORE)
def read_case(*args: Any) -> None:
    vars(case).update(json.loads(CASE.read_text()))
    case.tokens, case.proposal, case.admitted = torch.tensor(case.tokens), None, time.monotonic()


@plugin_hook(f"{SRT}.models.qwen3.Qwen3ForCausalLM.forward", HookType.REPLACE)
@plugin_hook(f"{SRT}.models.dspark.Qwen3DSparkModel.forward", HookType.REPLACE)
@left_out()
def forward(model: Any, ids: torch.Tensor, positions: Any, batch: Any, *args: Any, **_: Any) -> Any:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    logits = torch.zeros(len(ids), 1)
    if not batch.forward_mode.is_target_verify():
        logits = torch.zeros(batch.batch_size, model.config.vocab_size)
        logits[:, json.loads(CASE.read_text())["tokens"][0]] = 1
    hidden = torch.zeros(len(ids), model.config.hidden_size)
    return LogitsProcessorOutput(next_token_logits=logits, hidden_states=hidden)


@plugin_hook(f"{SRT}.models.dspark.DSparkDraftMixin.compute_base_logits", HookType.REPLACE)
def base_logits(model: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
    return hidden, None


@plugin_hook(f"{DRAFT}.sample_draft_block", HookType.REPLACE)
@left_out()
def draft(base_logits: torch.Tensor, **_: Any) -> Any:
    tokens = torch.zeros(base_logits.shape[:2], dtype=torch.int64)
    return SimpleNamespace(
        draft_tokens=tokens, greedy_mask=tokens[:, 0] == 0, corrected_logits=None
    )


@plugin_hook(f"{SRT}.models.dspark.DSparkDraftMixin.compute_confidence", HookType.REPLACE)
@left_out()
def confidence(model: Any, draft_tokens: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
    return torch.full(draft_tokens.shape, 0.5), None


@plugin_hook(f"{OURS}.policy.policy.Policy.plan", HookType.AROUND)
def plan(original: Callable[..., Any], policy: Any, pool_indices: Any, *args: Any) -> Any:
    """Requests gain a token a step until all have arrived, and then the clocks start."""
    now = clocks()
    if case.start is None and len(pool_indices) < case.requests:
        time.sleep(0.05)
        if time.monotonic() > case.admitted + PATIENCE:
            raise RuntimeError(
                f"Only {len(pool_indices)} of {case.requests} requests have arrived."
            )
    elif case.start is None:
        case.start, case.steps = now, 0
    case.width = 1 if case.start is None else case.gain
    planned = original(policy, pool_indices, *args)
    return planned._replace(tier=len(pool_indices) * case.width, drafts=True)


@plugin_hook(f"{OURS}.policy.policy.Policy.propose", HookType.AROUND)
def propose(
    original: Callable[..., Any], policy: Any, pool_indices: torch.Tensor, *args: Any
) -> Any:
    """The policy proposes once for a batch, and its chains are then overwritten at every step."""
    if case.proposal is None or len(case.proposal.pool_indices) != len(pool_indices):
        case.proposal = original(policy, pool_indices, *args)
    _, chains, grants = proposal = case.proposal._replace(pool_indices=pool_indices)
    case.written = (policy.history.length - policy.history.prompt)[pool_indices].long()
    ahead = case.written[:, None] + torch.arange(chains.tokens.shape[1])
    chains.tokens.copy_(case.tokens[ahead.clamp(max=len(case.tokens) - 1)])
    grants.granted.copy_((len(case.tokens) - case.written - 1).clamp(0, case.width - 1))
    grants.start.copy_((grants.granted + 1).cumsum(0) - grants.granted - 1)
    case.steps += int((grants.granted + 1).sum()) / (case.requests * case.gain)
    return proposal


@plugin_hook(f"{OURS}.stages.eager.EagerStages.sample", HookType.REPLACE)
def sample(stages: Any, logits: torch.Tensor, sampling: Any) -> None:
    adjusters, observer = sampling.adjusters, sampling.observer
    rows = stages.buffers.rows(len(logits))
    for adjust in adjusters:
        adjust(logits, rows)
    with left_out():
        at = (case.written[rows.request] + rows.offset).clamp(max=len(case.tokens) - 1)
        stages.buffers.target_tokens[: len(at)] = case.tokens[at]
        if observer:
            observer(torch.randn(len(at), SCORED), rows, case.tokens[at] % SCORED)


@plugin_hook(f"{SRT}.constrained.base_grammar_backend.GrammarMask.apply", HookType.REPLACE)
@plugin_hook(f"{OURS}.policy.policy.learn", HookType.REPLACE)
def skip(*args: Any) -> None:
    """Device work whose result nothing here needs."""


@plugin_hook(f"{OURS}.stages.eager.EagerStages.select", HookType.AROUND)
@plugin_hook(f"{OURS}.stages.eager.EagerStages.commit", HookType.AROUND)
@plugin_hook(f"{OURS}.drafters.dspark.DSparkDrafter.update", HookType.AROUND)
@left_out()
def in_a_graph(original: Callable[..., Any], *args: Any) -> Any:
    return original(*args)


@plugin_hook(f"{SRT}.managers.scheduler.Scheduler.run_batch", HookType.AROUND)
def launch(original: Callable[..., Any], *args: Any) -> Any:
    start = time.thread_time() - case.left_out
    result = original(*args)
    case.launching += time.thread_time() - case.left_out - start
    return result


@plugin_hook(f"{SRT}.managers.scheduler.Scheduler.process_batch_result", HookType.AFTER)
def report(_: Any, scheduler: Any, batch: Any, result: Any) -> None:
    if case.start is not None and all(req.finished() for req in scheduler.running_batch.reqs):
        spent = zip(case.start, clocks(), strict=True)
        ms = [1e3 * (end - start) / case.steps for start, end in spent]
        CASE.with_suffix(".part").write_text(json.dumps(ms))
        CASE.with_suffix(".part").rename(CASE.with_suffix(".ms"))
        case.start = None


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # so that the children need not import SGLang again
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
