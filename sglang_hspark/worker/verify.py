"""The target's forward pass over the packed rows of a tier.

Stock DSpark spreads the results out again, to batch x width x vocabulary. Ours stay packed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.speculative.dspark.dspark_verify_window import BuildRaggedVerifyWindow
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.dspark_components.dspark_draft import DraftProposal
from sglang.srt.speculative.dspark_components.dspark_planner import (
    VerifyWindow,
    alloc_verify_window,
)
from sglang.srt.speculative.dspark_components.dspark_verify import TargetVerifyExecutor
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask
from torch import Tensor

from sglang_hspark.policy.policy import Proposal


class Verified(NamedTuple):
    output: LogitsProcessorOutput  # next_token_logits is float32 [tier, vocab]
    lengths: Tensor  # int32 [batch]; each request's rows
    request: Tensor  # int64 [tier]; whose row it is. Padding counts as request 0's anchor
    offset: Tensor  # int64 [tier]; chain tokens that the row has seen


class Verifier(TargetVerifyExecutor):
    def __init__(self, target_worker: Any, kv_injector: Any, tp_sync: Any, width: int) -> None:
        super().__init__(
            target_worker=target_worker,
            gamma=width - 1,
            verify_num_draft_tokens=width,
            model_runner=target_worker.model_runner,
            kv_injector=kv_injector,
            tp_sync=tp_sync,
        )
        self._offsets = torch.arange(width, device=target_worker.device)

    def window(self, batch: ScheduleBatch) -> VerifyWindow:
        """The positions and KV slots that the widest chain would take; the drafter's come first."""
        known = batch.seq_lens_cpu
        return alloc_verify_window(
            batch=batch,
            bs=len(batch.seq_lens),
            device=batch.device,
            verify_num_draft_tokens=self.verify_num_draft_tokens,
            block_pos_offsets=self._offsets,
            model_runner=self.model_runner,
            seq_lens_cpu=batch.spec_info.nxt_kv_lens_cpu if known is None else known,
        )

    def run(
        self,
        batch: ScheduleBatch,
        window: VerifyWindow,
        draft: DraftProposal,
        proposal: Proposal,
        tier: int,
        grammar_barrier: Callable[[], None] | None,
    ) -> Verified:
        width, anchors = self.verify_num_draft_tokens, draft.draft_block_ids[:, :1]
        layout = RaggedVerifyLayout.from_verify_lens_device(
            verify_lens=proposal.slots.granted + 1, graph_num_tokens=tier
        )
        packed = BuildRaggedVerifyWindow.execute(
            batch=batch,
            layout=layout,
            draft_block_ids=anchors.expand(-1, width - 1),  # read at the chains' stride
            draft_tokens=proposal.chains.tokens,
            bs=len(anchors),
            device=batch.device,
            verify_num_draft_tokens=width,
            model_runner=self.model_runner,
        )
        if batch.has_grammar:  # starts its copy to the host ahead of the forward pass
            granted = self._offsets[:-1] < proposal.slots.granted[:, None]
            chains = torch.cat([anchors, proposal.chains.tokens * granted], dim=1)
            tree = GrammarTree.from_linear_chain(chains)
        output = self._run_ragged(
            batch=batch,
            layout=layout,
            ragged_window=packed,
            sampling_info=batch.sampling_info,
            kv_loc_plan=window.kv_loc_plan,
        ).logits_output

        # The drafter gets every row's hidden state. Those of rejected rows land past the
        # request's end, where the next step writes before anything reads.
        self.kv_injector.inject_target_hidden(
            target_hidden=output.hidden_states,
            cache_loc=self.kv_injector.ids_for(window.kv_loc_plan, cols=packed.window_index),
            positions=packed.positions,
        )
        output.hidden_states = None

        # Attention may leave padding rows unwritten, and the samplers must see no NaN.
        output.next_token_logits.masked_fill_(packed.window_index[:, None] < 0, 0.0)
        index = packed.window_index.clamp(min=0)
        if batch.has_grammar:
            mask = build_grammar_vocab_mask(
                reqs=batch.reqs,
                tree=tree,
                sampling_info=batch.sampling_info,
                device=index.device,
                barrier=grammar_barrier,
            )
            if mask is not None:
                mask._replace(vocab_mask=mask.vocab_mask[index]).apply(output.next_token_logits)
        return Verified(output, layout.verify_lens, index // width, index % width)
