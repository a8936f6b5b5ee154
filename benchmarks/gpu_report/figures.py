"""What the jobs store for the report."""

import msgspec

from benchmarks.gpu_report.timeline import Split


class Served(msgspec.Struct):
    """A cell, as measured."""

    requests: int
    mean_prompt: float  # tokens
    tokens: int
    seconds: float  # by the client's clock
    split: Split

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


class Replayed(msgspec.Struct):
    """Of what `hspark replay --json` prints."""

    tokens_per_second: float
    accept_length: float


class Compared(msgspec.Struct):
    """A request feature's answers, against plain decoding's."""

    feature: str
    agrees: bool
    detail: str
