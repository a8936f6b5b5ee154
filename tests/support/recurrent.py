"""Tiny random models with recurrent layers, in their published layouts.

Like the tiny target they lean on their last token, so greedy text falls into cycles. Their states
fade over hundreds of tokens, so that a row wrongly kept or lost moves every later logit.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    KimiLinearConfig,
    KimiLinearForCausalLM,
    NemotronHConfig,
    NemotronHForCausalLM,
    Qwen2VLImageProcessor,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from support.drafters import _mixer, _renamed
from support.tiny import CONTEXT, END, WIDTH, _tokenizer, save_drafter

VISION = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"  # stands for one in a prompt


def _shape(tokenizer, head_size):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head_size,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.05,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    }


def _lean_and_remember(model, tokenizer, head_size, voice):
    """`voice` is the weight of the context. Much more of it, and the text has no cycles."""
    model.get_input_embeddings().weight.normal_(0, 1.0)
    model.lm_head.weight.normal_(0, 0.4)
    printable = tokenizer.encode(bytes(range(32, 127)).decode())
    model.lm_head.weight[[i for i in range(len(tokenizer)) if i not in printable]] = 0
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-7, -5)
        elif name.endswith(("dt_bias", "conv1d.weight")):
            weight.normal_(0, 0.5)
        elif name.endswith(("in_proj_b.weight", "b_proj.weight")):
            weight.normal_(0, 0.1)
        elif name.endswith(("out_proj.weight", "o_proj.weight")):
            weight.normal_(0, voice * (16 / head_size) ** 0.5)


def _rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def _add_head(folder, head):
    _rewrite(folder, lambda weights: weights | {f"mtp.{name}": own for name, own in head.items()})


def _save(folder, model, tokenizer, without, **published):
    """Transformers reads the `published` fields, but writes others that SGLang does not know."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(config | published))


def _seeing(folder, classes, head_size, pairs, **text):
    """A model with a vision tower, whose M-RoPE turns so many `pairs` of a head's numbers."""
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    tokenizer.add_tokens(list(VISION.values()), special_tokens=True)
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3],
        "mrope_interleaved": True,
    }
    tower = {
        "depth": 1,
        "hidden_size": 2 * head_size,
        "num_heads": 2,
        "intermediate_size": 64,
        "out_hidden_size": WIDTH,
        "num_position_embeddings": 16,
        "initializer_range": 0.1,
        "deepstack_visual_indexes": [],
    }
    ids = {field: tokenizer.convert_tokens_to_ids(token) for field, token in VISION.items()}
    text |= _shape(tokenizer, head_size)
    model = classes[0](classes[1](text_config=text, vision_config=tower, **ids))
    _lean_and_remember(model, tokenizer, head_size, voice=0.1)
    model.save_pretrained(folder)
    patches = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    images, videos = Qwen2VLImageProcessor(**patches), Qwen3VLVideoProcessor(**patches)
    Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)
    return model


@torch.no_grad()
def vision(folder, head_size=16):
    """Qwen3-VL, which has Qwen3.5's M-RoPE and tower, but no recurrent layers."""
    classes = Qwen3VLForConditionalGeneration, Qwen3VLConfig
    _seeing(folder, classes, head_size, head_size // 2, num_hidden_layers=2)
    return folder


@torch.no_grad()
def gated_delta(folder, head_size=16):
    """Qwen3.5, with M-RoPE, a vision tower and an MTP head."""
    text = {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
        "partial_rotary_factor": 0.5,
    }
    classes = Qwen3_5ForConditionalGeneration, Qwen3_5Config
    model = _seeing(folder, classes, head_size, head_size // 4, **text)

    layer = model.model.language_model.layers[-1].state_dict()
    head = {f"layers.0.{name}": weight.clone() for name, weight in layer.items()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"{norm}.weight"] = torch.zeros(WIDTH)  # they add 1 to their weights
    head["fc.weight"] = _mixer(WIDTH)
    _add_head(folder, head)
    return folder


@torch.no_grad()
def mamba2(folder, head_size=16):
    """Nemotron-H, with an MTP head."""
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    layers = {"hybrid_override_pattern": "M-*M", "mtp_hybrid_override_pattern": "*"}
    own = {"mamba_num_heads": 4, "mamba_head_dim": head_size, "ssm_state_size": head_size}
    own |= {"n_groups": 2, "chunk_size": 64, "num_nextn_predict_layers": 1}
    model = NemotronHForCausalLM(NemotronHConfig(**_shape(tokenizer, head_size) | layers | own))
    _lean_and_remember(model, tokenizer, head_size, voice=0.012)
    without = "layers_block_type", "mtp_layers_block_type"
    _save(folder, model, tokenizer, without, **layers, mamba_n_groups=2)

    head = {name: weight.clone() for name, weight in model.model.layers[2].state_dict().items()}
    head |= {f"{norm}.weight": torch.ones(WIDTH) for norm in ("enorm", "hnorm", "final_layernorm")}
    head["eh_proj.weight"] = _mixer(WIDTH)
    _add_head(folder, {f"layers.0.{name}": weight for name, weight in head.items()})
    return folder


@torch.no_grad()
def kda(folder, head_size=16):
    """Kimi Linear, with latent attention and no experts. Its DSpark is in the folder `drafter`."""
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    linear = {"kda_layers": [1, 3], "full_attn_layers": [2], "short_conv_kernel_size": 4}
    published = {
        "linear_attn_config": linear | {"head_dim": head_size, "num_heads": 4},
        "first_k_dense_replace": 3,
        "mla_use_nope": True,
    }
    config = KimiLinearConfig(
        **_shape(tokenizer, head_size) | published | {"num_key_value_heads": 4},
        num_hidden_layers=3,
        kv_lora_rank=4 * head_size,
        qk_nope_head_dim=head_size,
        qk_rope_head_dim=head_size // 2,
        v_head_dim=head_size,
        pad_token_id=None,
        bos_token_id=None,
    )
    model = KimiLinearForCausalLM(config).eval()
    _lean_and_remember(model, tokenizer, head_size, voice=0.03)
    _save(folder, model, tokenizer, ("layer_types", "mlp_layer_types"), **published)
    _rewrite(folder, lambda weights: _renamed(weights, "block_sparse_moe", "mlp"))
    save_drafter(folder, model)
    return folder
