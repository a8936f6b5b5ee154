"""`sglang.launch_server` for gpu_traces.py. The models run, and their tokens are then overwritten
on the device with those of the traces in the files TRACES. A request's id starts with the number of
its trace."""

import os
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from dummy_qwen import DUMMY_WEIGHTS, draw_weights
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from sglang_hspark.replay.files import read_traces

DSPARK = "sglang.srt.speculative.dspark_components.dspark_worker_v2.DSparkWorkerV2"
STAGES = "sglang_hspark.worker.stages.Stages"
MOST_REQUESTS = 1024


class Script:
    """All outputs, end to end, with the block that was drafted for each token."""

    def __init__(self, device: torch.device) -> None:
        paths = os.environ["TRACES"].split(os.pathsep)
        traces = [trace for path in paths for trace in read_traces(Path(path))]
        self.tokens, self.blocks, self.confidences = (
            torch.cat([torch.tensor(getattr(trace, field)) for trace in traces]).to(device)
            for field in ("output_ids", "draft_ids", "draft_confidence")
        )
        self.firsts = torch.tensor([0, *(len(t.output_ids) for t in traces)]).cumsum(0).tolist()
        # From a position to the place of the token after it: by pool row, and in the batch.
        self.shift, self.batch_shift = torch.zeros(2, MOST_REQUESTS).long().to(device)

    def place(self, shift: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return (shift + position).clamp_(max=len(self.tokens) - 1)


script = cache(Script)


@plugin_hook(f"{DSPARK}._forward_prefill", HookType.AFTER)
def first_tokens(result: Any, worker: Any, batch: Any, *args: Any) -> None:
    own = script(result.next_token_ids.device)
    for at, req in enumerate(batch.reqs):
        number = req.rid.partition("-")[0]
        first = own.firsts[int(number)] if number.isdecimal() and "-" in req.rid else 0
        own.shift[req.kv.req_pool_idx].fill_(first + 1 - len(req.origin_input_ids))
        for tokens in (result.next_token_ids, result.next_draft_input.bonus_tokens):
            tokens[at].copy_(own.tokens[first])


@plugin_hook(f"{STAGES}.select", HookType.BEFORE)
def drafts(stages: Any, places: Any, block: Any, *args: Any) -> None:
    own = script(places.row.device)
    shift = own.batch_shift[: len(places.row)].copy_(own.shift[places.row])
    if block.tokens.is_set_to(stages.no_block(len(shift)).tokens):  # DSpark did not run
        return
    at = own.place(shift, places.before)
    block.tokens.copy_(own.blocks[at])
    block.confidence.copy_(own.confidences[at])


@plugin_hook(f"{STAGES}.judge", HookType.AROUND)
def verdicts(original: Callable[..., None], stages: Any, logits: torch.Tensor, *args: Any) -> None:
    original(stages, logits, *args)
    own, rows = script(logits.device), stages.rows(len(logits))
    at = own.place(own.batch_shift[rows.request], rows.position)
    stages.verdicts[: len(logits)] = own.tokens[at]


plugin_hook(DUMMY_WEIGHTS, HookType.REPLACE)(draw_weights)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
