"""Sizes two pools by what a step really holds, where SGLang multiplies by the verify width.

That is harmless at a width of 8, and takes gigabytes at our 256. Each hook goes when SGLang's own
sum no longer has the width as a factor.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_spec

from sglang_hspark.hooks import Hook
from sglang_hspark.target.memory import FAST_COLLECTIVE_ROWS


def _window_pool_slots(original: Callable[..., int], *, page_size: int, **given: Any) -> int:
    """The sliding-window pool under --disable-radix-cache.

    SGLang gives each request its window, a page, its reserve, and a width for every unit of the
    eviction interval, as if that counted steps. But the scheduler counts it in tokens, so we pass
    the number of widths that cover it and a page for rounding. One more width is for the step that
    ends just before an eviction, and one is because `worker.reserve` holds two steps' slots even
    without overlap scheduling.
    """
    interval, width = envs.SGLANG_SWA_EVICTION_INTERVAL, get_spec().speculative_num_draft_tokens
    with interval.override(-(-(interval.get() + page_size) // width) + 2):
        return original(page_size=page_size, **given)


def _all_reduce_rows(
    original: Callable[..., None], communicator: Any, *, hidden: int, max_rows: int | None = None
) -> None:
    """The workspace of the all-reduce over PCIe. A larger tier is reduced by NCCL."""
    rows = min(max_rows or FAST_COLLECTIVE_ROWS, FAST_COLLECTIVE_ROWS)
    original(communicator, hidden=hidden, max_rows=rows)


HOOKS = [
    Hook(
        "srt.model_executor.pool_configurator.compute_swa_request_cap", "around", _window_pool_slots
    ),
    Hook(
        "srt.distributed.device_communicators.pcie_ipc_ar.PcieIpcCommunicator.prepare",
        "around",
        _all_reduce_rows,
    ),
]
