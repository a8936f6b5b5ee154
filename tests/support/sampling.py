"""A test that a live server samples from the target."""

import math

import torch
from scipy.stats import kstest

NEAR_TIE = 0.03  # logits are near 10, where float16 moves in steps of 0.008


def assert_greedy(reference, ids, output, logit_bias=0):
    logits = reference.logits(ids, output) + logit_bias
    chosen = logits.gather(1, torch.tensor(output)[:, None])[:, 0]
    assert (logits.amax(-1) - chosen).max() < NEAR_TIE


def assert_sampled_from_target(live, reference, prompts, sampling, tokens=100, slack=0):
    """Each token's place in the target's distribution, spread over its own mass, is uniform
    just when it was drawn from that distribution. Rounding may let in a logit that is `slack`
    below the filters' cut."""
    inputs = [reference.encode(prompt) for prompt in prompts] * 8
    options = {"max_new_tokens": tokens, "ignore_eos": True, **sampling}
    replies = live.server.post("/generate", input_ids=inputs, sampling_params=options).json()
    places, spread = [], torch.Generator().manual_seed(0)
    for ids, reply in zip(inputs, replies, strict=True):
        logits = reference.logits(ids, reply["output_ids"]).double()
        ranked, order = (logits / sampling["temperature"]).softmax(-1).sort(descending=True)
        drawn = order == torch.tensor(reply["output_ids"])[:, None]
        least = ranked[:, sampling.get("top_k", 0) - 1, None]
        least = least.maximum(ranked[:, :1] * sampling.get("min_p", 0))
        nucleus = ranked.cumsum(-1) - ranked <= sampling.get("top_p", 1)
        assert (nucleus & (ranked >= least * math.exp(-slack / sampling["temperature"])))[
            drawn
        ].all()
        kept = nucleus & (ranked >= least)
        ranked = ranked * kept / (ranked * kept).sum(-1, keepdim=True)
        places += ranked.cumsum(-1)[drawn] - ranked[drawn] * torch.rand(tokens, generator=spread)
    # The server's draws depend on how requests met in batches, so the bar leaves room for chance.
    assert kstest(torch.stack(places), "uniform").pvalue > 1e-5
    return replies
