"""What a request's steps drafted, verified and accepted. Counts add up, field by field."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

DRAFTERS = ("dspark", "copy")
SOURCES = (*DRAFTERS, "target")
STAGES = ("drafted", "verified", "accepted")
CHAINS = ("none", "dspark", "copy", "graft")


class Counts(NamedTuple):
    drafted_dspark: int = 0  # in the chosen chains
    drafted_copy: int = 0
    verified_dspark: int = 0
    verified_copy: int = 0
    accepted_dspark: int = 0  # and emitted: nothing past a stop counts
    accepted_copy: int = 0
    target: int = 0  # emitted tokens that no drafter gave
    chains_none: int = 0
    chains_dspark: int = 0
    chains_copy: int = 0
    chains_graft: int = 0
    price: float = 0  # the sum over the steps, as is the next
    budget: int = 0

    def plus(self, others: Iterable[Sequence[float]]) -> "Counts":
        return Counts._make(map(sum, zip(self, *others, strict=True)))

    def by(self, prefix: str) -> dict[str, int]:
        """For one of STAGES, or "chains"."""
        kinds = DRAFTERS if prefix in STAGES else CHAINS
        return {kind: getattr(self, f"{prefix}_{kind}") for kind in kinds}

    def total(self, prefix: str) -> int:
        return sum(self.by(prefix).values())

    @property
    def sources(self) -> dict[str, int]:
        return {"dspark": self.accepted_dspark, "copy": self.accepted_copy, "target": self.target}

    @property
    def labels(self) -> str:
        """Of one step, a letter a token."""
        return "".join(source[0] * count for source, count in self.sources.items())

    def summary(self) -> dict[str, Any]:
        steps = max(self.total("chains"), 1)
        means = {"price": self.price / steps, "budget": self.budget / steps}
        return {prefix: self.by(prefix) for prefix in (*STAGES, "chains")} | means
