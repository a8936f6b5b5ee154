"""The self-check from start to end: the kernels, then whole decode steps on the served model."""

import logging
import random
import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial

import torch
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.model_executor.runner.base_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.runtime_context import get_exec

from sglang_hspark.attention.choice import ANOTHER_ALGORITHM, another_backend
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import options_of
from sglang_hspark.target.interface import verifying_backend
from sglang_hspark.worker.self_check.attention import AttentionCheck, AttentionFault
from sglang_hspark.worker.self_check.kernels import check_kernels
from sglang_hspark.worker.self_check.scene import (
    Limits,
    Request,
    even_rows_within,
    requests_of,
    rows_within,
)
from sglang_hspark.worker.self_check.slots import BorrowedSlots
from sglang_hspark.worker.self_check.taps import Pass, Taps
from sglang_hspark.worker.self_check.trial import Chain, StepFault, Trials
from sglang_hspark.worker.step import Decoder

logger = logging.getLogger(__name__)

COMMON_TOKENS = 8192  # vocabularies begin with their commonest tokens


def _even_passes(decoder: Decoder, requests: int) -> list[Pass]:
    """The graphs that so many requests, or fewer, may be padded to."""
    passes, shape = [], decoder.policy.shape
    for width in shape.widths:
        sizes, _ = get_batch_sizes_to_capture(decoder.target.runner, width)
        for size in sizes[: bisect_left(sizes, requests) + 1]:
            passes.append(Pass(width, min(size, shape.row_cap // width) * width))
    return passes


class SelfCheck:
    """Made before the graphs are captured, and finished when the model is ready to serve."""

    def __init__(self, decoder: Decoder, tiers: Sequence[int]) -> None:
        self._decoder, self._pending = decoder, False
        if not options_of(decoder.target.runner.server_args).self_check:
            return
        shape, device, start = decoder.policy.shape, decoder.device, time.perf_counter()
        if device.type == "cuda":
            backends = [*map(verifying_backend, decoder.runners)]
            check_kernels(shape, decoder.target.logits_dtype, device, backends)
        if get_exec().graph.enable_torch_compile:  # a tap would have it compile during a capture
            logger.warning("HYBRID_SPARK: under torch.compile there is no self-check of the step")
            return
        if is_deepseek_v4(decoder.target.runner.model_config.hf_config):
            # It passes the layers that we tap by, and its pool has no values to poison.
            logger.warning("HYBRID_SPARK: for DeepSeek-V4 there is no self-check of the step")
            return
        requests = decoder.target.runner.max_running_requests
        if widths := shape.widths:
            self._rows = even_rows_within(requests, widths, shape.row_cap)
            self._tiers = [len(self._rows) * width for width in (widths[0], widths[-1])]
            passes = _even_passes(decoder, len(self._rows))
        else:
            self._rows = rows_within(requests, decoder.target.width, shape.row_cap)
            # Each step's tier leaves some rows for padding, if it can.
            totals = map(sum, zip(*self._rows, strict=True))
            self._tiers = [tiers[min(bisect_right(tiers, rows), len(tiers) - 1)] for rows in totals]
            passes = [Pass(0, tier) for tier in self._tiers]
        self._taps = Taps(decoder.target.runner, passes)
        self._seconds, self._pending = time.perf_counter() - start, True

    def finish(self) -> None:
        """Raises LaunchError if a step is wrong. Every rank runs the same steps."""
        if not self._pending:
            return
        decoder, runner, start = self._decoder, self._decoder.target.runner, time.perf_counter()
        shape, device = decoder.policy.shape, torch.get_device_module(decoder.device)
        pools = runner.token_to_kv_pool_allocator, *decoder.kv_pools
        slots = min(pool.size for pool in pools)
        block = max(shape.widths, default=shape.gamma + 1)
        limits = Limits(shape.context, slots, runner.page_size, block)
        if requests := requests_of(self._rows, self._taps.spans, limits):
            self._taps.watches_all = True  # an eager step may drop its padding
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
        decoder, layers, seeded = self._decoder, self._taps.layers, random.Random(0)
        slots = BorrowedSlots(decoder.target.runner, [request.slots for request in requests])
        trials, vocab = Trials(decoder, self._taps, slots), decoder.policy.shape.vocab
        narrow, wide = (partial(trials.run, tier=tier, drafts=True) for tier in self._tiers)
        top_k = getattr(decoder.target.runner.model_config.hf_text_config, "index_topk", None)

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
            for own, chain, target_tokens in zip(
                requests, chains, narrow(chains).target_tokens, strict=True
            ):
                if right < own.accepts:
                    chain.tokens[right + 1] = target_tokens[right]
        check = AttentionCheck(narrow, chains, slots)
        check.run(layers, top_k)
        first = check.usual

        # The next step, past the rejected drafts' KV, with the longest chain that may be.
        chains = [
            Chain(
                own.context + accept_length,
                [target_tokens[accept_length - 1], *text(own.rows[1] - 1)],
            )
            for own, accept_length, target_tokens in zip(
                requests, first.accept_lengths, first.target_tokens, strict=True
            )
        ]
        AttentionCheck(wide, chains, slots).run(layers, top_k)
        slots.give_back(layer for own in layers.values() for layer in own)
        decoder.policy.reset()

    def _remedy(self, fault: StepFault) -> str:
        if isinstance(fault, AttentionFault):
            return another_backend(self._decoder.target.runner.server_args)
        return ANOTHER_ALGORITHM
