"""Let the target talk to itself, and keep the hidden states that a drafter learns from.

The model writes both sides: it finishes a user's opening words by sampling, then answers.
No data set is involved, so any other prompt is one that the drafter was not trained on.
"""

import argparse
import random
from collections import deque
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tqdm import trange
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_LAYERS = [14, 24, 28]
LENGTH = 288
QUESTION_TOKENS = 40
OPENERS = (
    "What|What is|What are the|What would|How|How do I|How can|How does|How many|Why|Why do|Who|"
    "When|Which|Can you|Can you explain|Could you|Explain|Describe|Compare|List|Give me|Tell me|"
    "Suggest|Discuss|Imagine|Suppose|If|I need|I want to|I am|Help me|Write a|Write a short|"
    "Write an email|Write a story|Write a Python|Write a function|Implement|Create a|Solve|Is"
)


def _opener() -> str:
    return random.choice(OPENERS.split("|"))


class LockstepAttention:
    """Attention for rows that all advance one token at a time, over a cache allocated once."""

    def __init__(self) -> None:
        self.position = 0
        self.cache: dict[int, torch.Tensor] = {}

    def __call__(
        self, layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, None]:
        rows, kv_heads, _one, size = k.shape
        if layer.layer_idx not in self.cache:
            self.cache[layer.layer_idx] = k.new_empty(2, rows, kv_heads, LENGTH, size)
        keys, values = self.cache[layer.layer_idx][:, :, :, : self.position + 1]
        keys[:, :, -1:], values[:, :, -1:] = k, v
        out = F.scaled_dot_product_attention(q.reshape(rows, kv_heads, -1, size), keys, values)
        return out.reshape(rows, 1, -1, size), None


class Conversation:
    """One row's turn-taking: which tokens are dictated, and how freely the rest are drawn."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.answer_temperature = random.choice([0.0, 0.0, 0.6])
        self.answering = False
        self.question_length = 0
        opening = [{"role": "user", "content": _opener()}]
        text = tokenizer.apply_chat_template(opening, tokenize=False)
        self.dictated = deque(tokenizer.encode(text.removesuffix("<|im_end|>\n")))

    @property
    def temperature(self) -> float:
        return self.answer_temperature if self.answering else 1.0

    def advance(self, drawn: int) -> tuple[int, bool]:
        """The next token, and whether the model wrote it as part of an answer."""
        if self.dictated:
            return self.dictated.popleft(), False
        ended = drawn == self.tokenizer.eos_token_id
        if self.answering:
            if ended:
                self._hand_over(f"\n<|im_start|>user\n{_opener()}")
            return drawn, True
        self.question_length += 1
        asked = self.tokenizer.decode(drawn).endswith((".", "?"))
        if ended or asked or self.question_length >= QUESTION_TOKENS:
            self._hand_over(("" if ended else "<|im_end|>") + "\n<|im_start|>assistant\n")
        return drawn, False

    def _hand_over(self, text: str) -> None:
        self.dictated.extend(self.tokenizer.encode(text))
        self.answering, self.question_length = not self.answering, 0


@torch.inference_mode()
def sample_shard(
    model: Any, tokenizer: Any, attention: LockstepAttention, rows: int
) -> dict[str, torch.Tensor]:
    conversations = [Conversation(tokenizer) for _ in range(rows)]
    width = model.config.hidden_size
    tokens = torch.empty(rows, LENGTH, dtype=torch.int64)
    answer = torch.empty(rows, LENGTH, dtype=torch.bool)
    hidden = torch.empty(rows, LENGTH, len(TARGET_LAYERS) + 1, width, dtype=model.dtype)
    drawn = [0] * rows
    for at in range(LENGTH):
        step = torch.tensor([c.advance(t) for c, t in zip(conversations, drawn, strict=True)])
        tokens[:, at], answer[:, at] = step.T
        attention.position = at
        out = model(
            tokens[:, at, None],
            position_ids=torch.tensor([[at]]),
            use_cache=False,
            output_hidden_states=True,
        )
        kept = [out.hidden_states[i + 1] for i in TARGET_LAYERS] + [out.hidden_states[-1]]
        hidden[:, at] = torch.cat(kept, dim=1)
        logits, candidates = out.logits[:, 0].topk(40)
        temperature = torch.tensor([[c.temperature] for c in conversations])
        gumbel = -torch.empty(logits.shape).exponential_().log()
        choice = (logits + temperature * gumbel).argmax(-1, keepdim=True)
        drawn = candidates.gather(1, choice).flatten().tolist()
    return {"tokens": tokens, "answer": answer, "hidden": hidden}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives 0.25 GB a shard")
    parser.add_argument("--shards", type=int, default=24)
    parser.add_argument("--rows", type=int, default=192, help="conversations in a shard")
    args = parser.parse_args()

    attention = LockstepAttention()
    AttentionInterface.register("lockstep", attention)
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(
        TARGET, dtype=torch.bfloat16, attn_implementation="lockstep"
    )
    args.folder.mkdir(parents=True, exist_ok=True)
    for shard in trange(args.shards, unit="shard"):
        random.seed(shard)
        torch.manual_seed(shard)
        tensors = sample_shard(model, tokenizer, attention, args.rows)
        save_file(tensors, args.folder / f"{shard:03}.safetensors")


if __name__ == "__main__":
    main()
