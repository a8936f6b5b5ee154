"""Qwen3-4B's shape with random weights, and a drafter of five such layers."""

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
DRAFTER = TARGET | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "block_size": 7,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "num_target_layers": 36,
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def launch_flags(folder: Path, requests: int, tokens_each: int) -> list[str]:
    for name, config in {"target": TARGET, "drafter": DRAFTER}.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return [
        *("--model-path", str(folder / "target"), "--load-format", "dummy"),
        *("--speculative-draft-model-path", str(folder / "drafter"), "--skip-tokenizer-init"),
        *("--max-running-requests", str(requests), "--cuda-graph-backend-prefill", "disabled"),
        *("--max-total-tokens", str(requests * tokens_each)),
    ]


def draw_weights(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """In place of SGLang's dummy weights, which are so small that every token is the same one."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 1.0 if "embed" in name else 0.02)
