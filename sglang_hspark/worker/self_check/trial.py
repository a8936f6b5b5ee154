"""Runs one decode step for the self-check, and checks all of it that is integers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hspark_kernels.common import NO_TOKEN
from hspark_kernels.pack import BatchPositions, pack
from sglang_hspark.drafters.interface import Draft
from sglang_hspark.stages.interface import Outcome, Sampling, Selection, Stages
from sglang_hspark.worker.dummy_batch import dummy_batch
from sglang_hspark.worker.self_check.slots import BorrowedSlots
from sglang_hspark.worker.self_check.taps import Pass, Tap, Taps, same_rows
from sglang_hspark.worker.step import Decoder

PERIOD = 5  # of a dummy request's history, so that the lookup has something to copy
KEPT_LOGITS = 1024  # of a row: enough to tell whether it changed


class StepFault(Exception):
    """Its message says what the step got wrong."""


class Chain(NamedTuple):
    context: int
    tokens: list[int]  # a token a row: the anchor, then the drafts


class Trial(NamedTuple):
    """What came of a step."""

    rows: list[range]  # of each request, in the tier
    target_tokens: list[list[int]]  # of each request: the target's token at each of its rows
    accept_lengths: list[int]
    taps: dict[int, Tap]
    logits: Tensor


class _Dictated(Stages):
    """The decoder's stages, whose selected chains are then overwritten with given ones."""

    def __init__(self, decoder: Decoder, chains: Sequence[Chain] | None, width: int) -> None:
        """With no `chains`, the selected ones stay. `width` is the plan's."""
        self._width, self._on_device = width, decoder.policy.width
        self._stages, self._buffers, self._chains = decoder.stages, decoder.buffers, chains
        self.drafts: list[list[int]] = []  # that were verified

    def select(self, positions: BatchPositions, draft: Draft, span: int, tier: int) -> Selection:
        selection = self._stages.select(positions, draft, span, tier)
        tokens, grants = selection.proposal.chains.tokens, selection.proposal.grants
        if self._chains is not None:  # in place, as the commit graph reads them by address
            tokens.fill_(NO_TOKEN.value)
            for own, chain in zip(tokens, self._chains, strict=True):
                own[: len(chain.tokens) - 1] = own.new_tensor(chain.tokens[1:])
            rows, buffers = _rows_of(self._chains, self._width), self._buffers
            grants.granted.copy_(torch.tensor([len(own) - 1 for own in rows]))
            grants.start.copy_(torch.tensor([own.start for own in rows]))
            none_sampled = torch.zeros_like(grants.granted)
            out = buffers.rows(tier), buffers.query_offsets
            pack(*out, positions, tokens, none_sampled, grants, self._on_device)
        granted = zip(tokens.tolist(), grants.granted.tolist(), strict=True)
        self.drafts = [own[:count] for own, count in granted]
        return selection

    def sample(self, logits: Tensor, sampling: Sampling) -> None:
        self._stages.sample(logits, sampling)

    def commit(self, selection: Selection) -> Outcome:
        return self._stages.commit(selection)


class Trials:
    def __init__(self, decoder: Decoder, taps: Taps, slots: BorrowedSlots) -> None:
        self._decoder, self._taps, self._slots = decoder, taps, slots

    def run(self, chains: Sequence[Chain], tier: int, drafts: bool, dictated: bool = True) -> Trial:
        """Unless the chains are `dictated`, the policy selects its own, of at most their length."""
        decoder, policy = self._decoder, self._decoder.policy
        pool_indices = range(1, len(chains) + 1)
        anchors = torch.tensor([chain.tokens[0] for chain in chains], device=decoder.device)
        policy.reset()
        for pool_index, chain, anchor in zip(pool_indices, chains, anchors, strict=True):
            ages = range(chain.context, 0, -1)
            history = [(chain.tokens[0] + age % PERIOD) % policy.shape.vocab for age in ages]
            policy.admit(pool_index, history, anchor, policy.shape.context)
        policy.narrow(pool_indices, [len(chain.tokens) for chain in chains])
        plan = policy.plan(pool_indices, tier)
        plan = plan._replace(drafts=plan.drafts * drafts)

        self._slots.clear_states()
        stages = _Dictated(decoder, chains if dictated else None, plan.width)
        batch = dummy_batch(decoder.target.runner, anchors, [chain.context for chain in chains])
        result = replace(decoder, stages=stages).step(plan, batch)
        verified = [
            Chain(chain.context, chain.tokens[:1] + own)
            for chain, own in zip(chains, stages.drafts, strict=True)
        ]
        return self._checked(verified, result, plan.width)

    def _checked(self, chains: Sequence[Chain], result: Any, width: int) -> Trial:
        logits, rows = result.logits_output.next_token_logits, _rows_of(chains, width)
        ran = self._taps.pass_of(len(logits), width)
        self._check_inputs(chains, width, ran)
        target_tokens, real = (
            self._decoder.buffers.target_tokens[: rows[-1].stop],
            logits[: rows[-1].stop],
        )
        likeliest = same_rows(real.gather(1, target_tokens[:, None]), real.amax(1, keepdim=True))
        if not all(likeliest):
            raise StepFault(f"row {likeliest.index(False)} did not get its likeliest token")
        by_request = [target_tokens[own.start : own.stop].tolist() for own in rows]
        accept_lengths = self._check_commit(chains, by_request, result)
        taps = self._taps.read(ran)
        return Trial(rows, by_request, accept_lengths, taps, logits[:, :KEPT_LOGITS].clone())

    def _check_inputs(self, chains: Sequence[Chain], width: int, ran: Pass) -> None:
        """Of the target's pass. Padding must write to slot 0, which no request holds."""
        wanted = [
            (token, position, slots[position])
            for (context, text), slots in zip(chains, self._slots.of_request, strict=True)
            for position, token in enumerate(text + [0] * (width - len(text)), start=context)
        ]
        (tokens, positions, slots), tier = self._taps.given(ran), ran.rows
        _expect("token", "row", tokens[: len(wanted)], [row[0] for row in wanted])
        _expect("position", "row", positions[: len(wanted)], [row[1] for row in wanted])
        _expect("KV slot", "row", slots, [row[2] for row in wanted] + [0] * (tier - len(wanted)))

    def _check_commit(
        self, chains: Sequence[Chain], target_tokens: list[list[int]], result: Any
    ) -> list[int]:
        """Of what goes to the scheduler and to the next step. Returns the accept lengths."""
        outputs = []
        for chain, own in zip(chains, target_tokens, strict=True):
            pairs = zip(chain.tokens[1:], own, strict=False)
            outputs.append(own[: 1 + len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])])
        accept_lengths, after = [len(output) for output in outputs], result.next_draft_input
        lengths = [
            chain.context + count for chain, count in zip(chains, accept_lengths, strict=True)
        ]
        emitted = zip(
            result.next_token_ids.view(len(chains), -1).tolist(), accept_lengths, strict=True
        )
        _expect("accept length", "request", result.accept_lens.tolist(), accept_lengths)
        _expect("output", "request", [tokens[:count] for tokens, count in emitted], outputs)
        _expect("next anchor", "request", after.bonus_tokens.tolist(), [o[-1] for o in outputs])
        _expect("next position", "request", result.new_seq_lens.tolist(), lengths)
        return accept_lengths


def _rows_of(chains: Sequence[Chain], width: int) -> list[range]:
    starts = accumulate((max(len(chain.tokens), width) for chain in chains), initial=0)
    return [range(at, at + len(chain.tokens)) for chain, at in zip(chains, starts, strict=False)]


def _expect(what: str, unit: str, got: Sequence[Any], wanted: Sequence[Any]) -> None:
    for at, (own, right) in enumerate(zip(got, wanted, strict=True)):
        if own != right:
            raise StepFault(f"the {what} of {unit} {at} is {own}, not {right}")
