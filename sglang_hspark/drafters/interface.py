"""What the worker asks of a drafter."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_tp_sync import SpecTpSync
from torch import Tensor

from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows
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


class Verified(NamedTuple):
    """Where every step leaves its tier. These buffers never move, and hold the largest tier."""

    table: Tensor  # SGLang's, of KV slots
    rows: Rows
    query_offsets: QueryOffsets
    target_tokens: Tensor  # int64 [tier]; the token that follows each row


class Drafter(Protocol):
    """The methods that have a docstring alone do nothing, unless a kind needs them to."""

    gamma: int  # tokens in a block
    passes: int = 1  # that a whole block takes in `propose`. The plan may do with fewer
    free_tokens: int = 0  # of the block, which it has without any
    tapped_layers: int  # of the target, whose hidden states it holds for each row
    has_kv: bool = True  # whether its runners have KV pools of their own
    runs_in_commit: bool = False  # whether `commit` reads SGLang's table of slots
    shares_checkpoint: bool  # if so, an update of the target's weights is its update too
    model_worker: Any  # SGLang's worker that holds the draft model, or None
    runners: Sequence[Any]  # SGLang's model runners of the draft model
    parallel_layout: Any  # how SGLang spreads the draft model over the ranks, or None
    graph_batch_sizes: Sequence[int]  # that `capture_graphs` has captured, in rising order

    def init_attention(self) -> None:
        """Called once the KV pools stand."""

    def attach(self, verified: Verified) -> None:
        """Called before the target captures its graphs."""

    def capture_graphs(self, target_graphs: Any) -> None:
        """Called once the target has captured its own, or has none."""

    def graph_buffers(self, batch: int) -> tuple[BatchPositions, Draft]:
        """Where its graph for one of the `graph_batch_sizes` finds the batch, and leaves the draft.
        Our graphs read both from there."""
        raise KeyError(f"no graph was captured for a batch of {batch}")

    @abstractmethod
    def prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        """Runs the target's prefill, and fills the draft KV from its hidden states."""

    @abstractmethod
    def propose(self, batch: ScheduleBatch, passes: int) -> Draft:
        """Reads no device value on the host. The plan may skip it in any step."""

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        """Takes the target's hidden states for a tier's rows, in every step, and inside the verify
        graph if there is one. The rows that are then rejected lie past their request's end, where
        the next step writes before anything reads."""

    def commit(self, positions: BatchPositions, accept_lengths: Tensor, rows: int) -> None:
        """Ends every step, once it is known how many of each request's rows were accepted. The
        target ran so many `rows` in all."""

    def refresh(self) -> None:
        """Called after an update of its weights, for what it has derived from them."""
