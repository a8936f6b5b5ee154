"""Distil a one-layer DSpark drafter from the shards that sample_conversations.py wrote.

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
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

BLOCK = 7
MASK_TOKEN = 16  # <empty_output>, which conversations never contain
MARKOV_RANK = 32
CONVERSATIONS, ANCHORS = 12, 48  # in a training step; anchors are per conversation
COMMON_TOKENS = 3072  # the softmax covers these, the step's own tokens and a few at random
DRAFTED_TOKENS = 16384  # it is seldom right about a rarer one, so a CPU leaves those out


def drafter_config(target: Any) -> Qwen3Config:
    config = Qwen3Config(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        max_position_embeddings=target.max_position_embeddings,
        intermediate_size=1344,
        num_hidden_layers=1,
        num_attention_heads=9,
        num_key_value_heads=9,
        head_dim=64,
    )
    config.update(
        {
            "architectures": ["Qwen3DSparkModel"],
            "dtype": "bfloat16",
            "block_size": BLOCK,
            "mask_token_id": MASK_TOKEN,
            "target_layer_ids": TARGET_LAYERS,
            "num_target_layers": target.num_hidden_layers,
            "markov_rank": MARKOV_RANK,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
            "common_tokens": DRAFTED_TOKENS,
        }
    )
    return config


class Drafter(nn.Module):
    """Parameter names are the checkpoint's. The target's tied embedding is borrowed, frozen."""

    def __init__(self, target: Any, feature_scale: Tensor) -> None:
        super().__init__()
        self.config = drafter_config(target.config)
        width, vocab = target.config.hidden_size, target.config.vocab_size
        self.embedding = target.model.embed_tokens.weight.detach()
        self.feature_scale = feature_scale
        self.rotary = qwen3.Qwen3RotaryEmbedding(self.config)
        self.fc = nn.Linear(len(TARGET_LAYERS) * width, width, bias=False)
        self.hidden_norm, self.norm = qwen3.Qwen3RMSNorm(width), qwen3.Qwen3RMSNorm(width)
        self.layers: Any = nn.ModuleList([qwen3.Qwen3DecoderLayer(self.config, 0)])
        directions = torch.pca_lowrank(self.embedding.float(), MARKOV_RANK)[0]
        self.markov_head: Any = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding.from_pretrained(directions * vocab**0.5 / 2, False),
                "markov_w2": nn.Embedding.from_pretrained(torch.zeros(vocab, MARKOV_RANK), False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + MARKOV_RANK, 1)})

    def _heads(self, x: Tensor, norm: Any = None, positions: Tensor | None = None) -> Tensor:
        x = x.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
        if positions is None:
            return x
        cos, sin = (part[:, None] for part in self.rotary(x, positions))
        x = norm(x).to(x.dtype)
        return x * cos + qwen3.rotate_half(x) * sin

    def forward(
        self, tokens: Tensor, features: Tensor, positions: Tensor, anchors: Tensor, offsets: Tensor
    ) -> Tensor:
        """Hidden states [conversation, anchor, offset, width] for some offsets of each block.

        With one layer no offset reads another's output, so the rest need not be computed.
        """
        layer, attention = self.layers[0], self.layers[0].self_attn
        count = anchors.shape[1]
        block = F.pad(tokens.gather(1, anchors)[..., None], (0, BLOCK - 1), value=MASK_TOKEN)
        block_at = positions.gather(1, anchors)[..., None] + torch.arange(BLOCK)
        x = self.embedding[block]
        normed = layer.input_layernorm(x)
        context = self.hidden_norm(self.fc(features.flatten(2) * self.feature_scale))
        memory = torch.cat([context, normed.flatten(1, 2)], dim=1).bfloat16()
        memory_at = torch.cat([positions, block_at.flatten(1)], dim=1)
        own_block = torch.eye(count, dtype=torch.bool).repeat_interleave(BLOCK, dim=1)
        before = torch.arange(LENGTH) < anchors[..., None]
        visible = torch.cat([before, own_block.expand(len(tokens), -1, -1)], dim=-1)
        queries = attention.q_proj(normed[:, :, offsets].flatten(1, 2))
        attended = F.scaled_dot_product_attention(
            self._heads(queries, attention.q_norm, block_at[:, :, offsets].flatten(1)),
            self._heads(attention.k_proj(memory), attention.k_norm, memory_at),
            self._heads(attention.v_proj(memory)),
            attn_mask=visible.repeat_interleave(len(offsets), dim=1)[:, None],
        )
        attended = attention.o_proj(attended.transpose(1, 2).flatten(2))
        x = x[:, :, offsets] + attended.unflatten(1, (count, -1))
        return self.norm(x + layer.mlp(layer.post_attention_layernorm(x)))

    def save(self, folder: Path) -> None:
        weights = self.state_dict()
        weights["fc.weight"] = weights["fc.weight"] * self.feature_scale
        self.config.save_pretrained(folder)
        weights = {name: value.bfloat16().contiguous() for name, value in weights.items()}
        save_file(weights, folder / "model.safetensors")


@torch.autocast("cpu")
def score(
    drafter: Drafter, batch: dict[str, Tensor], offsets: Tensor, vocab: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and the greedy accept length over `offsets`, at random anchors in answers."""
    tokens, hidden = batch["tokens"], batch["hidden"]
    anchors = (batch["answer"][:, 1 : 1 - BLOCK] + 1e-6).multinomial(ANCHORS)
    # A gap in the positions shows the drafter distances far beyond the shards' length.
    cut = torch.randint(8, 64, (len(tokens), 1))
    gap = (torch.rand(len(tokens), 1) ** 4 * 7800).long()
    positions = torch.arange(LENGTH) + gap * (torch.arange(LENGTH) >= cut)
    state = drafter(tokens, hidden[:, :, :-1], positions, anchors, offsets)

    at = torch.arange(len(tokens))[:, None, None], anchors[..., None] + offsets
    state = torch.cat([state, drafter.markov_head.markov_w1(tokens[at])], dim=-1)
    head = drafter.embedding[vocab]
    logits = state / TEMPERATURE @ torch.cat([head, drafter.markov_head.markov_w2(vocab)], 1).T
    teacher = (hidden[:, :, -1][at] / TEMPERATURE) @ head.T

    # A confidence is conditional: it is only ever used when the tokens before it were accepted.
    right = (logits.argmax(-1) == teacher.argmax(-1)).float()
    reached = F.pad(right, (1, -1), value=1.0).cumprod(-1)
    confidence = drafter.confidence_head["proj"](state)[..., 0].float()
    doubt = F.binary_cross_entropy_with_logits(confidence, right, weight=reached)
    loss = (distance(logits, teacher) * torch.exp(-offsets / 2)).mean() + doubt / 2
    return loss, 1 + right.cumprod(-1).sum(-1).mean()


def main() -> None:
    args = arguments(__doc__, steps=3500)
    held_out, *shards = load_shards(args.shards)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
    drafter = Drafter(target, feature_scale(shards[0]))
    everything, block = torch.arange(target.config.vocab_size), torch.arange(BLOCK)
    counts = torch.cat([shard["tokens"].flatten() for shard in shards]).bincount()
    common = counts.topk(COMMON_TOKENS).indices

    def loss(step: int) -> Tensor:
        batch = pick(shards[step % len(shards)], CONVERSATIONS)
        offsets = torch.tensor([0, 1, 2, 3 + step % (BLOCK - 3)])
        rare = torch.randint(len(everything), (256,))
        vocab = torch.cat([common, batch["tokens"].flatten(), rare]).unique()
        return score(drafter, batch, offsets, vocab)[0]

    def accept_length() -> Tensor:
        return score(drafter, pick(held_out, CONVERSATIONS), block, everything)[1]

    fit(drafter, args, loss, accept_length)


if __name__ == "__main__":
    main()
