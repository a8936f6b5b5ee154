"""Gives the scheduler our worker in place of DSpark's. Goes with `launch`."""

from collections.abc import Callable
from typing import Any

from hspark_patches.hooks import Hook, install
from sglang_hspark.options import asks_for_hybrid

SERVING_PATCHES = (
    "attention",
    "logits",
    "metrics",
    "prediction",
    "requests",
    "reserve",
    "seeds",
    "stops",
)


def _create_worker(original: Callable[[Any, Any], type], algorithm: Any, server_args: Any) -> type:
    if not asks_for_hybrid(server_args):
        return original(algorithm, server_args)
    from sglang_hspark.worker.worker import HybridSparkWorker

    install(*SERVING_PATCHES)
    return HybridSparkWorker


HOOKS = [
    Hook("srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", "around", _create_worker)
]
