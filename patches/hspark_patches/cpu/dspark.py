"""Makes DSpark's two passes over the vocabulary quick, for stock DSPARK as for us.

On a CPU they are most of a draft's time. A draft is only a guess, so they run in bfloat16 where the
processor has it, as they do on a GPU, and over the first `common_tokens` alone if the drafter's
config gives that. This goes when SGLang has CPU kernels for its drafter.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hspark_kernels.sample import COLDEST_DRAFT, sample_torch
from hspark_patches.cpu.linear import PackedHead, rough_linear, rounds
from sglang_hspark.hooks import Hook


def _note_vocabulary(_: None, drafter: Any, *, embed_tokens: Any, lm_head: Any) -> None:
    """A rank's shard of the head is left whole."""
    common = getattr(drafter.config, "common_tokens", None) if lm_head.tp_size == 1 else None
    lm_head.drafted_tokens = drafter.markov_head.drafted_tokens = common


def _base_logits(original: Callable[[Tensor, Any], Tensor], hidden: Tensor, head: Any) -> Tensor:
    some = getattr(head, "drafted_tokens", None)
    if not (isinstance(head.quant_method, PackedHead) and (some or rounds(head.weight))):
        return original(hidden, head)
    logits = rough_linear(hidden, head.weight, some)
    return F.pad(logits, (0, len(head.weight) - logits.shape[1]), value=-torch.inf)


def _next_token(
    original: Callable[..., Any], markov: Any, previous: Tensor, base: Tensor, **step: Any
) -> tuple[Tensor, Tensor | None]:
    """SGLang's torch version copies the logits five times, and to sample runs Philox in int64 for
    each. Here a request has one coin, and a greedy one drafts alike whoever shares its batch."""
    if markov.vocab_shard is not None or markov.vocab_size != base.shape[1]:
        return original(markov, previous, base, **step)
    some, state = getattr(markov, "drafted_tokens", None), step["state"]
    if (weight := markov.greedy_w2_weight()) is not None:
        bias = rough_linear(markov.get_prev_embeddings(previous), weight, some)
    else:
        bias, state = markov.step_bias(previous, hidden_states=step["hidden_states"], state=state)
    logits = bias[:, :some] + base[:, :some]
    likeliest = logits.max(-1).indices  # `argmax` is slower
    if (kept := step["logits_out"]) is None:
        return likeliest, state
    logits = kept.fill_(-torch.inf)[:, :some].copy_(logits).float()
    heat = step["temperatures"]
    chances = (logits / heat.clamp(min=COLDEST_DRAFT.value)[:, None]).softmax(-1)
    return sample_torch(chances, torch.rand(len(chances))).where(heat > 0, likeliest), state


def _skip_sampling(original: Callable[..., Any], **kwargs: Any) -> Any:
    """DSpark samples for an all-greedy batch too, which is free in its kernel but not in torch."""
    kwargs["greedy_draft"] |= kwargs["sampling_info"].is_all_greedy
    return original(**kwargs)


_DRAFT = "srt.speculative.dspark_components.dspark_draft"
HOOKS = [
    Hook("srt.models.dspark.DSparkDraftMixin.attach_shared_modules", "after", _note_vocabulary),
    Hook("srt.models.dspark.project_through_lm_head", "around", _base_logits),
    Hook(f"{_DRAFT}._draft_step", "around", _next_token),
    Hook(f"{_DRAFT}.sample_draft_block", "around", _skip_sampling),
]
