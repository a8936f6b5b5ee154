"""Runs one decode step for the self-check, and checks all of it that is integers."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hspark_kernels.common import NO_TOKEN
from hspark_kernels.pack import Places, pack
from sglang_hspark.policy.policy import Proposal
from sglang_hspark.self_check.slots import BorrowedSlots
from sglang_hspark.self_check.taps import Tap, Taps, same_rows
from sglang_hspark.worker.dummy_batch import dummy_batch

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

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
    verdicts: list[list[int]]  # of each request: the target's token at each of its rows
    gained: list[int]
    taps: dict[int, Tap]
    logits: Tensor


class Trials:
    def __init__(self, worker: "HybridSparkWorker", taps: Taps, slots: BorrowedSlots) -> None:
        self._worker, self._taps, self._slots = worker, taps, slots

    def run(self, chains: Sequence[Chain], tier: int, drafts: bool, dictated: bool = True) -> Trial:
        """Unless the chains are `dictated`, the policy selects its own, of at most their length."""
        worker, policy, rows = self._worker, self._worker.policy, range(1, len(chains) + 1)
        anchors = torch.tensor([chain.tokens[0] for chain in chains], device=worker.device)
        policy.reset()
        for row, chain, anchor in zip(rows, chains, anchors, strict=True):
            ages = range(chain.context, 0, -1)
            history = [(chain.tokens[0] + age % PERIOD) % policy.shape.vocab for age in ages]
            policy.admit(row, history, anchor, policy.shape.context)
        policy.narrow(rows, [len(chain.tokens) for chain in chains])
        plan = policy.plan(rows, tier)
        plan = plan._replace(drafts=plan.drafts and drafts)
        verified = list(chains)

        def dictate(places: Places, proposal: Proposal) -> None:
            if dictated:
                self._overwrite(places, proposal, chains, tier)
                return
            selected = proposal.chains.tokens.tolist(), proposal.slots.granted.tolist()
            for at, (tokens, granted) in enumerate(zip(*selected, strict=True)):
                verified[at] = Chain(chains[at].context, chains[at].tokens[:1] + tokens[:granted])

        batch = dummy_batch(worker.model_runner, anchors, [chain.context for chain in chains])
        result = worker.step(plan, batch, dictate=dictate)
        return self._checked(verified, result)

    def _overwrite(
        self, places: Places, proposal: Proposal, chains: Sequence[Chain], tier: int
    ) -> None:
        """In place, as the commit graph reads the proposal by address."""
        tokens, slots, stages = proposal.chains.tokens, proposal.slots, self._worker.stages
        tokens.fill_(NO_TOKEN.value)
        for own, chain in zip(tokens, chains, strict=True):
            own[: len(chain.tokens) - 1] = own.new_tensor(chain.tokens[1:])
        rows = _rows_of(chains)
        slots.granted.copy_(torch.tensor([len(own) - 1 for own in rows]))
        slots.start.copy_(torch.tensor([own.start for own in rows]))
        none_sampled = torch.zeros_like(slots.granted)
        pack(stages.rows(tier), stages.extents, places, tokens, none_sampled, slots)

    def _checked(self, chains: Sequence[Chain], result: Any) -> Trial:
        logits, rows = result.logits_output.next_token_logits, _rows_of(chains)
        self._check_inputs(chains, len(logits))
        verdicts, real = self._worker.stages.verdicts[: rows[-1].stop], logits[: rows[-1].stop]
        likeliest = same_rows(real.gather(1, verdicts[:, None]), real.amax(1, keepdim=True))
        if not all(likeliest):
            raise StepFault(f"row {likeliest.index(False)} did not get its likeliest token")
        by_request = [verdicts[own.start : own.stop].tolist() for own in rows]
        gained = self._check_commit(chains, by_request, result)
        taps = self._taps.read(len(logits))
        return Trial(rows, by_request, gained, taps, logits[:, :KEPT_LOGITS].clone())

    def _check_inputs(self, chains: Sequence[Chain], tier: int) -> None:
        """Of the target's pass. Padding must write to slot 0, which no request holds."""
        wanted = [
            (token, position, slots[position])
            for chain, slots in zip(chains, self._slots.of_request, strict=True)
            for position, token in enumerate(chain.tokens, start=chain.context)
        ]
        tokens, positions, slots = self._taps.given(tier)
        _expect("token", "row", tokens[: len(wanted)], [row[0] for row in wanted])
        _expect("position", "row", positions[: len(wanted)], [row[1] for row in wanted])
        _expect("KV slot", "row", slots, [row[2] for row in wanted] + [0] * (tier - len(wanted)))

    def _check_commit(
        self, chains: Sequence[Chain], verdicts: list[list[int]], result: Any
    ) -> list[int]:
        """Of what goes to the scheduler and to the next step. Returns the tokens gained."""
        outputs = []
        for chain, own in zip(chains, verdicts, strict=True):
            pairs = zip(chain.tokens[1:], own, strict=False)
            outputs.append(own[: 1 + len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])])
        gained, after = [len(output) for output in outputs], result.next_draft_input
        lengths = [chain.context + count for chain, count in zip(chains, gained, strict=True)]
        emitted = zip(result.next_token_ids.view(len(chains), -1).tolist(), gained, strict=True)
        _expect("accept length", "request", result.accept_lens.tolist(), gained)
        _expect("output", "request", [tokens[:count] for tokens, count in emitted], outputs)
        _expect("next anchor", "request", after.bonus_tokens.tolist(), [o[-1] for o in outputs])
        _expect("next position", "request", result.new_seq_lens.tolist(), lengths)
        return gained


def _rows_of(chains: Sequence[Chain]) -> list[range]:
    ends = accumulate(len(chain.tokens) for chain in chains)
    return [range(end - len(chain.tokens), end) for chain, end in zip(chains, ends, strict=True)]


def _expect(what: str, unit: str, got: Sequence[Any], wanted: Sequence[Any]) -> None:
    for at, (own, right) in enumerate(zip(got, wanted, strict=True)):
        if own != right:
            raise StepFault(f"the {what} of {unit} {at} is {own}, not {right}")
