"""Traces for tests: the shipped ones, and made-up edits with a drafter of known skill."""

import random
from pathlib import Path

import torch

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.config import HSPARK
from sglang_hspark.policy.policy import Policy
from sglang_hspark.replay.files import Trace
from sglang_hspark.replay.replay import Totals, shape_for, steps

EXAMPLES = Path(__file__).parents[2] / "examples"
SHIPPED_TRACES, H100_FILE = EXAMPLES / "traces.jsonl.gz", EXAMPLES / "h100-qwen3-4b.json"
MOE_FILE = EXAMPLES / "h100-qwen3-30b-a3b.json"
H100, MOE = CostCurve.load(H100_FILE), CostCurve.load(MOE_FILE)
# Like a small model's on two cores.
CPU = CostCurve(
    base_ms=22,
    per_request_ms=1,
    per_context_token_ms=0.003,
    per_row_context_token_ms=0.0003,
    verify_tokens=[0, 8, 256],
    verify_ms=[0, 4, 300],
    draft_requests=[1, 16],
    draft_ms=[8, 60],
    tier_tokens=1,
)


def trace_of(prompt, output, skill=0.8, seed=0, gamma=7):
    """The drafter has each token right with the chance `skill`, and says so."""
    rng = random.Random(seed)
    drafted = [token if rng.random() < skill else 0 for token in output] + [0] * gamma
    return Trace(
        prompt_ids=prompt,
        output_ids=output,
        draft_ids=[drafted[at : at + gamma] for at in range(len(output))],
        draft_confidence=[[skill] * gamma] * len(output),
    )


def edit(seed, lines=60, skill=0.8):
    """A file of lines that share their phrases, of which a few are changed, added or dropped."""
    rng = random.Random(seed)
    phrases = [rng.choices(range(1, 3000), k=rng.randint(2, 5)) for _ in range(25)]

    def line():
        return [*rng.choice(phrases), rng.randrange(1, 3000), *rng.choice(phrases)]

    old = [line() for _ in range(lines)]
    new = [
        rng.choices([own, [*own[:-1], 3001], own + line() + line(), []], [20, 2, 1, 1])[0]
        for own in old
    ]
    prompt, output = ([token for own in text for token in own] for text in (old, new))
    return trace_of(prompt, output, skill, seed)


def replayed(traces, batch=1, config=HSPARK, curve=H100, kind=Policy, **options):
    shape = shape_for(traces, batch, config.chain)
    with torch.inference_mode():
        return list(steps(kind(shape, curve, torch.device("cpu"), config, **options), traces))


def totals_of(*args, **options):
    totals = Totals()
    for step in replayed(*args, **options):
        totals.add(step)
    return totals
