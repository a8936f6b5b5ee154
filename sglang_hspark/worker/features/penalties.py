"""Penalties and `min_new_tokens`, for each row as if the tokens before it had been emitted.

SGLang's penalizers never see a speculative request's output, so the counts come from the history.
"""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.utils.common import async_h2d
from torch import Tensor

from hspark_kernels.common import History
from hspark_kernels.pack import Rows


def penalties_for(
    counts: Tensor, frequency: Tensor | float, presence: Tensor | float, repetition: Tensor | float
) -> tuple[Tensor, Tensor]:
    """What is added to each token's logit, and what then scales it, given how often each token has
    been emitted."""
    return -(frequency * counts + presence * (counts > 0)), torch.where(counts > 0, repetition, 1.0)


class Penalties:
    def __init__(self, batch: ScheduleBatch, chains: Tensor, history: History, span: int) -> None:
        params = [
            (
                len(req.origin_input_ids),
                req.sampling_params.min_new_tokens,
                req.sampling_params.frequency_penalty,
                req.sampling_params.presence_penalty,
                req.sampling_params.repetition_penalty,
            )
            for req in batch.reqs
        ]
        table = async_h2d(params, dtype=torch.float32, device=chains.device)
        prompt, fewest = table.T[:2, :, None]
        self._chains, self._strengths = chains, table[:, 2:]
        # Having counted nothing, the penalizers hold just min_new_tokens' ban on stop tokens.
        self._bans = batch.sampling_info.acc_additive_penalties

        length = history.length[batch.req_pool_indices, None]
        text = history.tokens[:, :span].index_select(0, batch.req_pool_indices)
        position = torch.arange(text.shape[1], device=chains.device)
        emitted = ((position >= prompt) & (position < length)).float()
        self._counts = torch.zeros_like(self._bans)
        self._counts.scatter_add_(1, text.long().clamp(min=0), emitted)
        self._lacking = fewest - (length - prompt)

    def __call__(self, logits: Tensor, rows: Rows) -> None:
        request, offset = rows.request, rows.offset[:, None]
        seen = torch.arange(self._chains.shape[1], device=logits.device) < offset
        counts = self._counts[request]
        counts.scatter_add_(1, self._chains[request].clamp(min=0), seen.float())
        logits += torch.where(offset < self._lacking[request], self._bans[request], 0.0)
        added, scale = penalties_for(counts, *self._strengths[request].T[..., None])
        logits += added
        torch.where(logits < 0, logits * scale, logits / scale, out=logits)
