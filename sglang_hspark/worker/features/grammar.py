"""Grammars: the one feature for which the host reads a step's chains."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.utils.common import async_d2h
from torch import Tensor

from hspark_kernels.allocate import Grants
from hspark_kernels.pack import Rows


class Grammars:
    """Made before the forward pass is launched, so that the chains reach the host during it."""

    def __init__(
        self,
        batch: ScheduleBatch,
        chains: Tensor,
        grants: Grants,
        barrier: Callable[[], None] | None,
    ) -> None:
        self._batch, self._barrier = batch, barrier
        self._start = (grants.granted + 1).cumsum(0) - grants.granted - 1  # in the mask
        self._chains, self._granted = async_d2h(chains), async_d2h(grants.granted)
        self._arrived = torch.get_device_module(chains.device).Event()
        self._arrived.record()

    @cached_property
    def _mask(self) -> GrammarMask | None:
        """A row for each row of the tier that holds a token, in the same order."""
        if self._barrier is not None:
            self._barrier()  # the grammars take in the last step's tokens
        self._arrived.synchronize()
        reqs, info, granted = self._batch.reqs, self._batch.sampling_info, self._granted.tolist()
        grammar = next((req.grammar for req in reqs if req.grammar is not None), None)
        if grammar is None:
            return None
        mask = grammar.allocate_vocab_mask(info.vocab_size, sum(granted) + len(granted), "cpu")
        own_rows = mask.split([count + 1 for count in granted])
        for req, chain, own in zip(reqs, self._chains, own_rows, strict=True):
            if req.grammar is not None:
                fill_masks(req.grammar, chain[: len(own) - 1].tolist(), own)
        info.grammar_mask = None  # that of a prefill
        return GrammarMask(grammar, mask.to(self._start.device, non_blocking=True))

    def __call__(self, logits: Tensor, rows: Rows) -> None:
        if self._mask is not None:
            own = self._mask.vocab_mask[self._start[rows.request] + rows.offset]
            self._mask._replace(vocab_mask=own).apply(logits)


def fill_masks(grammar: Any, drafts: list[int], masks: Tensor) -> None:
    """Row i of `masks` gets the tokens that may follow the first i `drafts`, and the grammar is
    left as it was. No row past a draft that it forbids is ever read, so those stay open."""
    past_thinking = getattr(grammar, "tokens_after_end", -1) >= 0
    if (
        matcher := getattr(grammar.grammar if past_thinking else grammar, "matcher", None)
    ) is not None:
        # XGrammar walks a tree by itself, in half the time. A chain is one with no siblings.
        text = torch.tensor([0, *drafts])
        children = torch.tensor([*range(1, len(text)), -1])
        if not matcher.is_terminated():
            matcher.traverse_draft_tree(children, torch.full_like(text, -1), text, masks)
        return
    rows, walked, outlines = masks.numpy(), 0, masks.dtype == torch.bool
    grammar = _fork(grammar) if outlines else grammar
    while not grammar.is_terminated():
        grammar.fill_vocab_mask(masks, walked)
        if walked == len(drafts) or not _allows(rows, walked, drafts[walked]):
            break
        grammar.accept_token(drafts[walked])
        walked += 1
    if walked and not outlines:
        grammar.rollback(walked)


def _fork(grammar: Any) -> Any:
    """Outlines cannot roll back, and its copies start afresh. Reasoning wraps a grammar."""
    fork = grammar.copy()
    getattr(fork, "grammar", fork).state = getattr(grammar, "grammar", grammar).state
    return fork


def _allows(masks: Any, row: int, token: int) -> bool:
    """A mask has a bit for each allowed token, or under Outlines a flag for each forbidden one."""
    if masks.itemsize == 1:
        return not masks.item(row, token)
    return 0 <= token >> 5 < masks.shape[1] and masks.item(row, token >> 5) >> (token & 31) & 1
