"""What the scripts that distil a drafter share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import trange

TEMPERATURE = 0.7  # of both distributions in the loss: serving favours the likeliest tokens
Shard = dict[str, Tensor]


def arguments(description: str | None, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("shards", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=steps)
    torch.manual_seed(0)
    return parser.parse_args()


def load_shards(folder: Path) -> list[Shard]:
    return [load_file(path) for path in sorted(folder.glob("*.safetensors"))]


def pick(shard: Shard, conversations: int) -> Shard:
    rows = torch.randperm(len(shard["tokens"]))[:conversations]
    return {name: value[rows] for name, value in shard.items()}


def feature_scale(shard: Shard) -> Tensor:
    """Brings each of the target's features to about 1."""
    features = shard["hidden"][:32, 1:, :-1].flatten(2).float()
    return features.square().mean((0, 1)).rsqrt().bfloat16()


def distance(logits: Tensor, teacher: Tensor) -> Tensor:
    """Cross-entropy to the teacher's eight likeliest tokens."""
    likeliest, ids = teacher.topk(8)
    return -(likeliest.float().softmax(-1) * logits.log_softmax(-1).gather(-1, ids)).sum(-1)


def fit(
    drafter: Any,
    args: argparse.Namespace,
    loss: Callable[[int], Tensor],
    accept_length: Callable[[], Tensor],
) -> None:
    """`loss` is given the step's number. `accept_length` is taken on text that was held out."""
    named = dict(drafter.named_parameters())
    matrices = [p for name, p in named.items() if p.ndim == 2 and "head" not in name]
    rest = [p for p in named.values() if all(p is not m for m in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=4e-3, weight_decay=0.01, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 50, 1, 1.5 * (1 - step / args.steps))
        )
        for optimizer in optimizers
    ]
    progress = trange(args.steps, mininterval=30)
    for step in progress:
        loss(step).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if (step + 1) % 250 == 0 or step + 1 == args.steps:
            with torch.no_grad():
                lengths = torch.stack([accept_length() for _ in range(3)])
            progress.set_postfix(held_out_accept_length=float(lengths.mean()))
            drafter.save(args.checkpoint)
