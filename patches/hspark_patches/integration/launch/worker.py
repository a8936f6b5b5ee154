"""Gives the scheduler our worker in place of SGLang's. Goes with `resolve`."""

from collections.abc import Callable
from typing import Any

from hspark_patches.install import SCHEDULER, install
from hspark_patches.integration import drafters
from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid, options_of


def _create_worker(original: Callable[[Any, Any], type], algorithm: Any, server_args: Any) -> type:
    if not asks_for_hybrid(server_args):
        return original(algorithm, server_args)
    from sglang_hspark.worker.worker import HybridSparkWorker

    install(*SCHEDULER, *drafters.module_of(options_of(server_args).drafter).PATCHES)
    return HybridSparkWorker


def _start_detokenizer(manager: Any, server_args: Any, *args: Any) -> None:
    """Its process neither resolves the arguments nor has a worker."""
    if asks_for_hybrid(server_args):
        install("fixes.partial_text")


HOOKS = [
    Hook(
        "srt.managers.detokenizer_manager.DetokenizerManager.__init__", "before", _start_detokenizer
    ),
    Hook("srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", "around", _create_worker),
]
