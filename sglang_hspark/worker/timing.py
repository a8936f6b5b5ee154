"""Keeps the policy's cost curve: finds it at start-up, and refines it from served steps.

A step's time runs from the end of the step before to its own, on the device's clock. That is
what it cost whether the device was busy or waiting for the host. The first step after a prefill
has no such time. Rank 0 alone learns, and all ranks take its curve at the same step.
"""

import logging
import math
import time
from collections import deque
from threading import Thread
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.dspark_components.dspark_sps import load_sps_table_from_path

from sglang_hspark.cost.cache import CurveCache
from sglang_hspark.cost.curve import CostCurve, Experts, Load
from sglang_hspark.cost.learner import WINDOW, Learner
from sglang_hspark.cost.routing import typical_experts
from sglang_hspark.cost.sps import curve_of_table
from sglang_hspark.errors import LaunchError
from sglang_hspark.experts.config import experts_of
from sglang_hspark.options import options_of
from sglang_hspark.policy.policy import Plan
from sglang_hspark.policy.relay import LAG
from sglang_hspark.worker import probes
from sglang_hspark.worker.setup import setup_of

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker

logger = logging.getLogger(__name__)

GRAPH_TIER_ROWS = 8
SAVE_SECONDS = 10


class _HostEvent:
    """A CPU's work is done when its launch returns."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


class Stopwatch:
    def __init__(self, device: str) -> None:
        self._device = device
        self._last_end: Any = None
        self._under_way: deque[tuple[Load, Any, Any]] = deque()

    def interrupt(self) -> None:
        self._last_end = None

    def lap(self, load: Load) -> tuple[Load, float] | None:
        """Marks the end of this step. Gives the step two before, which has ended, and its time."""
        end = _HostEvent() if self._device == "cpu" else torch.cuda.Event(enable_timing=True)
        end.record()
        self._under_way.append((load, self._last_end, end))
        self._last_end = end
        if len(self._under_way) <= LAG:
            return None
        load, start, end = self._under_way.popleft()
        if start is None:
            return None
        end.synchronize()
        return load, start.elapsed_time(end)


class StepCosts:
    """Made at the end of start-up, on the stream that steps run on."""

    def __init__(self, worker: "HybridSparkWorker") -> None:
        self._policy, self._ranks = worker.policy, get_parallel().tp_group
        self._stopwatch, self._leads = Stopwatch(worker.device), self._ranks.rank_in_group == 0
        self._window: list[tuple[Load, float]] = []
        self._learner, self._saved_at = None, -math.inf
        given = options_of(worker.server_args).cost_curve
        tier_tokens = given.tier_tokens if given else 1
        tier_tokens = GRAPH_TIER_ROWS if worker.verifies_in_graphs else tier_tokens
        curve = given or self._first_curve(worker, tier_tokens)
        lookup_ms = 0.0 if worker.verifies_in_graphs else curve.lookup_ms  # a graph never rests
        curve = msgspec.structs.replace(curve, tier_tokens=tier_tokens, lookup_ms=lookup_ms)
        self._policy.curve = curve
        if not given:
            self._learner = Learner(curve)

    def _first_curve(self, worker: "HybridSparkWorker", tier_tokens: int) -> CostCurve:
        """From the cache, else from DSpark's table, else measured."""
        start, routed = time.perf_counter(), experts_of(worker.model_runner.model_config.hf_config)
        experts = typical_experts(*routed) if routed else None
        table = _table(experts)
        self._cache = CurveCache(setup_of(worker, table))
        if curve := self._ranks.broadcast_object(self._leads and self._cache.load(), src=0):
            origin = "read from"
        else:
            curve = table or probes.measure(worker, tier_tokens, experts)
            curve = msgspec.structs.replace(curve, tier_tokens=tier_tokens)
            curve = self._ranks.broadcast_object(curve, src=0)
            measured = f"measured in {time.perf_counter() - start:.1f} s"
            origin = ("taken from DSpark's table" if table else measured) + ", and kept in"
            if self._leads:
                self._cache.save(curve)
        if self._leads:
            logger.info("HYBRID_SPARK: the cost curve was %s %s", origin, self._cache.path)
        return msgspec.structs.replace(curve, measured_on={})

    def interrupt(self) -> None:
        """Other work comes before the next step's end: the drafter catches up, or a prefill runs,
        as one does after every idle spell."""
        self._stopwatch.interrupt()

    def after_step(self, plan: Plan) -> None:
        """All of its device work has been launched. What happens here follows from the order of
        the steps alone, so the ranks meet."""
        if self._learner is None:
            return
        if timed := self._stopwatch.lap(plan.load):
            load, ms = timed  # of the very step whose results the policy has just taken in
            self._window.append((load._replace(filled=self._policy.filled), ms))
        if len(self._window) == WINDOW:
            window, self._window = self._window, []
            curve = self._learner.refine(window) if self._leads else None
            self._policy.curve = self._ranks.broadcast_object(curve, src=0)
            if curve and time.monotonic() > self._saved_at + SAVE_SECONDS:
                self._saved_at = time.monotonic()
                Thread(target=self._cache.save, args=[curve], daemon=True).start()


def _table(experts: Experts | None) -> CostCurve | None:
    path = get_spec().speculative_dspark_sps_table_path
    try:
        return curve_of_table(load_sps_table_from_path(path), experts) if path else None
    except (OSError, ValueError) as error:
        raise LaunchError(
            f"cannot use the SPS table {path} ({error})",
            "mend it, or drop --speculative-dspark-sps-table-path to have steps timed at start-up",
        ) from error
