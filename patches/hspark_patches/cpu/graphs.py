"""Under HSPARK_CPU_GRAPHS=1, lets SGLang capture and replay decode graphs on the CPU.

It takes `--device cpu` to mean that graphs are torch.compile's. This goes when it asks the
platform.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_flags

from hspark_patches.hooks import Hook
from sglang_hspark.cpu.platform import RECORDS_GRAPHS
from sglang_hspark.cpu.recording import Recording


def _claim_compile(*args: Any, **kwargs: Any) -> None:
    """`cpu.graphs.build_runner` takes it back."""
    get_flags().capture.enable_torch_compile = True


def _is_capturing() -> bool:
    return Recording.capturing


def _copy_to_host(_: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
    """On a CPU SGLang keeps the tensor itself, which the next replay would overwrite."""
    return tensor.clone()


HOOKS = []
if RECORDS_GRAPHS:
    for module in (torch.cpu, torch.cuda):
        module.is_current_stream_capturing = _is_capturing  # type: ignore[attr-defined]
    HOOKS = [
        Hook(
            "srt.model_executor.model_runner_components.cuda_graph_setup.capture_decode_graph",
            "before",
            _claim_compile,
        ),
        Hook(
            "srt.model_executor.forward_batch_info.ForwardMode.is_cpu_graph",
            "replace",
            lambda mode: mode.is_cuda_graph(),
        ),
        Hook(
            "srt.utils.common.get_current_device_stream_fast", "replace", torch.cpu.current_stream
        ),
        Hook("srt.utils.common.async_d2h", "around", _copy_to_host),
    ]
