"""Checks that each row of a verify pass reads what it should, and nothing else.

No threshold on logits can tell: in 16 bits, rounding moves them as far as a stale slot does. So a
pass is repeated at the same shapes, with something changed that some rows must not see. Their
attention must then give exactly the same numbers.

Their logits need not. An MoE's batches or an FP8 scale let one row change another's rounding, and
some kernels add in no fixed order. So we compare an attention layer's output only for rows whose
inputs to it are exactly the same. Up to the first layer, nothing can make them differ.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from sglang_hspark.worker.self_check.scene import CROSSING_ROW, Span
from sglang_hspark.worker.self_check.slots import BorrowedSlots
from sglang_hspark.worker.self_check.taps import TAPPED, same_rows
from sglang_hspark.worker.self_check.trial import Chain, StepFault, Trial


class AttentionFault(StepFault):
    """Another attention backend may not have it."""


class AttentionCheck:
    """Of the step that verifies `chains`."""

    def __init__(
        self,
        run: Callable[[Sequence[Chain]], Trial],
        chains: Sequence[Chain],
        slots: BorrowedSlots,
    ) -> None:
        self._run, self._chains, self._slots = run, chains, slots
        self.usual = run(chains)

    def run(self, layers_by_span: dict[Span, list[int]], top_k: int | None = None) -> None:
        """Sparse attention sees only the `top_k` tokens of its choice."""
        longest = max(context + len(tokens) for context, tokens in self._chains)
        for request in range(len(self._chains)):
            self._check_other_slots(request)
        swapped = self._run(_with_ends_swapped(self._chains))
        every_row = range(swapped.rows[-1].stop)
        self._expect_same(swapped, swapped.taps, every_row, "later tokens, or another request's")
        for span, layers in layers_by_span.items():
            self._check_past_span(span, layers[:TAPPED])
            if top_k and longest > top_k:
                continue
            self._check_seen(span, layers, [span.first_seen(own.context) for own in self._chains])
            self._check_seen(span, layers, [own.context - 1 for own in self._chains])

    def _poisoned(self, layers: Iterable[int], slots: Sequence[int]) -> Trial:
        with self._slots.poisoned(layers, slots):
            return self._run(self._chains)

    def _check_other_slots(self, request: int) -> None:
        """All but its context: other requests' slots, its rejected drafts', and those that this
        step must write before it reads them."""
        others = [
            slot
            for at, slots in enumerate(self._slots.of_request)
            for slot in slots[self._chains[at].context if at == request else 0 :]
        ]
        trial, rows = self._poisoned(self.usual.taps, others), self.usual.rows[request]
        self._expect_same(trial, trial.taps, rows, "a stale KV slot, or another request's")

    def _check_past_span(self, span: Span, layers: list[int]) -> None:
        """The part of the last request's context that a row's window or chunk has left behind."""
        context, rows = self._chains[-1].context, self.usual.rows[-1]
        unseen = f"tokens before its {'attention chunk' if span.chunk else 'sliding window'}"
        for first in (min(CROSSING_ROW, len(rows) - 1), len(rows) - 1):
            if passed := self._slots.of_request[-1][:context][: span.first_seen(context + first)]:
                self._expect_same(self._poisoned(layers, passed), layers, rows[first:], unseen)

    def _check_seen(self, span: Span, layers: list[int], positions: list[int]) -> None:
        """Poisons one position of each request's context. Every row that sees it must change."""
        seen = [
            (row, position, slots[position])
            for rows, position, slots, (context, _) in zip(
                self.usual.rows, positions, self._slots.of_request, self._chains, strict=True
            )
            for own, row in enumerate(rows, start=context)
            if span.first_seen(own) <= position < context
        ]
        trial, usual = self._poisoned(layers, [*{slot for *_, slot in seen}]), self.usual
        outputs = ((trial.taps[at].output, usual.taps[at].output) for at in usual.taps)
        same = [same_rows(*pair) for pair in [(trial.logits, usual.logits), *outputs]]
        for row, position, _ in seen:
            if all(each[row] for each in same):
                raise AttentionFault(f"row {row} does not see the token at position {position}")

    def _expect_same(
        self, trial: Trial, layers: Iterable[int], rows: Iterable[int], unseen: str
    ) -> None:
        watched = set(rows)
        for layer in layers:
            tap, usual = trial.taps[layer], self.usual.taps[layer]
            inputs = map(same_rows, tap.inputs, usual.inputs)
            same_inputs = list(map(all, zip(*inputs, strict=True)))
            same_output = same_rows(tap.output, usual.output)
            for own in trial.rows:  # a row also takes in the keys and values of those before it
                for row in takewhile(same_inputs.__getitem__, own):
                    if row in watched and not same_output[row]:
                        raise AttentionFault(f"in layer {layer}, row {row} sees {unseen}")


def _with_ends_swapped(chains: Sequence[Chain]) -> list[Chain]:
    """The second halves' tokens, moved along by one row. The batch holds the same tokens, so a
    scale that is taken over all its rows stays the same."""
    kept = [(len(chain.tokens) + 1) // 2 for chain in chains]
    ends = [token for chain, n in zip(chains, kept, strict=True) for token in chain.tokens[n:]]
    moved = iter(ends[1:] + ends[:1])
    return [
        Chain(context, tokens[:n] + [next(moved) for _ in tokens[n:]])
        for (context, tokens), n in zip(chains, kept, strict=True)
    ]
