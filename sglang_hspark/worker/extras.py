"""What a batch's requests ask for beyond a temperature and filters. Most batches ask for none of
it, and then none of this touches the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch

from hspark_kernels.accept import Gains
from hspark_kernels.common import History
from hspark_kernels.pack import Places, Rows
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.worker.grammar import Grammars
from sglang_hspark.worker.logprobs import Logprobs
from sglang_hspark.worker.penalties import Penalties
from sglang_hspark.worker.sampling import seeded_verdicts
from sglang_hspark.worker.stages import Adjuster
from sglang_hspark.worker.undrafted import Anchors


class Extras:
    """Made before the target's pass is launched."""

    def __init__(
        self,
        batch: ScheduleBatch,
        places: Places,
        proposal: Proposal,
        grammar_barrier: Callable[[], None] | None,
    ) -> None:
        self._batch, self._places, self._info = batch, places, batch.sampling_info
        self._chains, self._slots = proposal.chains.tokens, proposal.slots
        self._adjusters: list[Adjuster] = []
        if batch.has_grammar:
            self._adjusters.append(Grammars(batch, self._chains, self._slots, grammar_barrier))

    def judging(
        self, runner: Any, history: History, span: int, output: Any, rows: Rows
    ) -> tuple[Any, ...]:
        """The adjusters, the observer and the seeded draw of `Stages.judge`."""
        batch, info, adjusters, start = self._batch, self._info, self._adjusters, self._slots.start
        if info.acc_additive_penalties is not None:
            adjusters.append(Penalties(batch, self._chains, history, span))
        if info.logit_bias is not None:
            adjusters.append(lambda logits, rows: logits.add_(info.logit_bias[rows.request]))
        if info.has_custom_logit_processor or info.sampling_mask_batch_indices is not None:
            self._anchors = Anchors(output.next_token_logits, rows, start, adjusters)
        if info.has_custom_logit_processor:
            adjusters.append(self._anchors.process(batch, self._places))
        observer = seeded = None
        if batch.return_logprob:
            self._logprobs = Logprobs(batch, start, self._chains.shape[1] + 1)
            observer = self._logprobs.note
        if info.sampling_seed is not None and not info.is_all_greedy:
            seeded = partial(seeded_verdicts, runner.sampler, info)
        return adjusters, observer, seeded

    def attach(self, output: Any, gains: Gains) -> None:
        if self._batch.return_logprob:
            self._logprobs.attach(output)
        if self._info.sampling_mask_batch_indices is not None:
            output.sampling_mask_output = self._anchors.masks(self._info, gains)
