"""The self-check from start to end: the kernels, then whole decode steps on the served model."""

import logging
import random
import time
from bisect import bisect_right
from functools import partial
from typing import TYPE_CHECKING

import torch
from sglang.srt.runtime_context import get_exec

from sglang_hspark.attention.choice import ANOTHER_ALGORITHM, another_backend
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import options_of
from sglang_hspark.self_check.attention import AttentionCheck, AttentionFault
from sglang_hspark.self_check.kernels import check_kernels
from sglang_hspark.self_check.scene import Limits, Request, requests_of, rows_within
from sglang_hspark.self_check.slots import BorrowedSlots
from sglang_hspark.self_check.taps import Taps
from sglang_hspark.self_check.trial import Chain, StepFault, Trials
from sglang_hspark.worker.verify import verifying_backend

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

logger = logging.getLogger(__name__)

COMMON_TOKENS = 8192  # vocabularies begin with their commonest tokens


class SelfCheck:
    """Made before the graphs are captured, and finished when the model is ready to serve."""

    def __init__(self, worker: "HybridSparkWorker", logits_dtype: torch.dtype) -> None:
        self._worker, self._pending = worker, False
        if not options_of(worker.server_args).self_check:
            return
        shape, device, start = worker.policy.shape, torch.device(worker.device), time.perf_counter()
        if device.type == "cuda":
            check_kernels(shape, logits_dtype, device, [*map(verifying_backend, worker.runners)])
        if get_exec().graph.enable_torch_compile:  # a tap would have it compile during a capture
            logger.warning("HYBRID_SPARK: under torch.compile there is no self-check of the step")
            return
        requests, tiers = worker.model_runner.max_running_requests, worker.tiers.tolist()
        self._rows = rows_within(requests, worker.width, shape.row_cap)
        # Each step's tier leaves some rows for padding, if it can.
        totals = map(sum, zip(*self._rows, strict=True))
        self._tiers = [tiers[min(bisect_right(tiers, rows), len(tiers) - 1)] for rows in totals]
        self._taps = Taps(worker.model_runner, self._tiers)
        self._seconds, self._pending = time.perf_counter() - start, True

    def finish(self) -> None:
        """Raises LaunchError if a step is wrong. Every rank runs the same steps."""
        if not self._pending:
            return
        worker, runner, start = self._worker, self._worker.model_runner, time.perf_counter()
        shape, device = worker.policy.shape, torch.get_device_module(worker.device)
        pools = runner.token_to_kv_pool_allocator, *(r.token_to_kv_pool for r in worker.runners)
        slots = min(pool.size for pool in pools)
        limits = Limits(shape.context, slots, runner.page_size, shape.gamma + 1)
        if requests := requests_of(self._rows, self._taps.spans, limits):
            self._taps.tiers = range(shape.row_cap + 1)  # an eager step may drop its padding
            device.synchronize()  # the pools were filled on another stream
            try:
                with device.stream(runner.forward_stream):
                    self._check_steps(requests)
            except StepFault as fault:
                raise LaunchError(
                    f"the start-up self-check failed ({fault})", self._remedy(fault)
                ) from None
            device.synchronize()
            seconds = self._seconds + time.perf_counter() - start
            logger.info("HYBRID_SPARK: the self-check passed in %.1f s", seconds)
        else:
            logger.warning("HYBRID_SPARK: the context is too short for a self-check of the step")
        self._taps.remove()
        del self._taps

    def _check_steps(self, requests: list[Request]) -> None:
        worker, layers, seeded = self._worker, self._taps.layers, random.Random(0)
        slots = BorrowedSlots(worker.model_runner, [request.slots for request in requests])
        trials, vocab = Trials(worker, self._taps, slots), worker.policy.shape.vocab
        narrow, wide = (partial(trials.run, tier=tier, drafts=True) for tier in self._tiers)

        def text(count: int) -> list[int]:
            return seeded.choices(range(min(vocab, COMMON_TOKENS)), k=count)

        # Real KV at each request's oldest visible token, then at its newest. The policy selects
        # these steps' chains itself, with the drafter's block and without.
        for span in self._taps.spans:
            narrow([Chain(span.first_seen(own.context), text(own.rows[0])) for own in requests])
        for drafts in (False, True):
            chains = [Chain(own.context - 1, text(own.rows[0])) for own in requests]
            narrow(chains, drafts=drafts, dictated=False)

        # Uneven chains, of which a part is right. Each pass shows one more of the right tokens.
        chains = [Chain(own.context, text(own.rows[0])) for own in requests]
        for right in range(max(own.accepts for own in requests)):
            for own, chain, verdicts in zip(requests, chains, narrow(chains).verdicts, strict=True):
                if right < own.accepts:
                    chain.tokens[right + 1] = verdicts[right]
        check = AttentionCheck(narrow, chains, slots)
        check.run(layers)
        first = check.usual

        # The next step, past the rejected drafts' KV, with the longest chain that may be.
        chains = [
            Chain(own.context + gained, [verdicts[gained - 1], *text(own.rows[1] - 1)])
            for own, gained, verdicts in zip(requests, first.gained, first.verdicts, strict=True)
        ]
        AttentionCheck(wide, chains, slots).run(layers)
        slots.give_back(layer for own in layers.values() for layer in own)
        worker.policy.reset()

    def _remedy(self, fault: StepFault) -> str:
        if isinstance(fault, AttentionFault):
            return another_backend(self._worker.server_args)
        return ANOTHER_ALGORITHM
