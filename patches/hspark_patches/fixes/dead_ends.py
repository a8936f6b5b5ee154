"""Keeps the server alive when a request has ruled out every token, as `min_new_tokens` does beside
a grammar that can only end.

Such a row's probabilities are NaN, on which SGLang's sampler fails an assertion. Here its tokens
become equally likely, so a grammar refuses the one drawn and that request alone is aborted, as a
greedy one is. Only prefills need this, since our own sampler always draws a token of the
vocabulary. This goes when SGLang's sampler does too.
"""

from typing import Any

import torch
from torch import Tensor

from sglang_hspark.hooks import Hook


def _open_dead_ends(result: None, info: Any, logits: Tensor) -> None:
    penalizers = info.penalizer_orchestrator  # with overlap, their sum stands in for them
    penalised = info.acc_additive_penalties is not None or (penalizers and penalizers.is_required)
    if info.grammars or penalised:
        logits.masked_fill_(logits.amax(-1, keepdim=True) == -torch.inf, 0)


_INFO = "srt.sampling.sampling_batch_info.SamplingBatchInfo"
HOOKS = [Hook(f"{_INFO}._apply_post_grammar_logits_transforms", "after", _open_dead_ends)]
