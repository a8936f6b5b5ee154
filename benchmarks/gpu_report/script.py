"""Makes a server write the traces of its job. The models run, and on the device their tokens are
then overwritten with the traces'. A request gives its trace's number in `custom_params`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from benchmarks.gpu_report.gated_server import FOLDER
from sglang_hspark.drafters.interface import Origin
from sglang_hspark.replay.files import read_traces

DSPARK = "sglang.srt.speculative.dspark_components"
PROPOSE = f"{DSPARK}.dspark_draft.DraftBlockProposer.propose"
STAGES = "sglang_hspark.stages.eager.EagerStages"
MOST_REQUESTS = 1024


class Script:
    """All outputs, end to end, with the block that was drafted for each token."""

    def __init__(self, device: str) -> None:
        traces = read_traces(FOLDER / "script.jsonl")
        self.tokens, self.blocks, self.confidences = (
            torch.cat([torch.tensor(getattr(trace, field)) for trace in traces]).to(device)
            for field in ("output_ids", "draft_ids", "draft_confidence")
        )
        self.firsts = torch.tensor([0, *(len(t.output_ids) for t in traces)]).cumsum(0).tolist()
        # From a position to the place of the token after it: by pool index, and in the batch.
        self.shift, self.batch_shift = torch.zeros(2, MOST_REQUESTS).long().to(device)
        # The start-up checks replay the same graphs, and must see the models' own tokens.
        self.is_on = torch.tensor(False).to(device)

    def place(self, shift: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return (shift + position).clamp_(0, len(self.tokens) - 1)

    def write(self, tensor: torch.Tensor, scripted: torch.Tensor) -> None:
        torch.where(self.is_on, scripted.to(tensor.dtype), tensor, out=tensor)


_script = cache(Script)


def start(device: str) -> None:
    _script(device).is_on.fill_(True)


def _first_tokens(result: Any, worker: Any, batch: Any, *args: Any) -> None:
    own = _script(result.next_token_ids.device.type)
    for at, req in enumerate(batch.reqs):
        if (number := (req.sampling_params.custom_params or {}).get("trace")) is not None:
            first = own.firsts[number]
            own.shift[req.kv.req_pool_idx].fill_(first + 1 - len(req.origin_input_ids))
            for tokens in (result.next_token_ids, result.next_draft_input.bonus_tokens):
                tokens[at].copy_(own.tokens[first + len(req.output_ids)])


def _our_drafts(stages: Any, positions: Any, draft: Any, *args: Any) -> None:
    own = _script(positions.pool_indices.device.type)
    shift = own.batch_shift[: len(positions.pool_indices)].copy_(own.shift[positions.pool_indices])
    if draft.origin is Origin.NONE:
        return
    at = own.place(shift, positions.before)
    own.write(draft.tokens, own.blocks[at])
    own.write(draft.confidence, own.confidences[at])


def _our_target_tokens(original: Callable[..., None], stages: Any, logits: Any, *args: Any) -> None:
    original(stages, logits, *args)
    own, rows = _script(logits.device.type), stages.buffers.rows(len(logits))
    at = own.place(own.batch_shift[rows.request], rows.position)
    own.write(stages.buffers.target_tokens[: len(logits)], own.tokens[at])


def _stock_drafts(proposal: Any, proposer: Any, *, batch: Any, **kwargs: Any) -> None:
    own = _script(batch.seq_lens.device.type)
    blocks = own.blocks[own.place(own.shift[batch.req_pool_indices], batch.seq_lens)]
    proposal.draft_block.draft_tokens.copy_(blocks)
    if proposal.verify_ids is not None:
        proposal.verify_ids[:, 1:] = blocks


def _stock_logits(output: Any, processor: Any, *args: Any) -> None:
    """Stock DSPARK accepts inside the target's graph, so we make the trace's token likeliest."""
    batch, logits = args[3], output.next_token_logits
    if batch.forward_mode.is_target_verify():
        own, positions = _script(logits.device.type), batch.positions.view(batch.batch_size, -1)
        at = own.place(own.shift[batch.req_pool_indices, None], positions)
        logits.scatter_(1, own.tokens[at.view(-1, 1)], 1e4)


def install(ours: bool) -> None:
    plugin_hook(f"{DSPARK}.dspark_worker_v2.DSparkWorkerV2._forward_prefill")(_first_tokens)
    if ours:
        plugin_hook(f"{STAGES}.select", HookType.BEFORE)(_our_drafts)
        plugin_hook(f"{STAGES}.sample", HookType.AROUND)(_our_target_tokens)
    else:
        plugin_hook(PROPOSE)(_stock_drafts)
        plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor.forward")(_stock_logits)
