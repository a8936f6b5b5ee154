"""A step's counts. They ride to the host with its tokens, so nothing waits for them, and on to
the client as customised info: on the last token of each step, with None on the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.auxiliary_output import CommittedTokens
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from sglang_hspark.counts import Counts
from sglang_hspark.options import COUNTS_KEY
from sglang_hspark.policy.policy import Plan, Proposal
from sglang_hspark.worker.metrics.meter import Meter
from sglang_hspark.worker.reserve import note_copied

_COPIED = Counts._fields.index("accepted_copy")
_ONE_CHAIN = [(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)]


def _note(req: Req, first: int, tokens: int, counts: Sequence[float]) -> None:
    req.customized_info = req.customized_info or {}
    notes: list[Any] = req.customized_info.setdefault(COUNTS_KEY, [])
    notes[first:] = [*[None] * (tokens - 1), counts]


def note_undrafted(req: Req, at: int) -> None:
    """The output's token `at` came from a prefill."""
    _note(req, at, 1, tuple(Counts(target=1)))


class StepReport(NamedTuple):
    lengths: Tensor  # [4, batch]: the graft, the tokens drafted and verified, and the accept length
    plan: Plan
    meter: Meter

    @classmethod
    def of(
        cls, plan: Plan, proposal: Proposal, acceptance: AcceptResult, meter: Meter
    ) -> "StepReport":
        _, chains, grants = proposal
        drafted = (chains.survival > 0).sum(-1, dtype=torch.int32)
        return cls(
            torch.stack([chains.graft, drafted, grants.granted, acceptance.length]), plan, meter
        )

    def copy_to_host(self, copy_tensor: Callable[[Tensor], Tensor]) -> "StepReport":
        return self._replace(lengths=copy_tensor(self.lengths))

    def consume(self, batch: ScheduleBatch, commits: Sequence[CommittedTokens | None]) -> None:
        """Under overlap scheduling a request runs a step past its end, which commits nothing."""
        step = []
        for req, commit, *lengths in zip(batch.reqs, commits, *self.lengths.tolist(), strict=True):
            if commit is not None and (emitted := len(commit.token_ids)):
                step.append(self._counts(emitted, *lengths))
                _note(req, commit.output_index, emitted, step[-1])
                note_copied(req, step[-1][_COPIED])
        self.meter.add(Counts().plus(step))

    def _counts(
        self, emitted: int, graft: int, drafted: int, verified: int, accept_length: int
    ) -> tuple[float, ...]:
        """As a plain tuple, which is quicker to make and to send."""
        accepted, split = min(accept_length - 1, emitted), list[int]()
        for length in (drafted, verified, accepted):
            split += min(length, graft), max(length - graft, 0)
        chain = _ONE_CHAIN[(split[0] > 0) + 2 * (split[1] > 0)]
        return *split, emitted - accepted, *chain, self.plan.price, self.plan.tier
