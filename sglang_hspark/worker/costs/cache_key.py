"""All that a step's time depends on, which names its cached curve."""

import hashlib
import os
from importlib.metadata import version

import torch
from sglang.srt.runtime_context import get_model, get_parallel, get_schedule

from sglang_hspark.target.interface import verifying_backend
from sglang_hspark.worker.step import Decoder


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:16]


def _hardware(device: str) -> str:
    if device == "cpu":
        return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name()


def setup_of(decoder: Decoder, policy: str, table: object) -> dict[str, str]:
    """`table` is the DSpark table that the curve starts from, if any."""
    runner, parallel = decoder.target.runner, get_parallel()
    configs = [each.model_config for each in decoder.runners]
    paths = [config.model_path for config in configs]
    model, *drafter = (os.path.realpath(path) if os.path.isdir(path) else path for path in paths)
    setup = {
        "model": model,
        "drafter": f"{drafter[0]}, blocks of {decoder.drafter.gamma}" if drafter else None,
        "configs": _digest([config.hf_config.to_json_string() for config in configs]),
        "hardware": _hardware(decoder.device.type),
        "torch": torch.__version__,
        **{package: version(package) for package in ("sglang", "sglang-hspark")},
        "dtype": runner.dtype,
        "quantization": configs[0].quantization,
        "kv_cache_dtype": get_model().kv_cache_dtype,
        "page_size": runner.page_size,
        "context": configs[0].context_len,
        "parallel": f"tp {parallel.tp_size}, ep {parallel.moe_ep_size}",
        "attention": type(verifying_backend(runner)).__name__,
        "graphs": bool(decoder.target.graphs),
        "overlap": not get_schedule().disable_overlap_schedule,
        "policy": policy,
        "limits": f"{runner.max_running_requests} requests of {decoder.target.width} rows",
        "widths": decoder.policy.shape.widths or None,
        "lora": runner.lora_manager and runner.lora_manager.lora_backend.name,
        "table": table and _digest(table),
    }
    return {name: str(value) for name, value in setup.items() if value is not None}
