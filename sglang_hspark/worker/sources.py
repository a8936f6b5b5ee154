"""Where each output token came from: DSpark, a copy, or the target itself.

The labels ride to the host with the step's tokens, and on to the client as customised info.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sglang.srt.managers.auxiliary_output import CommittedTokens
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from torch import Tensor

from sglang_hspark.options import SOURCES_KEY


def _labels(req: Req) -> list[str]:
    req.customized_info = req.customized_info or {}
    return req.customized_info.setdefault(SOURCES_KEY, [])


def note_prefill(req: Req) -> None:
    _labels(req)[len(req.output_ids) :] = ["target"]


class StepSources(NamedTuple):
    graft: Tensor
    gained: Tensor

    def copy_to_host(self, copy_tensor: Callable[[Tensor], Tensor]) -> "StepSources":
        return StepSources(*map(copy_tensor, self))

    def consume(self, batch: ScheduleBatch, commits: Sequence[CommittedTokens | None]) -> None:
        steps = zip(batch.reqs, commits, self.graft.tolist(), self.gained.tolist(), strict=True)
        for req, commit, graft, gained in steps:
            if commit is not None:
                labels = ["dspark" if at < graft else "copy" for at in range(gained - 1)]
                _labels(req)[commit.output_index :] = [*labels, "target"][: len(commit.token_ids)]
