"""What the worker asks of a drafter."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_tp_sync import SpecTpSync
from torch import Tensor

from hspark_kernels.pack import BatchPositions
from sglang_hspark.policy.policy import empty_block

# Hands the scheduler a batch's new lengths, so that it can prepare the next batch meanwhile.
Publish = Callable[[Tensor], None] | None


class Origin(Enum):
    NONE = auto()  # no drafter ran, and the block is empty
    EAGER = auto()
    GRAPH = auto()  # the draft lies in the drafter's `graph_buffers`


class Draft(NamedTuple):
    """A block of `gamma` tokens for each request. It is all that the policy knows of a drafter.

    Where the tokens are sampled, a token's confidence must not depend on that token or a later one.
    Otherwise the choice of chain would bias the output.
    """

    tokens: Tensor  # int64 [batch, gamma]
    confidence: Tensor  # float32 [batch, gamma]; a token's chance if those before it are accepted
    greedy: Tensor  # bool [batch]; false where the tokens were sampled
    logits: Tensor | None  # [batch, gamma, vocab], for rejection sampling; None if none was sampled
    origin: Origin

    @classmethod
    def empty(cls, batch: int, gamma: int, device: torch.device) -> "Draft":
        greedy = torch.ones(batch, dtype=torch.bool, device=device)
        return cls(*empty_block(batch, gamma, device), greedy, None, Origin.NONE)


class Launch(NamedTuple):
    """What a drafter's `load` is given. The first four are SGLang's arguments to any worker."""

    server_args: Any
    gpu_id: int
    nccl_port: int
    target_worker: Any
    ranks: SpecTpSync  # broadcasts rank 0's value of a tensor
    greedy: bool  # whether to draft the likeliest tokens for sampled requests too


class Drafter(Protocol):
    name: str  # for the start-up line
    gamma: int  # tokens in a block
    tapped_layers: int  # of the target, whose hidden states it reads
    shares_checkpoint: bool  # if so, an update of the target's weights is its update too
    model_worker: Any  # SGLang's worker of the draft model, or None
    runners: Sequence[Any]  # SGLang's model runners of the draft model
    parallel_layout: Any  # how SGLang spreads the draft model over the ranks, or None
    graph_batch_sizes: Sequence[int]  # that `capture_graphs` has captured, in rising order

    def init_attention(self) -> None:
        """Called once the KV pools stand."""

    def capture_graphs(self) -> None:
        """Called once the target has captured its own."""

    def graph_buffers(self, batch: int) -> tuple[BatchPositions, Draft]:
        """Where its graph for one of the `graph_batch_sizes` finds the batch, and leaves the draft.
        Our graphs read both from there."""

    def prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        """Runs the target's prefill, and fills the draft KV from its hidden states."""

    def propose(self, batch: ScheduleBatch) -> Draft:
        """Reads no device value on the host. The plan may skip it in any step."""

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        """Takes the target's hidden states for a tier's rows, in every step, and inside the verify
        graph if there is one. The rows that are then rejected lie past their request's end, where
        the next step writes before anything reads."""
