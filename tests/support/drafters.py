"""A tiny drafter of each kind, in its published layout, for a tiny Qwen3 target.

Those that are given each next token lean on it as the target does, so they are right in part. Their
other layers are random, so that every hidden state and KV slot moves their confidence.
"""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, Qwen2Config, Qwen3Config

from support.tiny import CONTEXT, END, MASK, VOCAB

DEPTH = 3  # tokens, for those that draft one a pass
CHAIN = "--speculative-num-steps", DEPTH, "--speculative-eagle-topk", 1
CHAIN += "--speculative-num-draft-tokens", DEPTH + 1
BLOCK = 6  # DFlash's, with the anchor
HOT = 128  # the tokens that EAGLE-3's head covers


def _layers(config_class, target, **changes):
    """The config and the weights of a model with one layer."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": target.config.hidden_size,
        "head_dim": target.config.head_dim,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.05,
        "eos_token_id": END,
        "tie_word_embeddings": False,
    }
    model = AutoModel.from_config(config_class(**shape | changes))
    weights = model.state_dict()
    del weights["embed_tokens.weight"]
    return model.config.to_dict(), weights


def _renamed(weights, old, new):
    return {name.replace(old, new): weight for name, weight in weights.items()}


def _mixer(width, token_first=True):
    """From a token's embedding and a hidden state, mostly to the first."""
    parts = [torch.eye(width), torch.randn(width, width) * 0.1 / width**0.5]
    return torch.cat(parts if token_first else parts[::-1], dim=1)


def eagle(target):
    config, weights = _layers(LlamaConfig, target)
    width = config["hidden_size"]
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights |= {"fc.weight": _mixer(width), "fc.bias": torch.zeros(width)}
    weights["embed_tokens.weight"] = torch.randn(VOCAB, width)  # never to reach the target
    return config | {"architectures": ["LlamaForCausalLMEagle"]}, weights


def eagle3(target):
    """Its token comes in through attention alone, so each row looks mostly at itself."""
    config, weights = _layers(LlamaConfig, target, num_key_value_heads=4)
    width, size = config["hidden_size"], config["head_dim"]
    spread = torch.block_diag(*[torch.eye(size, width // 4)] * 4)
    for part, scale in {"q": 4 * (size / 16) ** 0.5, "k": 1, "v": 1}.items():
        noise = torch.randn_like(spread) * 0.1 / width**0.5
        weights[f"layers.0.self_attn.{part}_proj.weight"] = torch.cat([spread * scale, noise], 1)
    weights["layers.0.self_attn.o_proj.weight"] = spread.T
    weights["layers.0.hidden_norm.weight"] = torch.ones(width)
    hot = target.lm_head.weight.norm(dim=1).topk(HOT).indices.flip(0)
    weights |= {
        "fc.weight": torch.randn(width, 2 * width) * 0.1 / width**0.5,
        "lm_head.weight": target.lm_head.weight[hot],
        "d2t": hot - torch.arange(HOT),
        "t2d": torch.isin(torch.arange(VOCAB), hot),
    }
    config |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": HOT,
        "max_position_embeddings": 128,  # published ones have a shorter window too
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
    }
    return config, _renamed(weights, "layers.0", "midlayer")


def mtp(target):
    """MiMo's."""
    config, weights = _layers(Qwen2Config, target)
    width = config["hidden_size"]
    weights = _renamed(weights, "layers.0.", "")
    weights["final_layernorm.weight"] = weights.pop("norm.weight")
    weights |= {f"{part}_layernorm.weight": torch.ones(width) for part in ("token", "hidden")}
    weights["input_proj.weight"] = _mixer(width, token_first=False)
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    return config, {f"model.mtp_layers.0.{name}": weight for name, weight in weights.items()}


def multi_layer(target):
    """Step 3.5's, whose layers SGLang expects to follow 45 of the model's own."""
    weights, first = {"model.embed_tokens.weight": target.model.embed_tokens.weight}, 45
    for depth in range(DEPTH):
        config, own = _layers(Qwen3Config, target)
        own, width = _renamed(own, "layers.0.", ""), config["hidden_size"]
        own["transformer.shared_head.norm.weight"] = own.pop("norm.weight")
        own["transformer.shared_head.output.weight"] = target.lm_head.weight
        own |= {"enorm.weight": torch.ones(width), "hnorm.weight": torch.ones(width)}
        own["eh_proj.weight"] = _mixer(width)
        for name, weight in own.items():  # its norms add 1 to their weights
            weights[f"model.layers.{first + depth}.{name}"] = weight - ("norm" in name) * 1
    layers = first + DEPTH
    shape = "vocab_size hidden_size head_dim intermediate_size num_attention_heads eos_token_id"
    return {name: config[name] for name in shape.split()} | {
        "architectures": ["Step3p5ForCausalLM"],
        "model_type": "step3p5",
        "num_hidden_layers": first,
        "num_nextn_predict_layers": DEPTH,
        "num_attention_groups": 2,
        "max_position_embeddings": CONTEXT,
        "layer_types": ["full_attention"] * layers,
        "attention_other_setting": {"num_attention_heads": 4, "num_attention_groups": 2},
        "rope_theta": [10000.0] * layers,
        "partial_rotary_factors": [1.0] * layers,
        "moe_layers_enum": "3",
        "swiglu_limits_shared": None,
        "use_head_wise_attn_gate": False,
    }, weights


def dflash(target, architecture="DFlashDraftModel", **own):
    config, weights = _layers(Qwen3Config, target, initializer_range=0.2)
    width = config["hidden_size"]
    weights["hidden_norm.weight"] = torch.ones(width)
    weights["fc.weight"] = torch.randn(width, 2 * width) / 10
    weights["norm.weight"] *= 0.5
    return config | {
        "architectures": [architecture],
        "block_size": BLOCK,
        "num_target_layers": target.config.num_hidden_layers,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1], **own},
    }, weights


def dflash2(target):
    config, weights = dflash(target, "DFlash2DraftModel", selector_rank=8, selector_top_k=4)
    for name in ("predecessor", "successor"):
        weights[f"candidate_selector.{name}_codebook"] = torch.randn(VOCAB, 8)
    projection = torch.randn(8, config["hidden_size"]) / 8
    return config, weights | {"candidate_selector.hidden_projection.weight": projection}


def domino(target):
    own = {"shift_label": True, "pure_draft_prefix_len": 1, "gru_hidden_dim": 16, "emb_dim": 16}
    config, weights = dflash(target, projector_type="domino", **own)
    width = config["hidden_size"]
    shapes = {
        "prefix_gru.weight_ih_l0": (48, width),
        "prefix_gru.weight_hh_l0": (48, 16),
        "embed_proj.0.weight": (16, width + 16),
        "embed_proj.2.weight": (VOCAB, 16),
    }
    return config, weights | {name: torch.randn(shape) / 4 for name, shape in shapes.items()}


def lilicorr(target):
    own = {"candidate_topk": 4, "hidden_size": 0, "num_layers": 1, "num_heads": 2, "mlp_ratio": 1}
    own |= {"factor_dim": 8, "vector_eps": 1e-6, "logit_scale": 4}
    own = {f"lilicorr_{name}": value for name, value in own.items()}
    config, weights = dflash(target, "LiLiCorrDraftModel", **own)
    width = config["hidden_size"]
    square = "pass_hidden_proj feature_mlp.down_proj context_proj layers.0.attn.out_proj"
    square += " layers.0.mlp.up_proj layers.0.mlp.down_proj"
    linear = dict.fromkeys(square.split(), (width, width))
    linear |= {"feature_mlp.up_proj": (width, 5), "factor_input_proj": (width, 3 * width)}
    linear |= dict.fromkeys(("out_head", "in_head", "anchor_out_head"), (8, width))
    shapes = {f"{name}.weight": shape for name, shape in linear.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    norms = "output", "anchor", "layers.0.attn", "layers.0.mlp"
    shapes |= {f"{name}_norm.weight": (width,) for name in norms} | {
        "feature_norm.weight": (5,),
        "feature_norm.bias": (5,),
        "slot_embedding": (1, 1, BLOCK - 1, 1, width),
        "rank_embedding": (1, 1, 1, 4, width),
        "relative_slot_bias": (2, 2 * BLOCK - 1),
        "same_slot_bias": (2,),
        "layers.0.attn.in_proj_weight": (3 * width, width),
        "layers.0.attn.in_proj_bias": (3 * width,),
    }
    head = {name: torch.randn(shape) / 8 + ("norm" in name) for name, shape in shapes.items()}
    return config, weights | {f"lilicorr.{name}": weight for name, weight in head.items()}


BUILDERS = {
    builder.__name__: builder
    for builder in (eagle, eagle3, mtp, multi_layer, dflash, dflash2, domino, lilicorr)
}
LABELS = dict.fromkeys(BUILDERS, "dflash") | {"eagle": "eagle", "eagle3": "eagle3"}
LABELS |= dict.fromkeys(("mtp", "multi_layer", "gemma"), "mtp")


def save(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    tensors = {name: weight.detach().clone().contiguous() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors")


def flags_for(kind, models):
    """Those that name such a drafter for the `target` in the folder `models`."""
    if kind == "dspark":  # it is built with the target
        return "--speculative-draft-model-path", models / "drafter"
    if not (folder := models / kind).exists():
        torch.manual_seed(1)
        save(folder, *BUILDERS[kind](AutoModelForCausalLM.from_pretrained(models / "target")))
    flags = "--speculative-draft-model-path", folder
    flags += CHAIN * (LABELS[kind] != "dflash")
    return flags + ("--enable-multi-layer-eagle",) * (kind == "multi_layer")
