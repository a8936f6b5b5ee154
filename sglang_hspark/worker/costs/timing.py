"""Keeps the policy's cost curve: finds it at start-up, and refines it from served steps.

Tensor-parallel ranks must plan alike, so they all take rank 0's curve, at the same steps.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_parallel, get_spec

from sglang_hspark.cost.cache import CurveCache
from sglang_hspark.cost.curve import CostCurve, Experts, Window
from sglang_hspark.cost.prefill import with_first_guess
from sglang_hspark.cost.refiner import Refiner
from sglang_hspark.cost.routing import typical_experts
from sglang_hspark.cost.sps import curve_of_table
from sglang_hspark.cost.stopwatch import HostEvent, Stopwatch
from sglang_hspark.errors import LaunchError
from sglang_hspark.experts.config import experts_of
from sglang_hspark.options import Options
from sglang_hspark.policy.relay import LAG
from sglang_hspark.policy.tiers import GRAPH_TIER_ROWS
from sglang_hspark.worker.costs import probes
from sglang_hspark.worker.costs.cache_key import setup_of
from sglang_hspark.worker.step import Decoder

logger = logging.getLogger(__name__)


class StepCosts:
    """Made at the end of start-up, on the stream that steps run on."""

    def __init__(self, decoder: Decoder, options: Options) -> None:
        self._policy, self._ranks = decoder.policy, get_parallel().tp_group
        self._leads = self._ranks.rank_in_group == 0
        cuda_event = partial(torch.cuda.Event, enable_timing=True)
        self.stopwatch = Stopwatch(HostEvent if decoder.device.type == "cpu" else cuda_event, LAG)
        given = options.cost_curve
        tier_tokens = given.tier_tokens if given else 1
        tier_tokens = GRAPH_TIER_ROWS if decoder.target.graphs else tier_tokens
        curve = given or self._first_curve(decoder, options.policy, tier_tokens)
        curve = msgspec.structs.replace(curve, tier_tokens=tier_tokens, **_passes(decoder))
        self._policy.curve = curve
        self._refiner = None if given else Refiner(curve, decoder.policy.shape.context)

    def _first_curve(self, decoder: Decoder, policy: str, tier_tokens: int) -> CostCurve:
        """From the cache, else from DSpark's table, else measured."""
        start, routed = (
            time.perf_counter(),
            experts_of(decoder.target.runner.model_config.hf_config),
        )
        experts, window = (
            typical_experts(*routed) if routed else None,
            _window(decoder.target.runner),
        )
        table = _table(experts)
        self._cache = CurveCache(setup_of(decoder, policy, table))
        if curve := self._ranks.broadcast_object(self._leads and self._cache.load(), src=0):
            origin = f"read from {self._cache.path}"
        else:
            if table:
                curve = msgspec.structs.replace(table, tier_tokens=tier_tokens, window=window)
            else:
                curve = probes.measure(decoder, tier_tokens, experts, window)
            curve = msgspec.structs.replace(with_first_guess(curve), **_passes(decoder))
            curve = self._ranks.broadcast_object(curve, src=0)
            measured = f"measured in {time.perf_counter() - start:.1f} s"
            origin = "taken from DSpark's table" if table else measured
            if self._leads and self._cache.save(curve):
                origin += f", and kept in {self._cache.path}"
        if self._leads:
            logger.info("HYBRID_SPARK: the cost curve was %s", origin)
        return msgspec.structs.replace(curve, measured_on={})

    def after_prefill(self, cached: Sequence[int], new: Sequence[int]) -> None:
        """All the device work has been launched for a pass in which each request added so many
        `new` tokens to its `cached` ones."""
        if self._refiner:
            self.stopwatch.end_prefill(self._policy.curve.prefill_of(cached, new))

    def after_step(self) -> None:
        """All of its device work has been launched. The lap that comes back is of the very step
        whose results the policy has just taken in."""
        if not self._refiner or not (lap := self.stopwatch.end_step()):
            return
        if curve := self._refiner.add(lap, self._policy.finished):
            self._policy.curve = self._ranks.broadcast_object(curve, src=0)
            if self._leads:
                self._cache.save_soon(curve)


def _passes(decoder: Decoder) -> dict[str, Any]:
    """What a curve says of how the drafter's time divides."""
    drafter = decoder.drafter
    return {"draft_passes": max(drafter.passes, 1), "free_draft_tokens": drafter.free_tokens}


def _window(runner: Any) -> Window | None:
    """The target's sliding window, if a request can outgrow it. Its times are still to be found."""
    tokens = runner.sliding_window_size or 0
    return Window(tokens=tokens) if 0 < tokens < runner.model_config.context_len else None


def _table(experts: Experts | None) -> CostCurve | None:
    if not (path := get_spec().speculative_dspark_sps_table_path):
        return None
    from sglang.srt.speculative.dspark_components.dspark_sps import load_sps_table_from_path

    try:
        return curve_of_table(load_sps_table_from_path(path), experts)
    except (OSError, ValueError) as error:
        raise LaunchError(
            f"cannot use the SPS table {path} ({error})",
            "mend it, or drop --speculative-dspark-sps-table-path to have steps timed at start-up",
        ) from error
