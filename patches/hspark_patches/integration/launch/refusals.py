"""What HYBRID_SPARK is not shown to be right with. Each stops the launch, by name."""

import os
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.environ import envs

from hspark_kernels.lookup import LONGEST_HISTORY
from hspark_patches.integration import dsa
from sglang_hspark.attention.choice import ANOTHER_ALGORITHM
from sglang_hspark.errors import LaunchError

# ServerArgs fields that must keep their defaults.
FLAGS = (
    "attn_cp_size",  # stock may allow it; our passes do not split their rows among ranks
    "attn_dp_size",
    "dcp_size",  # stock allows it; our passes and self-check take a rank to hold all KV slots
    "dllm_algorithm",  # a diffusion model has no next token to verify
    "enable_dp_attention",
    "enable_hisparse",  # stock has it under EAGLE alone, whose state it relays for a new request
    "enable_pdmux",  # stock's split prefill passes the speculative worker by
    "enable_prefill_cp",  # as attn_cp_size
    "enable_return_aux_hidden_states",  # stock then does not speculate at all
    "enable_two_batch_overlap",  # stock refuses it for uneven chains, and allows it for even ones
    "enable_unified_memory",  # stock allows it; our start-up and draft KV take slots as physical
    "enable_watermark",  # stock has it under EAGLE alone; our sampling would leave the mark out
    "pp_size",  # stock refuses it, but on a prefill server or under SGLANG_ENABLE_PP_SPEC
    "rl_on_policy_target",  # its logprobs must equal a trainer's bit for bit, and ours would not
    "speculative_accept_threshold_acc",  # it changes the output, as does the next
    "speculative_accept_threshold_single",
)
VARIABLES = (
    "SGLANG_RUST_SERVER",  # stock allows it; it would lack our request fields and fixes
    "SGLANG_SIMULATE_ACC_LEN",  # it changes the output
)


def check_flags(server_args: Any) -> None:
    defaults = type(server_args)(model_path=server_args.model_path)
    for field in FLAGS:
        if (getattr(server_args, field) or None) != (getattr(defaults, field) or None):
            raise LaunchError(f"--{field.replace('_', '-')} is not supported", "drop it")
    for name in VARIABLES:
        if (variable := getattr(envs, name)).get() != variable.default:
            raise LaunchError(f"{name} is not supported", "unset it")
    if (mode := os.environ.get("SGLANG_RAGGED_VERIFY_MODE", "compact")) != "compact":
        raise LaunchError(f"SGLANG_RAGGED_VERIFY_MODE={mode} is not supported", "unset it")


def check_model(model: Any) -> None:
    """Our verify pass would drop each of these traits, whichever backend ran it."""
    from sglang.srt.configs.dots3 import Dots3Config
    from sglang.srt.configs.hybrid_arch import (
        hybrid_gdn_config,
        hybrid_kda_config,
        mamba2_config,
        mambaish_config,
    )
    from sglang.srt.configs.model_config import is_deepseek_v4, is_minimax_sparse, is_qwen4_exp
    from sglang.srt.layers.attention.qsa.config import is_qwen_qsa

    config = model.hf_config
    known_state = hybrid_gdn_config(model) or hybrid_kda_config(model) or mamba2_config(model)
    traits = {
        "this kind of recurrent layer": mambaish_config(model) and not known_state,
        "sparse attention": dsa.is_unknown(config)
        or is_minimax_sparse(config)
        or (is_qwen_qsa(config) and not is_qwen4_exp(config))
        or getattr(config, "has_minicpm_sparse_attention", False),
        "Dots 3's attention": isinstance(model.hf_text_config, Dots3Config),
        "dual-chunk attention": getattr(config, "dual_chunk_attention_config", None),
        "a sliding window that keeps the prompt": "UnlimitedOCRForCausalLM" in config.architectures,
        "n-gram embeddings": model.use_ngram_embedding
        or (model.use_engram and not is_deepseek_v4(config)),
        "an encoder": model.is_encoder_decoder,
        "no text generation": not model.is_generation,
    }
    for trait, present in traits.items():
        if present:
            raise LaunchError(f"a model with {trait} is not supported", ANOTHER_ALGORITHM)
    if model.context_len > (longest := LONGEST_HISTORY.value - 1024):
        raise LaunchError(
            f"the context is {model.context_len} tokens, but the lookup reaches only {longest}",
            f"pass --context-length {longest}",
        )


def check_resolved(server_args: Any) -> None:
    dsa.check_flags(server_args)
    cfg = resolving_view(server_args)
    if (graphs := cfg.cuda_graph_config.decode.backend) not in ("full", "disabled"):
        raise LaunchError(
            f"decode steps cannot run in {graphs} CUDA graphs",
            "pass --cuda-graph-backend-decode full",
        )
