"""What HYBRID_SPARK is not shown to be right with. Each stops the launch, by name."""

import os
from typing import Any

from sglang.srt.arg_groups.overrides import attention_backends_of, resolving_view, use_mla_backend
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform

from hspark_kernels.lookup import LONGEST_HISTORY
from sglang_hspark.cpu.platform import ATTENTION_BACKEND
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import MAX_CHAIN

# ServerArgs fields that must keep their defaults, with what to do instead where there is a way.
FLAGS = {
    "attn_cp_size": "",
    "attn_dp_size": "",
    "dcp_size": "",
    "disaggregation_mode": "",
    "dllm_algorithm": "",
    "enable_dp_attention": "",
    "enable_hierarchical_cache": "",
    "enable_hisparse": "",
    "enable_lora": "",
    "enable_mixed_chunk": "",
    "enable_pdmux": "",
    "enable_prefill_cp": "",
    "enable_return_aux_hidden_states": "",
    "enable_two_batch_overlap": "",
    "enable_unified_memory": "",
    "enable_watermark": "",
    "lora_paths": "",
    "moe_a2a_backend": "",
    "moe_dense_tp_size": "",
    "pp_size": "",
    "rl_on_policy_target": "",
    "speculative_accept_threshold_acc": "",
    "speculative_accept_threshold_single": "",
    "speculative_adaptive": "",
    "speculative_num_draft_tokens": f" and use {MAX_CHAIN.option}",
    "speculative_use_block_verification": "",
    "tokenizer_worker_num": "",
}
VARIABLES = ("SGLANG_DSPARK_USE_GREEDY_DRAFT", "SGLANG_RUST_SERVER", "SGLANG_SIMULATE_ACC_LEN")

PADDED_CHAIN = 15

_ANOTHER_ALGORITHM = "serve it with another --speculative-algorithm"


def check_flags(server_args: Any) -> None:
    defaults = type(server_args)(model_path=server_args.model_path)
    for field, instead in FLAGS.items():
        if (getattr(server_args, field) or None) != (getattr(defaults, field) or None):
            raise LaunchError(f"--{field.replace('_', '-')} is not supported", f"drop it{instead}")
    for name in VARIABLES:
        if (variable := getattr(envs, name)).get() != variable.default:
            raise LaunchError(f"{name} is not supported", "unset it")
    if (mode := os.environ.get("SGLANG_RAGGED_VERIFY_MODE", "compact")) != "compact":
        raise LaunchError(f"SGLANG_RAGGED_VERIFY_MODE={mode} is not supported", "unset it")


def check_model(model: Any) -> None:
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.configs.model_config import is_deepseek_v4

    traits = {
        "M-RoPE": model.model_is_mrope,
        "recurrent state": mambaish_config(model) is not None,
        "DeepSeek-V4's attention": is_deepseek_v4(model.hf_config),
        "an encoder": model.is_encoder_decoder,
        "no text generation": not model.is_generation,
    }
    for trait, present in traits.items():
        if present:
            raise LaunchError(f"a model with {trait} is not supported", _ANOTHER_ALGORITHM)
    if model.context_len > (longest := LONGEST_HISTORY.value - 1024):
        raise LaunchError(
            f"the context is {model.context_len} tokens, but the lookup reaches only {longest}",
            f"pass --context-length {longest}",
        )


def check_resolved(server_args: Any) -> None:
    cfg = resolving_view(server_args)
    if (graphs := cfg.cuda_graph_config.decode.backend) not in ("full", "disabled"):
        raise LaunchError(
            f"decode steps cannot run in {graphs} CUDA graphs",
            "pass --cuda-graph-backend-decode full",
        )
    prefill, decode = attention_backends_of(cfg)
    backend = decode if cfg.speculative_attention_mode == "decode" else prefill
    if not (working := _ragged_backends(cfg.device, use_mla_backend(server_args))):
        raise LaunchError("latent attention is not supported on this card", _ANOTHER_ALGORITHM)
    if backend not in working:
        raise LaunchError(
            f"the attention backend {backend} cannot verify chains of uneven length",
            f"pass --attention-backend {working[0]}",
        )
    if backend == "flashinfer" and cfg.enable_deterministic_inference:
        raise LaunchError(
            "with --enable-deterministic-inference, flashinfer's splits would follow the batch",
            f"pass --attention-backend {next(name for name in working if name.startswith('fa'))}",
        )
    if backend == "trtllm_mla" and cfg.speculative_num_draft_tokens > PADDED_CHAIN + 1:
        raise LaunchError(
            "the attention backend trtllm_mla pads every request to the longest chain",
            f"pass {MAX_CHAIN.option} {PADDED_CHAIN}",
        )
    if "fp4" in cfg.kv_cache_dtype:
        raise LaunchError(f"--kv-cache-dtype {cfg.kv_cache_dtype} is not supported", "use fp8_e4m3")


def _ragged_backends(device: str, mla: bool) -> tuple[str, ...]:
    """Those that verify chains whose lengths only the device knows, the best first."""
    if device == "cpu":
        return (ATTENTION_BACKEND,)
    card = get_platform()
    if card.is_sm100:
        return ("trtllm_mla", "fa4") if mla else ("trtllm_mha", "flashinfer", "fa4")
    if card.is_sm90:
        return ("fa3", "fa4") if mla else ("fa3", "flashinfer", "fa4")
    if mla:  # FlashInfer plans latent attention on the host
        return ()
    return ("flashinfer", "fa4") if card.is_sm120 else ("flashinfer", "fa3", "fa4")
