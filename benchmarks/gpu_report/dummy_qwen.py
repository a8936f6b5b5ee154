"""Qwen3-4B's shape with random weights, and a drafter of each kind for it."""

import json
from pathlib import Path
from typing import Any

import torch

DUMMY_WEIGHTS = "sglang.srt.model_loader.weight_utils.initialize_dummy_weights"
TARGET = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,  # tied random weights would repeat one token
}
# Qwen3.5-4B's, in which three layers of four are gated delta. It carries its MTP head.
DELTA = TARGET | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
}


def drafter_of(kind: str, target: dict[str, Any]) -> dict[str, Any]:
    """Its config. Each has the size that is usual for its kind."""
    layers = target["num_hidden_layers"]
    tapped = list(range(1, layers, 8))
    taps = {"mask_token_id": target["vocab_size"] - 1, "target_layer_ids": tapped}
    block = {"num_hidden_layers": len(tapped), "num_target_layers": layers}
    own = {
        "dspark": block
        | taps
        | {
            "architectures": ["Qwen3DSparkModel"],
            "block_size": 7,
            "markov_rank": min(256, target["hidden_size"]),
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        },
        "dflash": block
        | {"architectures": ["DFlashDraftModel"], "block_size": 16, "dflash_config": taps},
        "eagle3": {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": 32000,
            "eagle_config": {
                "eagle_aux_hidden_state_layer_ids": sorted({0, layers // 2, layers - 2})
            },
        },
    }
    return target | own[kind]


def write_models(folder: Path, changes: dict[str, Any], kind: str = "dspark") -> list[str]:
    """The flags that serve them. `changes` are to the target's shape, which the drafter follows."""
    configs = {"target": (DELTA if kind == "mtp" else TARGET) | changes}
    flags = ["--model-path", str(folder / "target"), "--load-format", "dummy"]
    if kind != "mtp":
        configs["drafter"] = drafter_of(kind, configs["target"])
        flags += ["--speculative-draft-model-path", str(folder / "drafter")]
    for name, config in configs.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return flags


def draw_weights(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """In place of SGLang's dummy weights, which are so small that every token is the same one."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 1.0 if "embed" in name else 0.02)
