"""Grammars: the one feature for which the host reads a step's chains."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask
from torch import Tensor

from hspark_kernels.pack import Rows


class Grammars:
    """Made before the forward pass is launched, so that the chains reach the host during it."""

    def __init__(
        self,
        batch: ScheduleBatch,
        chains: Tensor,
        granted: Tensor,
        barrier: Callable[[], None] | None,
    ) -> None:
        offset = torch.arange(chains.shape[1], device=chains.device)
        anchors = batch.spec_info.bonus_tokens[:, None]
        text = torch.cat([anchors, chains * (offset < granted[:, None])], dim=1)
        self._batch, self._barrier, self._text = batch, barrier, text
        self._tree = GrammarTree.from_linear_chain(text)

    @cached_property
    def _mask(self) -> Any:
        return build_grammar_vocab_mask(
            reqs=self._batch.reqs,
            tree=self._tree,
            sampling_info=self._batch.sampling_info,
            device=self._text.device,
            barrier=self._barrier,
        )

    def __call__(self, logits: Tensor, rows: Rows) -> None:
        if self._mask is not None:
            own = self._mask.vocab_mask[rows.request * self._text.shape[1] + rows.offset]
            self._mask._replace(vocab_mask=own).apply(logits)
