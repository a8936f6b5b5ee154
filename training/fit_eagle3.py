"""Distil an EAGLE-3 head from the shards that sample_conversations.py wrote.

The first shard is held out. The result is a checkpoint that stock SGLang loads.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fitting import TEMPERATURE, arguments, distance, feature_scale, fit, load_shards, pick
from safetensors.torch import save_file
from sample_conversations import LENGTH, TARGET, TARGET_LAYERS
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

DEPTHS = 2  # passes in training. The second reads the head's own hidden state, as later ones will
HOT_TOKENS = 4096  # the commonest, which are all that it drafts
CONVERSATIONS = 6  # in a training step


def head_config(target: Any) -> LlamaConfig:
    config = LlamaConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        max_position_embeddings=target.max_position_embeddings,
        intermediate_size=1024,
        num_hidden_layers=1,
        num_attention_heads=9,
        num_key_value_heads=9,
        tie_word_embeddings=False,
    )
    config.update(
        {
            "architectures": ["LlamaForCausalLMEagle3"],
            "dtype": "bfloat16",
            "draft_vocab_size": HOT_TOKENS,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": TARGET_LAYERS},
        }
    )
    return config


class Head(nn.Module):
    """Parameter names are the checkpoint's. The target's embedding is borrowed, frozen."""

    def __init__(self, target: Any, scale: Tensor, hot: Tensor) -> None:
        super().__init__()
        self.config, width = head_config(target.config), target.config.hidden_size
        self.embedding = target.model.embed_tokens.weight.detach()
        self.scale, self.hot = scale, hot
        self.rotary = llama.LlamaRotaryEmbedding(self.config)
        self.fc = nn.Linear(len(TARGET_LAYERS) * width, width, bias=False)
        self.norm = llama.LlamaRMSNorm(width)
        self.midlayer: Any = llama.LlamaDecoderLayer(self.config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, width, bias=False))

    def forward(self, tokens: Tensor, features: Tensor) -> list[Tensor]:
        """For each depth, the normed states [conversation, position, width]. That of depth d at
        position p has seen the tokens up to p + d + 1."""
        layer, attention = self.midlayer, self.midlayer.self_attn
        state, positions = self.fc(features.flatten(2) * self.scale), torch.arange(LENGTH)
        keys, values = list[Tensor](), list[Tensor]()
        visible, states = [positions <= positions[:, None]], []
        for depth in range(DEPTHS):
            embedded = layer.input_layernorm(self.embedding[tokens.roll(-depth - 1, 1)])
            x = torch.cat([embedded, layer.hidden_norm(state)], dim=-1)
            q, k, v = (
                projection(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = llama.apply_rotary_pos_emb(q, k, *self.rotary(q, positions[None] + depth))
            keys, values = [*keys, k], [*values, v]
            seen = F.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), torch.cat(visible, 1)
            )
            state = state + attention.o_proj(seen.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            states.append(self.norm(state))
            visible.append(positions == positions[:, None])
        return states

    def save(self, folder: Path) -> None:
        weights = self.state_dict() | {"lm_head.weight": self.embedding[self.hot]}
        weights["fc.weight"] = weights["fc.weight"] * self.scale
        weights = {name: value.bfloat16().contiguous() for name, value in weights.items()}
        self.config.save_pretrained(folder)
        save_file(
            weights | {"d2t": self.hot - torch.arange(HOT_TOKENS)}, folder / "model.safetensors"
        )


@torch.autocast("cpu")
def score(head: Head, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss, and the greedy accept length over DEPTHS tokens, within the hot vocabulary."""
    hidden, vocab = batch["hidden"], head.embedding[head.hot]
    at = batch["answer"][:, 1 + DEPTHS :].nonzero().T
    teacher = (hidden[:, :, -1] / TEMPERATURE) @ vocab.T
    losses, right = [], []
    for depth, state in enumerate(head(batch["tokens"], hidden[:, :, :-1])):
        logits, wanted = (
            state[at[0], at[1]] / TEMPERATURE @ vocab.T,
            teacher[at[0], at[1] + depth + 1],
        )
        losses.append(distance(logits, wanted).mean())
        right.append(logits.argmax(-1) == wanted.argmax(-1))
    return torch.stack(losses).mean(), 1 + torch.stack(right).cumprod(0).sum(0).float().mean()


def main() -> None:
    args = arguments(__doc__, steps=2000)
    held_out, *shards = load_shards(args.shards)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
    hot = torch.cat([shard["tokens"].flatten() for shard in shards]).bincount().topk(HOT_TOKENS)
    head = Head(target, feature_scale(shards[0]), hot.indices)
    fit(
        head,
        args,
        loss=lambda step: score(head, pick(shards[step % len(shards)], CONVERSATIONS))[0],
        accept_length=lambda: score(head, pick(held_out, CONVERSATIONS))[1],
    )


if __name__ == "__main__":
    main()
