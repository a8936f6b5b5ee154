"""What all of EAGLE's relatives share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice, takewhile
from typing import Any

from sglang.kernels.ops.speculative.lilicorr import lilicorr_topk_lse
from sglang.srt.layers.moe.utils import (
    speculative_moe_a2a_backend_context,
    speculative_moe_backend_context,
)
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.eagle_utils import get_draft_input_from_target_hidden_dim
from torch import Tensor

from sglang_hspark.drafters.interface import Launch, Verified
from sglang_hspark.drafters.staged import StagedDrafter

# By its place in a prefill, the tokens that follow the chunk of a request that has more to come.
Onward = dict[int, list[int]]


class EagleDrafter(StagedDrafter):
    """It can use the target's hidden states only once the tokens that follow them are known. So
    they wait in `verified_hidden` until `commit`."""

    def __init__(self, launch: Launch, stock: type) -> None:
        super().__init__(launch, stock)
        self.own = own = self.stock.draft_worker
        self.runners = own.draft_runners
        # SGLang's own backends and graphs are for passes of one width.
        own.init_attention_backend = own._capture_cuda_graphs = lambda: None
        self.tapped_layers = 2 * self.target_width() // self.target.model_config.hidden_size

    def target_width(self) -> int:
        return get_draft_input_from_target_hidden_dim(self.runners[0])

    def scopes(self) -> Sequence[AbstractContextManager[Any]]:
        moe = speculative_moe_backend_context(), speculative_moe_a2a_backend_context()
        return *super().scopes(), *moe

    def attach(self, verified: Verified) -> None:
        super().attach(verified)
        self.verified_hidden = self.by_row(self.target_width())

    def capture_graphs(self, target_graphs: Any) -> None:
        with self.own_width():
            self.stock.init_cuda_graphs()  # which leaves those of its prefill
        super().capture_graphs(target_graphs)

    def update(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        self.verified_hidden[: len(hidden)] = hidden

    def onward(self, batch: ScheduleBatch) -> Onward:
        vocab = self.target.model_config.vocab_size  # an image's tokens have larger ids
        for place, req in enumerate(batch.reqs):
            if req is batch.chunked_req:
                end = batch.prefix_lens[place] + batch.extend_lens[place]
                tokens = islice(chain(req.origin_input_ids, req.output_ids), end, end + self.gamma)
                return {place: [*takewhile(lambda token: token < vocab, tokens)]}
        return {}

    def likeliest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token, and its probability."""
        highest, tokens, total = lilicorr_topk_lse(logits, 1)
        return self.in_target_ids(tokens[:, 0]), (highest[:, 0] - total).exp()

    def in_target_ids(self, tokens: Tensor) -> Tensor:
        """The head may cover only the commonest tokens."""
        hot = getattr(self.own, "hot_token_id", None)
        return tokens if hot is None else hot[tokens]

    def refresh(self) -> None:
        if (hot := getattr(self.runners[0].model, "hot_token_id", None)) is not None:
            self.own.hot_token_id.copy_(hot)
