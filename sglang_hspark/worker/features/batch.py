"""What a batch's requests ask for beyond a temperature and filters. Most batches ask for none of
it, and then none of this touches the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch import Tensor

from hspark_kernels.accept import AcceptResult
from hspark_kernels.common import History
from hspark_kernels.pack import BatchPositions, Rows
from sglang_hspark.drafters.interface import Draft
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.stages.interface import Adjuster, Sampling
from sglang_hspark.stages.sampling import Mode, SamplingParams, sample_seeded
from sglang_hspark.worker.features.grammar import Grammars
from sglang_hspark.worker.features.logprobs import Logprobs
from sglang_hspark.worker.features.penalties import Penalties
from sglang_hspark.worker.features.undrafted import Anchors


class BatchFeatures:
    """Made before the target's pass is launched."""

    def __init__(
        self,
        batch: ScheduleBatch,
        positions: BatchPositions,
        proposal: Proposal,
        grammar_barrier: Callable[[], None] | None,
    ) -> None:
        self._batch, self._positions, self._info = batch, positions, batch.sampling_info
        self._chains, self._grants = proposal.chains.tokens, proposal.grants
        self._adjusters: list[Adjuster] = []
        if batch.has_grammar:
            self._adjusters.append(Grammars(batch, self._chains, self._grants, grammar_barrier))

    def sampling(
        self, sampler: Any, draft: Draft, logits: Tensor, rows: Rows, history: History, span: int
    ) -> Sampling:
        """For the target's `logits`. `sampler` is SGLang's, and `span` is the plan's."""
        batch, info, adjusters, start = self._batch, self._info, self._adjusters, self._grants.start
        if info.acc_additive_penalties is not None:
            adjusters.append(Penalties(batch, self._chains, history, span))
        if info.logit_bias is not None:
            adjusters.append(lambda logits, rows: logits.add_(info.logit_bias[rows.request]))
        if info.has_custom_logit_processor or info.sampling_mask_batch_indices is not None:
            self._anchors = Anchors(logits, rows, start, adjusters)
        if info.has_custom_logit_processor:
            adjusters.append(self._anchors.process(batch, self._positions))
        sampling = Sampling(Mode.of(info), SamplingParams.of(info), draft.logits, adjusters)
        if batch.return_logprob:
            self._logprobs = Logprobs(batch, start, self._chains.shape[1] + 1)
            sampling = sampling._replace(observer=self._logprobs.note)
        if info.sampling_seed is not None and not info.is_all_greedy:
            sampling = sampling._replace(seeded=partial(sample_seeded, sampler, info))
        return sampling

    def attach(self, output: Any, acceptance: AcceptResult) -> None:
        """Adds to SGLang's `output` of the pass what the requests asked to get back."""
        if self._batch.return_logprob:
            self._logprobs.attach(output)
        if self._info.sampling_mask_batch_indices is not None:
            output.sampling_mask_output = self._anchors.masks(self._info, acceptance)
