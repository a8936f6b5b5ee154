"""What a request's steps drafted, verified and accepted. Counts add up, field by field."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MODEL = "model"  # the draft model. Users see its kind's label instead
DRAFTERS = (MODEL, "copy")
STAGES = ("drafted", "verified", "accepted")
CHAINS = ("none", MODEL, "copy", "graft")


class Counts(NamedTuple):
    drafted_model: int = 0  # in the chosen chains
    drafted_copy: int = 0
    verified_model: int = 0
    verified_copy: int = 0
    accepted_model: int = 0  # and emitted: nothing past a stop counts
    accepted_copy: int = 0
    target: int = 0  # emitted tokens that no drafter gave
    chains_none: int = 0
    chains_model: int = 0
    chains_copy: int = 0
    chains_graft: int = 0
    price: float = 0  # the sum over the steps, as is the next
    budget: int = 0

    def plus(self, others: Iterable[Sequence[float]]) -> "Counts":
        return Counts._make(map(sum, zip(self, *others, strict=True)))

    def by(self, prefix: str, label: str = MODEL) -> dict[str, int]:
        """For one of STAGES, or "chains". `label` is the draft model's, here and below."""
        kinds = DRAFTERS if prefix in STAGES else CHAINS
        return {label if k == MODEL else k: getattr(self, f"{prefix}_{k}") for k in kinds}

    def total(self, prefix: str) -> int:
        return sum(self.by(prefix).values())

    def sources(self, label: str = MODEL) -> dict[str, int]:
        return self.by("accepted", label) | {"target": self.target}

    @property
    def labels(self) -> str:
        """Of one step, a letter a token: for the draft model, a copy or the target."""
        return "d" * self.accepted_model + "c" * self.accepted_copy + "t" * self.target

    def summary(self, label: str) -> dict[str, Any]:
        steps = max(self.total("chains"), 1)
        means = {"price": self.price / steps, "budget": self.budget / steps}
        return {prefix: self.by(prefix, label) for prefix in (*STAGES, "chains")} | means
