"""The whole server's counts, for the decode log line and for Prometheus."""

from typing import Any

from sglang_hspark.counts import STAGES, Counts

_HELP = {
    "drafted": "Tokens in the chains that HYBRID_SPARK chose.",
    "verified": "Draft tokens that the target verified.",
    "accepted": "Draft tokens that were accepted and emitted.",
    "chains": "Chains chosen, one a request and step.",
    "price": "The survival that a typical token needed for a row in the last step.",
    "budget": "Rows that the last step could verify.",
}


class Meter:
    def __init__(self, label: str) -> None:
        """`label` is the draft model's."""
        self._label = label
        self.last = self.unlogged = Counts()
        self._series: dict[str, Any] = {}

    def add(self, step: Counts) -> None:
        self.last, self.unlogged = step, self.unlogged.plus([step])

    def log_line(self) -> str:
        """Of the steps since the last one."""
        summary, self.unlogged = self.unlogged.summary(self._label), Counts()
        parts = [
            f"{kind} {'/'.join(STAGES)}: {'/'.join(str(summary[stage][kind]) for stage in STAGES)}"
            for kind in summary["drafted"]
        ]
        chains = summary["chains"]
        parts.append(f"chains {'/'.join(chains)}: {'/'.join(map(str, chains.values()))}")
        parts.append(f"price: {summary['price']:.2f}, budget: {summary['budget']:.1f}")
        return ", ".join(parts)

    def export(self, labels: dict[str, Any]) -> None:
        """The last step, under SGLang's own `labels`."""
        self._series = self._series or _series(labels, self._label)
        for name, value in self.last.summary(self._label).items():
            if isinstance(value, dict):
                for kind, count in value.items():
                    self._series[name][kind].inc(count)
            else:
                self._series[name].set(value)


def _series(labels: dict[str, Any], drafter: str) -> dict[str, Any]:
    from prometheus_client import Counter, Gauge  # only once SGLang has chosen their folder

    series: dict[str, Any] = {}
    for name, value in Counts().summary(drafter).items():
        if isinstance(value, dict):
            unit, label = ("_tokens", "drafter") if name in STAGES else ("", "kind")
            counter = Counter(f"sglang:hspark_{name}{unit}_total", _HELP[name], [*labels, label])
            series[name] = {kind: counter.labels(*labels.values(), kind) for kind in value}
        else:
            gauge = Gauge(
                f"sglang:hspark_{name}", _HELP[name], labels, multiprocess_mode="mostrecent"
            )
            series[name] = gauge.labels(**labels)
    return series
