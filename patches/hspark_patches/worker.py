"""Gives the scheduler our worker in place of DSpark's. Goes with `launch`."""

from collections.abc import Callable
from typing import Any

from hspark_patches.hooks import Hook, install
from sglang_hspark.options import asks_for_hybrid

SERVING_PATCHES = (
    "attention",
    "bodies",
    "dead_ends",
    "logits",
    "logprobs",
    "metrics",
    "ollama",
    "parsers",
    "partial_text",
    "pools",
    "prediction",
    "prompts",
    "requests",
    "reserve",
    "resumption",
    "seeds",
    "self_check",
    "sessions",
    "steering",  # after `requests`, so that its hook runs first
    "stops",
    "validation",
    "weight_updates",
)


def _create_worker(original: Callable[[Any, Any], type], algorithm: Any, server_args: Any) -> type:
    if not asks_for_hybrid(server_args):
        return original(algorithm, server_args)
    from sglang_hspark.worker.worker import HybridSparkWorker

    install(*SERVING_PATCHES)
    return HybridSparkWorker


def _start_detokenizer(manager: Any, server_args: Any, *args: Any) -> None:
    """Its process neither resolves the arguments nor has a worker."""
    if asks_for_hybrid(server_args):
        install("partial_text")


HOOKS = [
    Hook(
        "srt.managers.detokenizer_manager.DetokenizerManager.__init__", "before", _start_detokenizer
    ),
    Hook("srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", "around", _create_worker),
]
