"""The targets, and whether the figures meet them."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.gpu_report.figures import Replayed, Served
from benchmarks.gpu_report.sizes import Cell
from benchmarks.gpu_report.timeline import WAITING

Slack = Callable[[float], float]

OURS, STOCK = "qwen-hspark", "qwen-stock"
REPLAY_GAP, CHAT_RATIO, WAITING_SHARE, SELF_CHECK_SECONDS = 0.10, 0.99, 0.03, 5
STEP_RATIO = 1.02


class Row(NamedTuple):
    served: Served
    replayed: Replayed | None

    def over(self, other: "Row") -> float:
        return self.served.tokens_per_second / other.served.tokens_per_second

    @property
    def over_replay(self) -> float | None:
        return self.replayed and self.served.tokens_per_second / self.replayed.tokens_per_second


class Target(NamedTuple):
    name: str
    verdict: str
    worst: str
    misses: list[str]


def judge(name: str, figures: dict[str, float | None], slack: Slack, form: str) -> Target:
    """`slack` is how far a figure lies inside the target, and `form` how one is written. A target
    holds only when every one of its figures has been measured."""
    known = {case: figure for case, figure in figures.items() if figure is not None}
    if not known:
        return Target(name, "not measured", "", [])
    misses = [case for case, figure in known.items() if slack(figure) < 0]
    verdict = "holds" if len(known) == len(figures) else f"open: {len(known)} of {len(figures)}"
    worst = min(known, key=lambda case: slack(known[case]))
    return Target(name, "MISSED" if misses else verdict, f"{known[worst]:{form}} ({worst})", misses)


def targets(
    cells: list[Cell],
    rows: dict[tuple[Cell, str], Row],
    self_checks: dict[str, float | None],
    step_ratios: dict[str, float | None],
) -> list[Target]:
    """Of the default policy. `cells` are all that there are traces for."""
    ours = {cell.name: rows.get((cell, OURS)) for cell in cells}

    def over_stock(cell: Cell) -> float | None:
        own, stock = rows.get((cell, OURS)), rows.get((cell, STOCK))
        return own and stock and own.over(stock)

    return [
        judge(
            f"Measured speed within {REPLAY_GAP:.0%} of replay",
            {name: row and row.over_replay for name, row in ours.items()},
            lambda ratio: REPLAY_GAP - abs(ratio - 1),
            ".3f",
        ),
        judge(
            f"Chat at least {CHAT_RATIO} of stock DSPARK",
            {cell.name: over_stock(cell) for cell in cells if cell.workload == "chat"},
            lambda ratio: ratio - CHAT_RATIO,
            ".3f",
        ),
        judge(
            f"The device waits for the host under {WAITING_SHARE:.0%} of the time",
            {name: row and row.served.split.share(WAITING) for name, row in ours.items()},
            lambda share: WAITING_SHARE - share,
            ".1%",
        ),
        judge(
            f"The self-check takes under {SELF_CHECK_SECONDS} s",
            self_checks,
            lambda seconds: SELF_CHECK_SECONDS - seconds,
            ".1f",
        ),
        judge(
            f"With another drafter, a chat step takes at most {STEP_RATIO} times stock's",
            step_ratios,
            lambda ratio: STEP_RATIO - ratio,
            ".3f",
        ),
    ]
