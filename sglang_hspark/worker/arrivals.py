"""Tokens that reach a running request from outside our decode step, and so must be told to the
policy: those of a mixed chunk, and those of a prefill on another server."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sglang.srt.managers.auxiliary_output import CommittedTokens
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from torch import Tensor

from sglang_hspark.policy.policy import Policy
from sglang_hspark.worker import policies, reserve
from sglang_hspark.worker.features.undrafted import is_undrafted
from sglang_hspark.worker.metrics.report import note_undrafted


def can_mix(req: Req) -> bool:
    """SGLang samples a mixed chunk by the output that the host knows, which lacks the step in
    flight. That is right only for a request whose next token is chosen without it."""
    own = req.sampling_params
    penalised = own.frequency_penalty or own.presence_penalty or own.repetition_penalty != 1
    banned = len(req.output_ids) < own.min_new_tokens
    return not (penalised or banned or req.grammar is not None or is_undrafted(req))


class _MixedReport(NamedTuple):
    """Counts the tokens once their places in the outputs are known."""

    running: int

    def copy_to_host(self, copy_tensor: Callable[[Tensor], Tensor]) -> "_MixedReport":
        return self

    def consume(self, batch: ScheduleBatch, commits: Sequence[CommittedTokens | None]) -> None:
        for req, commit in zip(batch.reqs[-self.running :], commits[-self.running :], strict=True):
            if commit is not None:
                note_undrafted(req, commit.output_index)


def follow_mixed(policy: Policy, batch: ScheduleBatch, result: GenerationBatchResult) -> None:
    """The last of the prefill's requests were already running, and have one more token each."""
    reqs = batch.decoding_reqs
    on_device, tokens = batch.req_pool_indices[-len(reqs) :], result.next_token_ids[-len(reqs) :]
    policy.append([req.kv.req_pool_idx for req in reqs], on_device, tokens)
    reserve.take_widths(reqs)
    result.logits_output.auxiliary_device_output = _MixedReport(len(reqs))


def note_handed_over(req: Any) -> None:
    """Its KV has come from a prefill server, or back from the host after a retraction."""
    req.hspark_handed_over = True
    if len(req.output_ids) == 1:
        note_undrafted(req, 0)


def admit_handed_over(policy: Policy, batch: ScheduleBatch) -> None:
    """Only at their first step: until then, one in flight may still write at their pool indices."""
    for at, req in enumerate(batch.reqs):
        if vars(req).pop("hspark_handed_over", False):
            tokens = (req.origin_input_ids + req.output_ids)[:-1]
            policies.admit(policy, req, tokens, batch.spec_info.bonus_tokens[at])
