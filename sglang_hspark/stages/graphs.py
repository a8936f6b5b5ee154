"""The stages, captured by SGLang's graph backend: select and commit for each batch size, with a
draft and without, and sample for each tier and sampling mode. What no graph covers runs eagerly."""

from bisect import bisect_left
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend
from torch import Tensor
from torch.utils._pytree import tree_map

from hspark_kernels.pack import BatchPositions
from sglang_hspark.drafters.interface import Draft, Drafter, Origin
from sglang_hspark.graphs import batch_sizes, capturing
from sglang_hspark.stages.eager import EagerStages
from sglang_hspark.stages.interface import Outcome, Sampling, Selection, Stages
from sglang_hspark.stages.sampling import Mode, SamplingParams


class _Key(NamedTuple):
    batch: int  # with its padding
    origin: Origin


class GraphStages(Stages):
    def __init__(self, eager: EagerStages, target_graphs: Any, drafter: Drafter) -> None:
        self._eager, self._drafter = eager, drafter
        self._tiers, self._logits = target_graphs.tiers, target_graphs.logits
        self._batches = drafter.graph_batch_sizes or batch_sizes(eager.policy.shape.pool - 1)
        self._origins = [Origin.NONE, Origin.GRAPH] if drafter.graph_batch_sizes else [Origin.NONE]
        self._key: _Key | None = None  # of the step in hand, unless it was selected eagerly

        table, largest = eager.buffers.table, self._batches[-1]
        self._positions = BatchPositions(table, *table.new_zeros(3, largest, dtype=torch.int64))
        ones = table.new_ones(largest, dtype=torch.float32)
        self._params = SamplingParams(ones, ones.int(), ones.clone(), ones * 0)
        # A selection must outlast the target's pass, whose graphs reuse all of their own pool.
        self._by_batch, self._by_tier = (resolve_decode_backend(target_graphs) for _ in range(2))
        if table.is_cuda:
            self._by_batch._pool = torch.cuda.graph_pool_handle()
        self._admit_one_request()
        self._capture(target_graphs.stream)

    def _admit_one_request(self) -> None:
        """So that the runs before each capture have something to read."""
        for origin in self._origins:
            positions, draft = self._inputs(_Key(self._batches[-1], origin))
            positions.pool_indices.zero_()[:1] = 1
            positions.before.fill_(1)
            if origin is Origin.GRAPH:
                draft.tokens.zero_()
        self._eager.policy.admit(1, [0], self._positions.anchor[0], limit=2)
        self._eager.policy.plan([1])

    def _capture(self, stream: Any) -> None:
        keys = [*map(_Key._make, product(reversed(self._batches), self._origins))]
        with capturing(self._by_batch, stream) as capture:
            for key in keys:
                capture(("select", key), partial(self._select_eagerly, key))
            for key in keys:
                selection = self._by_batch.replay(("select", key), None)
                capture(("commit", key), partial(self._eager.commit, selection))
        _, draft = self._inputs(_Key(self._batches[-1], self._origins[-1]))
        with capturing(self._by_tier, stream) as capture:
            for tier, mode in product(reversed(self._tiers), Mode):
                sampling = Sampling(mode, self._params, draft.logits)
                capture((mode, tier), partial(self._eager.sample, self._logits[:tier], sampling))

    def _inputs(self, key: _Key) -> tuple[BatchPositions, Draft]:
        """Where a graph reads them: in the drafter's buffers, or in our own."""
        if key.origin is Origin.GRAPH:
            return self._drafter.graph_buffers(key.batch)
        table, *own = self._positions
        positions = BatchPositions(table, *(field[: key.batch] for field in own))
        return positions, self._eager.buffers.empty_draft(key.batch)

    def _select_eagerly(self, key: _Key) -> Selection:
        """For the longest history and the widest tier that such a batch can have."""
        shape, tiers = self._eager.policy.shape, self._tiers
        tier = tiers[min(bisect_left(tiers, key.batch * (shape.chain + 1)), len(tiers) - 1)]
        return self._eager.select(*self._inputs(key), shape.context + 1, tier)

    def select(self, positions: BatchPositions, draft: Draft, span: int, tier: int) -> Selection:
        batch, self._key = len(positions.pool_indices), None
        if draft.origin not in self._origins or batch > self._batches[-1]:
            return self._eager.select(positions, draft, span, tier)
        if draft.origin is Origin.NONE:  # else the drafter's graph has just staged the positions
            self._positions.pool_indices[batch:].zero_()
            for static, live in zip(self._positions[1:], positions[1:], strict=True):
                static[:batch] = live
        self._key = _Key(self._batches[bisect_left(self._batches, batch)], draft.origin)
        selection = self._by_batch.replay(("select", self._key), None)
        return tree_map(lambda field: field[:batch], selection)

    def sample(self, logits: Tensor, sampling: Sampling) -> None:
        if not (self._key and sampling.is_plain and logits.data_ptr() == self._logits.data_ptr()):
            return self._eager.sample(logits, sampling)
        if sampling.mode is not Mode.GREEDY:
            for static, live in zip(self._params[:-1], sampling.params[:-1], strict=True):
                static[: len(live)] = live
        tier = self._tiers[bisect_left(self._tiers, len(logits))]
        self._by_tier.replay((sampling.mode, tier), None)

    def commit(self, selection: Selection) -> Outcome:
        if self._key is None:
            return self._eager.commit(selection)
        outcome, batch = self._by_batch.replay(("commit", self._key), None), len(selection.before)
        # A copy, since the scheduler holds on to it while the next step runs.
        return tree_map(lambda field: field[:batch].clone(), outcome)
