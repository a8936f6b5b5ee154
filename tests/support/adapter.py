"""A random LoRA adapter in PEFT's format."""

import json

import torch
from safetensors.torch import save_file

RANK, TARGETS = 4, ["embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj", "lm_head"]


@torch.no_grad()
def adapt(model, folder):
    """Saves one, and merges it into the `model`."""
    torch.manual_seed(0)
    weights = {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(TARGETS)):
            embeds = name.endswith("embed_tokens")
            weight = layer.weight.T if embeds else layer.weight
            a = torch.randn(RANK, weight.shape[1]) * 0.2
            b = torch.randn(len(weight), RANK) * 0.2
            weight += b @ a
            key = "lora_embedding_{}" if embeds else "lora_{}.weight"
            for part, own in (("A", a), ("B", b)):
                weights[f"base_model.model.{name}.{key.format(part)}"] = own
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
