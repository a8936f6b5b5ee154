"""The stages, captured by SGLang's graph backend: select and commit for each batch size that
the drafter has a graph for, and judge for each tier and sampling mode."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend
from torch.utils._pytree import tree_map

from hspark_kernels.pack import Places
from sglang_hspark.worker.sampling import Mode, Settings
from sglang_hspark.worker.stages import Block, Outcome, Selection, Stages
from sglang_hspark.worker.tier_runner import TierRunner


class StageGraphs:
    def __init__(self, stages: Stages, target: TierRunner, drafter: Any, sampler: Any) -> None:
        """`drafter` is the drafter's graph runner, and `sampler` the tail of its graphs."""
        self._batches: list[int] = drafter.capture_bs
        # A selection must outlast the target's pass, whose graphs reuse all of their own pool.
        self._by_batch, self._by_tier = (resolve_decode_backend(target) for _ in range(2))
        if stages.table.is_cuda:
            self._by_batch._pool = torch.cuda.graph_pool_handle()
        policy, tiers = stages.policy, target.capture_num_tokens
        gamma, width = policy.shape.gamma, policy.shape.chain + 1

        # One real request, so that the warm-up runs have something to read.
        drafter.buffers.req_pool_indices.zero_()[:1] = 1
        drafter.buffers.seq_lens.fill_(1)
        sampler.out.zero_()
        policy.admit(1, [0], sampler.out[0], limit=2)
        policy.plan([1])

        def select(batch: int) -> Selection:
            buffers, stride = drafter.buffers, sampler.query_token_num
            anchor = buffers.input_ids[: batch * stride : stride]
            row, before = buffers.req_pool_indices[:batch], buffers.seq_lens[:batch]
            block = Block(
                sampler.out[: batch * gamma].view(batch, gamma),
                sampler.confidence_out[:batch],
                sampler.params.greedy_mask[:batch],
                sampler.step_logits,
            )
            tier = tiers[min(bisect_left(tiers, batch * width), len(tiers) - 1)]
            places = Places(stages.table, row, before, anchor)
            return stages.select(places, block, policy.shape.context + 1, tier)

        with _capturing(self._by_batch, target) as capture:
            for batch in reversed(self._batches):
                capture(("select", batch), partial(select, batch))
            for batch in reversed(self._batches):
                selection = self._by_batch.replay(("select", batch), None)
                capture(("commit", batch), partial(stages.commit, selection))
        ones = stages.table.new_ones(self._batches[-1], dtype=torch.float32)
        self._settings = Settings(ones, ones.int(), ones.clone(), ones * 0)
        with _capturing(self._by_tier, target) as capture:
            for tier in reversed(tiers):
                for mode in Mode:
                    inputs = target.logits[:tier], mode, self._settings, sampler.step_logits
                    capture((mode, tier), partial(stages.judge, *inputs))

    def select(self, batch: int) -> Selection:
        selection = self._by_batch.replay(("select", self._padded(batch)), None)
        return tree_map(lambda field: field[:batch], selection)

    def judge(self, tier: int, mode: Mode, settings: Settings) -> None:
        if mode is not Mode.GREEDY:
            for static, live in zip(self._settings[:-1], settings[:-1], strict=True):
                static[: len(live)] = live
        self._by_tier.replay((mode, tier), None)

    def commit(self, batch: int) -> Outcome:
        """A copy: the scheduler holds on to it while the next step runs."""
        outcome = self._by_batch.replay(("commit", self._padded(batch)), None)
        return tree_map(lambda field: field[:batch].clone(), outcome)

    def _padded(self, batch: int) -> int:
        return self._batches[bisect_left(self._batches, batch)]


@contextmanager
def _capturing(backend: Any, runner: Any) -> Iterator[Callable[[Any, Callable[[], Any]], None]]:
    with graph_capture(stream=runner.stream), backend.capture_session(runner.stream):
        yield backend.capture_one
