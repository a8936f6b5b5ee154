"""Runs the self-check of a decode step once the model is ready to serve.

SGLang may finish loading the weights, and give the KV pool its memory, only after its last call to
the worker at start-up. This goes when it tells a worker that both are done.
"""

from typing import Any

from sglang_hspark.hooks import Hook


def _check(scheduler: Any) -> None:
    scheduler.draft_worker.self_check.finish()


HOOKS = [Hook("srt.managers.scheduler.Scheduler.init_running_status", "before", _check)]
