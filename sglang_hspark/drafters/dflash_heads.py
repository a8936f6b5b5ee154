"""DFlash's heads: each turns a block's hidden states into tokens, and says how sure it is."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sglang.kernels.ops.speculative.lilicorr import lilicorr_topk_lse
from sglang.srt.environ import envs
from sglang.srt.models.dflash import candidate_topk
from sglang.srt.speculative import dflash_worker_v2
from sglang.srt.speculative.lilicorr_utils import lilicorr_candidates
from torch import Tensor

DOMINO_CONFIDENCE = 0.7  # its rollout keeps its logits to itself. The policy learns the real rate


class Block(NamedTuple):
    hidden: Tensor  # [batch, gamma + 1, hidden]; the first is the anchor's
    anchors: Tensor  # int64 [batch]
    context: Tensor | None  # [batch, hidden]; for LiLiCorr, what came just before the anchor

    @property
    def drafted(self) -> Tensor:
        return self.hidden[:, 1:]

    def greedily(self) -> dict[str, Tensor]:
        """The arguments with which SGLang's walks take the likeliest path."""
        uniforms = self.hidden.new_zeros(self.drafted.shape[:2], dtype=torch.float32)
        ones = uniforms.new_ones(len(uniforms))
        return {"uniforms": uniforms, "temperatures": ones, "greedy_mask": ones > 0}


class Heads:
    """Each method gives tokens and confidences [batch, gamma]."""

    def __init__(self, stock: Any) -> None:
        self._stock, target = stock, stock.model_runner.model
        self._head, self._embed = target.lm_head, target.get_input_embeddings()
        self.decode = self._plain
        if stock.selector is not None:
            stock.draft_model.lm_head, self.decode = self._head, self._selector
        elif stock.lilicorr is not None:
            self.decode = self._lilicorr
        elif stock._is_domino:
            self._rollout, self.decode = self._domino_rollout(), self._domino

    def _plain(self, block: Block) -> tuple[Tensor, Tensor]:
        hidden, shape = block.drafted.flatten(0, 1), block.drafted.shape[:2]
        head = self._head
        if not hasattr(head, "shard_indices"):  # Gemma's, which each rank has whole
            logits, tokens, total = lilicorr_topk_lse(F.linear(hidden, head.weight), 1)
        elif not hasattr(head, "weight"):  # GGUF's, which SGLang allows on one rank
            logits = head.quant_method.apply(head, hidden, None)[:, : head.org_vocab_size]
            logits, tokens, total = lilicorr_topk_lse(logits.contiguous(), 1)
        else:
            tokens, logits, total = candidate_topk(hidden, head, 1, with_partition=True)
        return tokens.view(shape), (logits[:, 0] - total).exp().view(shape)

    def _selector(self, block: Block) -> tuple[Tensor, Tensor]:
        """DFlash2 scores each of a place's candidates after each of the last place's."""
        model = self._stock.draft_model
        candidates, scores = dflash_worker_v2._selector_lattice(model, block.drafted, block.anchors)
        tokens, _ = model.candidate_selector.sample_path(
            candidate_ids=candidates, scores=scores, **block.greedily()
        )
        previous = F.pad(_place_of(tokens, candidates), (0, 0, 1, -1))
        return tokens, scores.float().softmax(-1).amax(-1).gather(2, previous)[..., 0]

    def _lilicorr(self, block: Block) -> tuple[Tensor, Tensor]:
        head, shape, given = self._stock.lilicorr, block.drafted.shape[:2], block.greedily()
        found = lilicorr_candidates(
            hidden_states=block.drafted.flatten(0, 1), lm_head=self._head, topk=head.candidate_topk
        )
        logprobs, candidates = (field.unflatten(0, shape) for field in found)
        tokens, _ = head.select_with_proposal(
            token_embeddings=self._embed(candidates),
            candidate_tokens=candidates,
            candidate_log_probs=logprobs,
            pass_hidden=block.drafted,
            anchor_hidden=block.context,
            anchor_valid=given["greedy_mask"],
            **given,
        )
        return tokens, logprobs.gather(2, _place_of(tokens, candidates))[..., 0].exp()

    def _domino_rollout(self) -> Any:
        with envs.SGLANG_DFLASH_EAGER_DRAFT_SAMPLER.override(False):
            rollout = self._stock._maybe_build_draft_sampler()
        requests = self._stock.model_runner.max_running_requests
        rollout.out = rollout.out.new_empty(requests * rollout.block_size)
        return rollout

    def _domino(self, block: Block) -> tuple[Tensor, Tensor]:
        shape = block.drafted.shape[:2]
        self._rollout(block.hidden.flatten(0, 1), block.anchors.repeat_interleave(shape[1] + 1))
        tokens = self._rollout.out[: shape.numel()].view(shape)
        return tokens, torch.full_like(tokens, DOMINO_CONFIDENCE, dtype=torch.float32)


def _place_of(tokens: Tensor, candidates: Tensor) -> Tensor:
    """[batch, gamma, 1]"""
    return (candidates == tokens[..., None]).int().argmax(-1, keepdim=True)
