"""Serves LoRA by SGLang's backend in torch. That, and the padding of rows that are dealt out among
ranks, pin memory whether or not there is a device. This goes when they ask the platform first.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from torch.overrides import TorchFunctionMode

from sglang_hspark.attention.choice import CPU_BACKEND
from sglang_hspark.hooks import Hook


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _unpinned(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Unpinned():
        return original(*args, **kwargs)


def _take_torch_backend(_: None, server_args: Any) -> None:
    if resolving_view(server_args).device == "cpu":
        declare_resolution(server_args, CPU_BACKEND, lora_backend="torch_native")


_BATCH = "srt.model_executor.forward_batch_info.ForwardBatch"
HOOKS = [
    Hook("srt.arg_groups.serving_hook.handle_missing_default_values", "after", _take_torch_backend),
    Hook("srt.model_executor.model_runner.ModelRunner.init_lora_manager", "around", _unpinned),
    Hook("srt.lora.lora_manager.LoRAManager.prepare_lora_batch", "around", _unpinned),
    Hook(f"{_BATCH}.prepare_mlp_sync_batch", "around", _unpinned),
]
