"""Lets a launch resolve on the CPU platform.

SGLang takes `--device cpu` to mean its own CPU engine, which has its own attention and thread
binding and no DSpark. This goes when those choices ask the platform.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.runtime_context import get_parallel, get_spec

from hspark_patches.install import RECORDS_GRAPHS, install
from sglang_hspark.attention.choice import CPU_BACKEND
from sglang_hspark.hooks import Hook

choices.add_attention_backend_choices([CPU_BACKEND])
choices.add_draft_attention_backend_choices([CPU_BACKEND])
choices.add_deterministic_attention_backend_choices([CPU_BACKEND])
choices.add_radix_supported_deterministic_attention_backend_choices([CPU_BACKEND])


@register_attention_backend(CPU_BACKEND)
def _attention(runner: Any) -> Any:
    from hspark_patches.cpu.attention import CpuAttention

    return CpuAttention(runner)


def _defaults(server_args: Any) -> None:
    cfg = resolving_view(server_args)
    if cfg.device not in (None, "cpu"):
        return
    declare_resolution(
        server_args,
        CPU_BACKEND,
        device="cpu",
        attention_backend=cfg.attention_backend or CPU_BACKEND,
        cuda_graph_backend_prefill="disabled",
        cuda_graph_backend_decode=cfg.cuda_graph_backend_decode if RECORDS_GRAPHS else "disabled",
        disable_hybrid_swa_memory=True,  # our attention knows one table of slots
    )


def _as_if_on_cuda(original: Callable[[Any], None], server_args: Any) -> None:
    """All that DSpark's handler does with the device is to refuse a CPU."""
    device = resolving_view(server_args).device
    declare_resolution(server_args, CPU_BACKEND, device="cuda")
    original(server_args)
    declare_resolution(server_args, CPU_BACKEND, device=device)


def _draft_a_chain(_: None, server_args: Any) -> None:
    """Our attention has no mask for a tree."""
    rows = resolving_view(server_args).speculative_num_steps + 1
    declare_resolution(
        server_args, CPU_BACKEND, speculative_eagle_topk=1, speculative_num_draft_tokens=rows
    )


def _prepare_drafter(algorithm: Any, server_args: Any) -> None:
    """Only now, so that a server with no such drafter does not import it."""
    if algorithm.is_eagle():
        install("cpu.eagle", "cpu.stock_eagle")
    if algorithm.is_dflash():
        install("cpu.dflash")
    if algorithm.is_dspark() and get_spec().speculative_draft_model_path is not None:
        install("cpu.dspark", "cpu.dspark_kernels")


def _prepare_layers(runner: Any) -> None:
    """Only now, so that a server with no such layers does not import their kernels."""
    config = runner.model_config
    if config.attention_arch is AttentionArch.MLA:
        install("cpu.latent")
    if mambaish_config(config) is None:
        return
    # SGLang would keep the convolution's inputs in bfloat16.
    os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", str(config.dtype).removeprefix("torch."))
    install("cpu.recurrent", "cpu.gated_delta", "cpu.delta_ring", "cpu.kda", "cpu.mamba2")


def _share_cores(**_: Any) -> None:
    parallel = get_parallel()
    if "OMP_NUM_THREADS" not in os.environ:
        ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size
        torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))


_SPECULATIVE = "srt.arg_groups.speculative_hook"
_ALGORITHM = "srt.speculative.spec_info.SpeculativeAlgorithm"
HOOKS = [
    Hook("srt.arg_groups.serving_hook.handle_missing_default_values", "before", _defaults),
    Hook(f"{_SPECULATIVE}._handle_dspark", "around", _as_if_on_cuda),
    Hook(f"{_SPECULATIVE}._handle_eagle_family", "after", _draft_a_chain),
    Hook(f"{_SPECULATIVE}._disable_overlap_schedule_for_cpu", "replace", lambda _: None),
    Hook(f"{_ALGORITHM}.create_worker", "before", _prepare_drafter),
    Hook("srt.model_executor.model_runner.ModelRunner.load_model", "before", _prepare_layers),
    Hook("srt.distributed.bootstrap._bind_threads_if_cpu", "replace", lambda **_: None),
    Hook("srt.distributed.bootstrap._init_cpu_threads_env", "replace", _share_cores),
]
