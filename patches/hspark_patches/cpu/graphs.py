"""Under HSPARK_CPU_GRAPHS=1, lets SGLang capture and replay decode graphs on the CPU.

It takes `--device cpu` to mean that graphs are torch.compile's. This goes when it asks the
platform.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.runtime_context import get_flags

from hspark_patches.cpu.recording import Recording
from hspark_patches.integration.launch.flags import command_line_flags
from sglang_hspark.hooks import Hook
from sglang_hspark.options import MAX_CHAIN, asks_for_hybrid, options_of

FEW_REQUESTS, SHORT_CHAIN = 4, 31


def _record_little(server_args: Any) -> None:
    """A recording keeps every tensor that its pass makes, so a GPU's defaults would not fit."""
    if server_args.max_running_requests is not None:
        return
    declare_resolution(server_args, "HSPARK_CPU_GRAPHS", max_running_requests=FEW_REQUESTS)
    if asks_for_hybrid(server_args) and not MAX_CHAIN.read(command_line_flags(server_args) or {}):
        options = options_of(server_args)
        chain = min(options.max_chain, SHORT_CHAIN)
        server_args._hspark_options = options._replace(max_chain=chain)


def _prepare_capture(*args: Any, **kwargs: Any) -> None:
    get_flags().capture.enable_torch_compile = True  # `graph_backend.build_runner` takes it back
    for module in (torch.cpu, torch.cuda):
        module.is_current_stream_capturing = _is_capturing  # type: ignore[attr-defined]


def _is_capturing() -> bool:
    return Recording.capturing


def _copy_to_host(_: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
    """On a CPU SGLang keeps the tensor itself, which the next replay would overwrite."""
    return tensor.clone()


HOOKS = [
    Hook("srt.arg_groups.serving_hook.handle_missing_default_values", "before", _record_little),
    Hook(
        "srt.model_executor.model_runner_components.cuda_graph_setup.capture_decode_graph",
        "before",
        _prepare_capture,
    ),
    Hook(
        "srt.model_executor.forward_batch_info.ForwardMode.is_cpu_graph",
        "replace",
        lambda mode: mode.is_cuda_graph(),
    ),
    Hook("srt.utils.common.get_current_device_stream_fast", "replace", torch.cpu.current_stream),
    Hook("srt.utils.common.async_d2h", "around", _copy_to_host),
]
