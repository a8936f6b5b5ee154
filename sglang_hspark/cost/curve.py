"""The step-cost curve, and its file format."""

import json
import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

VERSION = 3
OWN_CONTEXT_VERSION = 3  # earlier curves charge every row for the batch's mean context

RATES = (  # the fields that every curve has, in milliseconds a unit
    *("base_ms", "per_request_ms", "after_prefill_ms"),
    *("per_context_token_ms", "per_row_context_token_ms"),
)
WINDOW_RATES = "per_token_ms", "per_row_token_ms"
FAR = 2**32  # rows or requests, more than any step has

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Unique = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Floats = NDArray[np.float64]


class Load(NamedTuple):
    """What a step's time depends on. The fields may be arrays, for several steps."""

    tier: Any
    requests: Any
    context: Any  # tokens that the requests hold between them
    drafts: Any = True  # or the share of the drafter's passes that run
    filled: Any = math.inf  # rows that hold a token, if not all. Others read and wake nothing
    after_prefill: Any = False  # a prefill ran between the last step and this one
    # The defaults of the rest are right where all the requests have the same context.
    skew: Any = 1.0  # the mean context of a filled row, over that of a request
    windowed: Any = math.inf  # the part of `context` that lies within the sliding window
    row_windowed: Any = math.inf  # the mean of that part, over the filled rows

    def within(self, window: int) -> tuple[Any, Any]:
        """The tokens in a sliding `window`: of all the requests, and of the mean filled row."""
        held = np.minimum(self.context, self.requests * window)
        seen = np.minimum(self.context * self.skew / self.requests, window)
        return np.minimum(self.windowed, held), np.minimum(self.row_windowed, seen)


def _check_points(names: str, counts: Sequence[int], *values: Sequence[float]) -> None:
    first, *others = names.split()
    if len(counts) < 2 or any(len(each) != len(counts) for each in values):
        raise ValueError(f"{first} and {' and '.join(others)} need the same length, at least 2")
    if any(a >= b for a, b in pairwise(counts)):
        raise ValueError(f"{first} must rise")
    for name, each in zip(others, values, strict=True):
        if any(a > b for a, b in pairwise(each)):
            raise ValueError(f"{name} must not fall")


def _along(at: Any, counts: Sequence[int], ms: Sequence[float]) -> Any:
    """Linear between the points, and with the last slope past them."""
    further = ms[-1] + FAR * (ms[-1] - ms[-2]) / (counts[-1] - counts[-2])
    return np.interp(at, [*counts, counts[-1] + FAR], [*ms, further])


def _total(rates: dict[str, float], amounts: dict[str, Any]) -> Any:
    return sum(rates[name] * amount for name, amount in amounts.items())


class Experts(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The unique experts that so many `tokens` touch in a layer: `together` in one chain, or
    `apart` in as many requests. A step takes `ms` for each."""

    ms: Milliseconds
    tokens: list[Count]
    together: list[Unique]
    apart: list[Unique]

    def __post_init__(self) -> None:
        _check_points("tokens together apart", self.tokens, self.together, self.apart)
        if self.tokens[0] != 1 or self.together[0] != self.apart[0]:
            raise ValueError("tokens must start at 1, where together equals apart")
        if any(a > b for a, b in zip(self.together, self.apart, strict=True)):
            raise ValueError("together must not pass apart")

    def strangers(self, rows: Any) -> Any:
        """How many tokens of different requests touch as many experts as a chain of `rows`."""
        rising = np.searchsorted(self.apart, self.apart[-1]) + 1
        each = np.interp(self.together, self.apart[:rising], self.tokens[:rising])
        return np.interp(rows, self.tokens, each)

    def touched_by(self, strangers: Any) -> Any:
        return np.interp(strangers, self.tokens, self.apart)

    def touched(self, rows: Any, requests: Any) -> Any:
        """By `requests` that share `rows` evenly."""
        return self.touched_by(requests * self.strangers(rows / requests))


class Window(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Attention in the layers that see only a request's last so many `tokens`."""

    tokens: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    per_token_ms: Milliseconds = 0.0
    per_row_token_ms: Milliseconds = 0.0


class CostCurve(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
    dict=True,
):
    """The time of a whole step, and of a prefill. docs/cost.md has the formulas."""

    version: int = 1
    base_ms: Milliseconds
    per_request_ms: Milliseconds = 0.0
    per_context_token_ms: Milliseconds = 0.0
    verify_tokens: list[Count]
    verify_ms: list[Milliseconds]
    tier_tokens: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 8
    prefill_token_ms: Milliseconds = 0.0
    per_row_context_token_ms: Milliseconds = 0.0
    # The drafter's pass. Without these points it is part of the rest, and so is never skipped.
    draft_requests: list[Count] = []
    draft_ms: list[Milliseconds] = []
    draft_per_context_token_ms: Milliseconds = 0.0
    # If it takes a pass a token, the tokens that it has without one, and the passes for the rest.
    free_draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    draft_passes: Annotated[int, msgspec.Meta(ge=1, le=255)] = 1
    experts: Experts | None = None
    window: Window | None = None
    prefill_pass_ms: Milliseconds = 0.0
    prefill_attention: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0  # times a step's
    after_prefill_ms: Milliseconds = 0.0  # the next step takes so much longer
    measured_on: dict[str, str] = {}
    # Only older curves of a CPU have these two, and no plan reads them.
    empty_row_ms: Milliseconds | None = None  # if given, the rows' points are for filled rows alone
    lookup_ms: Milliseconds = 0.0  # the lookup's part of `base_ms`

    def __post_init__(self) -> None:
        if not 1 <= self.version <= VERSION:
            raise ValueError(f"its version is {self.version}; this release reads up to {VERSION}")
        _check_points("verify_tokens verify_ms", self.verify_tokens, self.verify_ms)
        if self.draft_requests or self.draft_ms or self.draft_per_context_token_ms:
            _check_points("draft_requests draft_ms", self.draft_requests, self.draft_ms)
        if self.step_ms(np.array([1]), 1, 0, drafts=False)[0] == 0:
            raise ValueError("a step must take some time, but base_ms is 0")

    @classmethod
    def load(cls, path: str | Path) -> "CostCurve":
        """Raises OSError, or a ValueError that names the field at fault."""
        try:
            return msgspec.convert(json.loads(Path(path).expanduser().read_bytes()), cls)
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error

    @property
    def drafts_serially(self) -> bool:
        return self.draft_passes > 1 or self.free_draft_tokens > 0

    def drafted_tokens(self, drafts: float, gamma: int) -> int:
        """Of a block of `gamma`, where this share of the drafter's passes run."""
        some = self.free_draft_tokens + round(drafts * self.draft_passes)
        return gamma if drafts == 1 else min(some, gamma)

    @cached_property
    def rates(self) -> dict[str, float]:
        """The milliseconds for one unit of each of a step's `amounts`."""
        rates = {name: getattr(self, name) for name in RATES}
        if self.draft_ms:
            rates["draft_per_context_token_ms"] = self.draft_per_context_token_ms
        if self.window:
            rates |= {name: getattr(self.window, name) for name in WINDOW_RATES}
        if self.experts:
            rates["experts"] = self.experts.ms
        return rates

    def amounts(self, load: Load) -> dict[str, Any]:
        """The cost formula: a step takes these times their `rates`, plus a time for its tier and
        one for the drafter's pass, which are read off the curve's points."""
        filled, (once, per_row) = np.minimum(load.filled, load.tier), self._attended(load)
        amounts = {
            "base_ms": 1,
            "per_request_ms": load.requests,
            "after_prefill_ms": load.after_prefill,
            **once,
            **{name: filled * tokens for name, tokens in per_row.items()},
        }
        if self.draft_ms:
            amounts["draft_per_context_token_ms"] = load.drafts * load.context
        if self.experts:
            amounts["experts"] = self.experts.touched(filled, load.requests)
        return amounts

    def _attended(self, load: Load) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tokens that the target's attention reads: once, and then for each filled row."""
        once = {"per_context_token_ms": load.context}
        per_row = {"per_row_context_token_ms": load.context * load.skew / load.requests}
        if self.window:
            once["per_token_ms"], per_row["per_row_token_ms"] = load.within(self.window.tokens)
        return once, per_row

    def step_ms(self, *fields: Any, **named: Any) -> Floats:
        """Takes the fields of a Load, which may be arrays that broadcast."""
        load = Load(*fields, **named)
        ms = _total(self.rates, self.amounts(load)) + self._rows_ms(load.tier)
        if self.draft_ms:
            ms = ms + load.drafts * _along(load.requests, self.draft_requests, self.draft_ms)
        return ms

    def _rows_ms(self, tier: Any) -> Any:
        return _along(tier, self.verify_tokens, self.verify_ms)

    def attention_ms(self, load: Load) -> tuple[Any, Any]:
        """What the target takes to read the context once, and then for each filled row."""
        rates, (once, per_row) = self.rates, self._attended(load)
        return _total(rates, once), _total(rates, per_row)

    def load_of(self, contexts: NDArray[Any], rows: NDArray[Any], **known: Any) -> Load:
        """Of a pass in which requests with these `contexts` fill so many `rows` each. The other
        fields may be `known`; the tier is by default just those rows."""
        filled, context = int(rows.sum()), contexts.sum().item()
        skew = float(rows @ contexts) * len(rows) / max(filled * context, 1e-9)
        load = Load(filled, len(rows), context, filled=filled, skew=skew)._replace(**known)
        if self.window is None:
            return load
        seen = np.minimum(contexts, self.window.tokens)
        row_windowed = float(rows @ seen) / max(filled, 1)
        return load._replace(windowed=seen.sum().item(), row_windowed=row_windowed)

    def prefill_of(self, cached: Sequence[int], new: Sequence[int]) -> Load:
        """Of one pass over requests that each add `new` tokens to their `cached` ones. On average
        a new token attends to half of the other new ones."""
        rows = np.array(new)
        return self.load_of(np.array(cached) + rows / 2, rows)

    def prefill_terms(self, load: Load) -> tuple[Any, Any, Any]:
        """What `prefill_pass_ms`, `prefill_token_ms` and `prefill_attention` multiply."""
        reading_ms, row_ms = self.attention_ms(load)
        return np.ones_like(row_ms), load.tier, reading_ms + load.tier * row_ms

    @property
    def prefill_weights(self) -> tuple[float, float, float]:
        return self.prefill_pass_ms, self.prefill_token_ms, self.prefill_attention

    def prefill_ms(self, load: Load) -> float:
        return float(np.dot(self.prefill_weights, self.prefill_terms(load)))

    def drafter_ms(self, requests: Any, context: Any) -> Any:
        """The part of a step that is saved if the drafter is skipped."""
        step = partial(self.step_ms, requests, requests, context)
        return step(drafts=True) - step(drafts=False)

    def charged_ms(self, load: Load, rows: NDArray[np.integer]) -> float:
        """For a step in which each request got so many `rows`, where `step_ms` has to assume that
        they wake experts as even chains do. Empty rows are all alike, and route as one token."""
        filled = int(rows.sum())
        if self.version < OWN_CONTEXT_VERSION:
            load = load._replace(skew=1.0)
        ms = float(self.step_ms(*load._replace(filled=filled)))
        if self.empty_row_ms is not None:
            ms += float(self._rows_ms(filled) - self._rows_ms(load.tier))
            ms += self.empty_row_ms * (load.tier - filled)
        if experts := self.experts:
            touched = experts.touched_by(experts.strangers(rows).sum() + (filled < load.tier))
            ms += experts.ms * float(touched - experts.touched(filled, load.requests))
        return ms

    def in_rows_alone(self, each: int) -> "CostCurve":
        """With the experts' time as a profile of `each` rows a request would put it in the rows."""
        if (experts := self.experts) is None:
            return self
        rows = np.union1d(self.verify_tokens, np.outer(experts.tokens, [1, each]))
        touched = experts.touched(rows, np.maximum(rows / each, 1))
        ms = self._rows_ms(rows) + experts.ms * touched
        return msgspec.structs.replace(
            self, verify_tokens=rows.tolist(), verify_ms=ms.tolist(), experts=None
        )


# For a policy whose tiers are dictated, or do not matter.
ANY_CURVE = CostCurve(base_ms=1, verify_tokens=[0, 1], verify_ms=[0, 0])
