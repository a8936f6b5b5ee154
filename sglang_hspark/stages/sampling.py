"""From the target's logits to a target token a row: the one that plain decoding would give."""

from copy import copy
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from sglang.srt.layers import sampler
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils.async_probe import sanitize_nan_logits
from torch import Tensor

from hspark_kernels.pack import Rows
from hspark_kernels.sample import COINS, rejection_sample


class Mode(Enum):
    """The most that a request in the batch asks for. Each has its own graphs."""

    GREEDY = auto()
    TEMPERATURE = auto()
    TOP_K_P = auto()  # a greedy request among sampled ones has a top-k of 1
    MIN_P = auto()

    @classmethod
    def of(cls, info: Any) -> "Mode":
        if info.is_all_greedy:
            return cls.GREEDY
        if info.need_min_p_sampling:
            return cls.MIN_P
        filters = info.need_top_k_sampling or info.need_top_p_sampling
        return cls.TOP_K_P if filters else cls.TEMPERATURE


class SamplingParams(NamedTuple):
    """The tensors are [batch]."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    most_kept: int | None = None  # the highest top-k, which a graph cannot know

    @classmethod
    def of(cls, info: Any) -> "SamplingParams":
        return cls(
            info.temperatures.flatten(), info.top_ks, info.top_ps, info.min_ps, info.max_top_k
        )


def sample_rows(
    logits: Tensor, rows: Rows, mode: Mode, params: SamplingParams, draft_logits: Tensor | None
) -> Tensor:
    """int64 [rows]. `draft_logits` is [batch, gamma, vocab], if the drafter sampled."""
    sanitize_nan_logits(logits, "HYBRID_SPARK: next_token_logits")
    if mode is Mode.GREEDY:
        return logits.argmax(-1)
    if draft_logits is None:
        draft_logits = logits.new_empty(len(params.top_k), 1, logits.shape[1])  # no row reads it
    coins = torch.rand(len(logits), COINS.value, dtype=torch.float32, device=logits.device)
    if mode is Mode.TEMPERATURE:
        return rejection_sample(logits, draft_logits, params.temperature, rows, coins)
    temperature, top_k, top_p, min_p = (param[rows.request] for param in params[:-1])
    own = SamplingParams(temperature, top_k, top_p, min_p, params.most_kept)
    kept = support((logits / own.temperature[:, None]).softmax(-1), own, mode)
    drawn = rejection_sample(
        logits.where(kept, -torch.inf), draft_logits, params.temperature, rows, coins
    )
    return torch.where(own.top_k <= 1, logits.argmax(-1), drawn)


def support(probs: Tensor, own: SamplingParams, mode: Mode) -> Tensor:
    """The tokens that top-k, top-p and min-p leave, as the configured sampling backend has it."""
    if get_exec().kernel.sampling_backend == "flashinfer":
        best = sampler.top_k_renorm_prob(probs, own.top_k)
        nucleus = sampler.top_p_renorm_prob(best if mode is Mode.MIN_P else probs, own.top_p)
        kept = (best > 0) & (nucleus > 0)
    else:
        ranked, ids = probs.topk(min(own.most_kept or probs.shape[1], probs.shape[1]))
        rank = torch.arange(ranked.shape[1], device=probs.device)
        inside = (rank < own.top_k[:, None]) & (ranked.cumsum(-1) - ranked <= own.top_p[:, None])
        kept = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, ids, inside)
    if mode is Mode.MIN_P:
        kept &= above_min_p(probs, own.min_p)
    return kept


def above_min_p(probs: Tensor, min_p: Tensor) -> Tensor:
    return probs >= probs.amax(-1, keepdim=True) * min_p[:, None]


def sample_seeded(stock: sampler.Sampler, info: Any, logits: Tensor, rows: Rows) -> Tensor:
    """What SGLang's own sampler draws for each row's seed and position."""
    sanitize_nan_logits(logits, "HYBRID_SPARK: next_token_logits")
    own = copy(info)
    for name in ("temperatures", "top_ks", "top_ps", "min_ps", "sampling_seed"):
        setattr(own, name, getattr(info, name)[rows.request])
    own.sampling_mask_batch_indices = None
    probs, unfiltered = (logits / own.temperatures).softmax(-1), Mode.of(info) is Mode.TEMPERATURE
    drawn, _ = stock._sample_from_probs(probs, own, rows.position, unfiltered)
    return torch.where(own.top_ks <= 1, logits.argmax(-1), drawn)
