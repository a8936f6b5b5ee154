"""The stages, captured by SGLang's graph backend: select and commit for each batch size, with a
block and without, and judge for each tier and sampling mode."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend
from sglang.srt.runtime_context import get_exec
from torch.utils._pytree import tree_map

from hspark_kernels.pack import Places
from sglang_hspark.worker.sampling import Mode, Settings
from sglang_hspark.worker.stages import Block, Outcome, Selection, Stages
from sglang_hspark.worker.tier_runner import TierRunner


class StageGraphs:
    def __init__(self, stages: Stages, target: TierRunner, drafter: Any, sampler: Any) -> None:
        """`drafter` is the drafter's graph runner, and `sampler` the tail of its graphs. Both
        are None if it has no such graphs, or there is no drafter."""
        self._stages, self._drafter, self._sampler = stages, drafter, sampler
        policy, self._tiers = stages.policy, target.capture_num_tokens
        most, sizes = policy.shape.pool - 1, get_exec().graph.cuda_graph_config.decode.bs
        self._batches = drafter.capture_bs if drafter else sorted({min(n, most) for n in sizes})
        # A selection must outlast the target's pass, whose graphs reuse all of their own pool.
        self._by_batch, self._by_tier = (resolve_decode_backend(target) for _ in range(2))
        if stages.table.is_cuda:
            self._by_batch._pool = torch.cuda.graph_pool_handle()
        self._places = Places(stages.table, *stages.verdicts.new_zeros(3, self._batches[-1]))

        # One real request, so that the warm-up runs have something to read.
        if drafter:
            sampler.out.zero_()
        families = [False, True] if drafter else [False]
        for drafts in families:
            places, _ = self._inputs(self._batches[-1], drafts)
            places.row.zero_()[:1] = 1
            places.before.fill_(1)
        policy.admit(1, [0], self._places.anchor[0], limit=2)
        policy.plan([1])

        keys = list(product(reversed(self._batches), families))
        with _capturing(self._by_batch, target) as capture:
            for key in keys:
                capture(("select", *key), partial(self._select, *key))
            for key in keys:
                selection = self._by_batch.replay(("select", *key), None)
                capture(("commit", *key), partial(stages.commit, selection))
        ones = stages.table.new_ones(self._batches[-1], dtype=torch.float32)
        self._settings = Settings(ones, ones.int(), ones.clone(), ones * 0)
        with _capturing(self._by_tier, target) as capture:
            for tier, mode in product(reversed(self._tiers), Mode):
                inputs = target.logits[:tier], mode, self._settings, sampler and sampler.step_logits
                capture((mode, tier), partial(stages.judge, *inputs))

    def _inputs(self, batch: int, drafts: bool) -> tuple[Places, Block]:
        """Where a graph reads them: in the drafter's buffers, or in our own."""
        table, gamma = self._stages.table, self._stages.policy.shape.gamma
        if not drafts:
            own = (field[:batch] for field in self._places[1:])
            return Places(table, *own), self._stages.no_block(batch)
        buffers, sampler = self._drafter.buffers, self._sampler
        anchor = buffers.input_ids[: batch * sampler.query_token_num : sampler.query_token_num]
        places = Places(table, buffers.req_pool_indices[:batch], buffers.seq_lens[:batch], anchor)
        return places, Block(
            sampler.out[: batch * gamma].view(batch, gamma),
            sampler.confidence_out[:batch],
            sampler.params.greedy_mask[:batch],
            sampler.step_logits,
        )

    def _select(self, batch: int, drafts: bool) -> Selection:
        shape, tiers = self._stages.policy.shape, self._tiers
        tier = tiers[min(bisect_left(tiers, batch * (shape.chain + 1)), len(tiers) - 1)]
        return self._stages.select(*self._inputs(batch, drafts), shape.context + 1, tier)

    def holds(self, batch: int) -> bool:
        return batch <= self._batches[-1]

    def select(self, places: Places, drafts: bool) -> Selection:
        """If DSpark `drafts`, its graph has just staged the `places`."""
        batch = len(places.row)
        if not drafts:
            self._places.row[batch:].zero_()
            for static, live in zip(self._places[1:], places[1:], strict=True):
                static[:batch] = live
        selection = self._by_batch.replay(("select", self._padded(batch), drafts), None)
        return tree_map(lambda field: field[:batch], selection)

    def judge(self, tier: int, mode: Mode, settings: Settings) -> None:
        if mode is not Mode.GREEDY:
            for static, live in zip(self._settings[:-1], settings[:-1], strict=True):
                static[: len(live)] = live
        self._by_tier.replay((mode, tier), None)

    def commit(self, batch: int, drafts: bool) -> Outcome:
        """A copy: the scheduler holds on to it while the next step runs."""
        outcome = self._by_batch.replay(("commit", self._padded(batch), drafts), None)
        return tree_map(lambda field: field[:batch].clone(), outcome)

    def _padded(self, batch: int) -> int:
        return self._batches[bisect_left(self._batches, batch)]


@contextmanager
def _capturing(backend: Any, runner: Any) -> Iterator[Callable[[Any, Callable[[], Any]], None]]:
    with graph_capture(stream=runner.stream), backend.capture_session(runner.stream):
        yield backend.capture_one
