"""The platform object: SGLang's own seams for a device that it does not know."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform
from torch import Tensor

from hspark_patches.install import RECORDS_GRAPHS
from sglang_hspark.attention.choice import CPU_BACKEND
from sglang_hspark.errors import LaunchError

logger = logging.getLogger(__name__)

# SGLang would take most of the machine's memory for KV, as it does a GPU's.
DEFAULT_KV_TOKENS = 32768
DEFAULT_PREFILL_CHUNK = 2048


def slot_index(rows: Tensor, start: Tensor, end: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indexes req_to_token[row, start:end] for each request in turn, padded to `count`."""
    ends, place = (end - start).cumsum(0), torch.arange(count)
    request = torch.searchsorted(ends, place, right=True).clamp_(max=len(rows) - 1)
    return rows[request], end[request] - (ends[request] - place).clamp_(min=1)


def _cache_locs(
    *,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    batch_size: int,
    draft_token_num: int,
    device: str,
) -> Tensor:
    index = slot_index(req_pool_indices, start_offset, end_offset, batch_size * draft_token_num)
    return req_to_token[index].long()


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(graph_capture=RECORDS_GRAPHS)

    def apply_server_args_defaults(self, server_args: Any) -> None:
        if server_args.device != "cpu":
            return
        logger.warning("No accelerator was found: serving on the CPU, through sglang-hspark.")
        if server_args.max_total_tokens is None:
            server_args.max_total_tokens = max(DEFAULT_KV_TOKENS, server_args.context_length or 0)
        if server_args.chunked_prefill_size is None:
            server_args.chunked_prefill_size = DEFAULT_PREFILL_CHUNK

    def get_default_attention_backend(self) -> str:
        return CPU_BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("DFLASH", "EAGLE", "EAGLE3")

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == CPU_BACKEND

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_speculative_cache_locs_fn(self) -> Callable[..., Tensor]:
        return _cache_locs

    def get_graph_runner_cls(self) -> Callable[[Any], Any]:
        from hspark_patches.cpu.graph_backend import build_runner

        return build_runner

    def get_full_graph_backend_cls(self) -> type:
        from hspark_patches.cpu.graph_backend import RecordingBackend

        return RecordingBackend

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def post_load_model(self, model: Any) -> None:
        from hspark_patches.cpu.linear import pack_weights

        pack_weights(model)
        # SGLang compiles a few helpers on first use: here that would stall a request for many
        # seconds, and need a C++ compiler.
        torch.compiler.set_stance("force_eager")
        for module in model.modules():
            if getattr(module, "logit_cap", 0):
                raise LaunchError("the CPU platform cannot soft-cap attention", "use a GPU")
            if hasattr(module, "use_table_qk_norm_rope"):
                module.use_table_qk_norm_rope = False  # a Triton kernel in DSpark's attention
