"""Moves KV to the hierarchical cache's host pool and back, which SGLang does by CUDA kernels.

This goes when its host pools have a path in torch.
"""

from typing import Any

from torch import Tensor

from sglang_hspark.hooks import Hook


def _buffers(pool: Any, layer: int) -> list[tuple[Tensor, Tensor]]:
    """Of the keys and the values: the host's, and the device's."""
    return [
        (pool.k_data_refs[layer], pool.device_k_buffers[layer]),
        (pool.v_data_refs[layer], pool.device_v_buffers[layer]),
    ]


def _back_up(pool: Any, _: Any, host_slots: Tensor, slots: Tensor, io_backend: str) -> None:
    for layer in range(pool.layer_num):
        for host, device in _buffers(pool, layer):
            host[host_slots] = device[slots]


def _load(
    pool: Any,
    _: Any,
    host_slots: Tensor,
    slots: Tensor,
    layer: int,
    io_backend: str,
    is_draft: bool = False,
) -> None:
    if is_draft or layer < pool.target_layer_num:
        for host, device in _buffers(pool, layer):
            device[slots] = host[host_slots]


_POOL = "srt.mem_cache.pool_host.mha.MHATokenToKVPoolHost"
HOOKS = [
    Hook(f"{_POOL}.backup_from_device_all_layer", "replace", _back_up),
    Hook(f"{_POOL}.load_to_device_per_layer", "replace", _load),
]
