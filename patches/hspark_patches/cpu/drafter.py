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

from hspark_kernels.draw import COLDEST_DRAFT, sample_torch
from hspark_patches.hooks import Hook
from sglang_hspark.cpu.linear import PackedHead, rough_linear, rounds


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


def _greedy_token(
    original: Callable[..., Any], markov: Any, previous: Tensor, base: Tensor, **step: Any
) -> tuple[Tensor, Tensor | None]:
    """SGLang's torch version copies the logits five times."""
    weight, some = markov.greedy_w2_weight(), getattr(markov, "drafted_tokens", None)
    if step["logits_out"] is not None or weight is None or len(weight) != base.shape[1]:
        return original(markov, previous, base, **step)
    logits = rough_linear(markov.get_prev_embeddings(previous), weight, some).add_(base[:, :some])
    return logits.max(-1).indices, step["state"]  # `argmax` is slower


def _sampled_token(original: Callable[..., Tensor], cls: type, **step: Any) -> Tensor:
    """One coin a request. SGLang's torch version runs Philox in int64 for every logit."""
    kept, temperature = step.get("logits_out"), step["temperatures"]
    if kept is None or step.get("gather") is not None:
        return original(cls, **step)
    logits = kept.copy_(step["base_logits"].float() + step["bias"]).float()
    weight = (logits / temperature.clamp(min=COLDEST_DRAFT.value)[:, None]).softmax(-1)
    drawn = sample_torch(weight, torch.rand(len(weight)))
    return torch.where(temperature > 0, drawn, logits.argmax(-1))


def _skip_sampling(original: Callable[..., Any], **kwargs: Any) -> Any:
    """DSpark samples for an all-greedy batch too, which is free in its kernel but not in torch."""
    kwargs["greedy_draft"] |= kwargs["sampling_info"].is_all_greedy
    return original(**kwargs)


_DRAFT = "srt.speculative.dspark_components.dspark_draft"
_SAMPLE = "kernels.ops.speculative.dspark.markov_sample.MarkovSampleStep"
HOOKS = [
    Hook("srt.models.dspark.DSparkDraftMixin.attach_shared_modules", "after", _note_vocabulary),
    Hook("srt.models.dspark.project_through_lm_head", "around", _base_logits),
    Hook(f"{_DRAFT}._draft_step", "around", _greedy_token),
    Hook(f"{_SAMPLE}.torch", "around", _sampled_token),
    Hook(f"{_DRAFT}.sample_draft_block", "around", _skip_sampling),
]
