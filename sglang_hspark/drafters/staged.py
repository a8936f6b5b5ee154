"""What the drafters share whose passes we run ourselves. They draft their likeliest tokens.

SGLang's own worker for the kind loads the model and runs its prefill. What a request carries from
step to step is kept by pool index, so the scheduler sees none of it.
"""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.runtime_context import get_exec, get_model, get_spec
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.speculative.spec_utils import draft_pp_context, draft_tp_context
from torch import Tensor

from hspark_kernels.pack import BatchPositions
from sglang_hspark.attention.layout import graph_batch_size
from sglang_hspark.drafters.interface import Draft, Drafter, Launch, Origin, Publish, Verified
from sglang_hspark.drafters.passes import Size, Work
from sglang_hspark.graphs import batch_sizes, capturing
from sglang_hspark.options import options_of


class StagedDrafter(Drafter):
    """A step first stages its batch in `pool_indices`, `before` and `anchors`, and at its end the
    `accept_lengths` too. The padding of a graph has zeros there."""

    def __init__(self, launch: Launch, stock: type) -> None:
        self.gamma, self._ranks = options_of(launch.server_args).gamma, launch.ranks
        self.target = launch.target_worker.model_runner
        self.widths = options_of(launch.server_args).widths  # of even verification
        self.width: int = get_spec().speculative_num_draft_tokens  # the target's
        # Past its window a drafter only guesses worse, which the policy learns.
        any_window = envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True)
        self.shares_checkpoint = get_spec().speculative_draft_model_path in (
            None,
            get_model().model_path,
        )
        # Whoever releases the weights' memory goes on to load the target's checkpoint alone.
        backed_up = get_exec().features.override(enable_draft_weights_cpu_backup=True)
        with self.own_width(), any_window, backed_up:
            self.model_worker = self.stock = stock(*launch[:4])
        self.parallel_layout = self.stock.draft_parallel_layout
        self.graph_batch_sizes: Sequence[int] = ()
        self.by_batch: list[Work] = []  # that a subclass has for `propose`
        self.by_tier: list[Work] = []  # and for `commit`
        self.by_width: dict[int, Work] = {}  # or there, for each of the `widths`

    def own_width(self) -> AbstractContextManager[Any]:
        return get_spec().override(speculative_num_draft_tokens=self.gamma + 1)

    def scopes(self) -> Sequence[AbstractContextManager[Any]]:
        """Within which the draft model runs."""
        return draft_pp_context(), draft_tp_context(self.parallel_layout)

    @contextmanager
    def drafting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for scope in (torch.no_grad(), *self.scopes()):
                stack.enter_context(scope)
            yield

    def init_attention(self) -> None:
        with self.own_width():
            self.stock.init_attention_backends()
        for runner in self.runners:
            _shield_shared_weights(runner.model, self.target.model)

    def attach(self, verified: Verified) -> None:
        self.verified, table = verified, verified.table
        self._staged = table.new_zeros(4, len(verified.query_offsets.length), dtype=torch.int64)
        self.pool_indices, self.before, self.anchors, self.accept_lengths = self._staged
        self.draft = Draft.empty(len(table), self.gamma, table.device)

    def capture_graphs(self, target_graphs: Any) -> None:
        for runner in self.runners:  # an update of the weights may ask for SGLang's, which it lacks
            runner.init_decode_cuda_graph = lambda: None
        if not target_graphs:
            return
        self.graph_batch_sizes = batch_sizes(self.target.req_to_token_pool.size)
        graphs, self._tiers = resolve_decode_backend(target_graphs), target_graphs.tiers
        with self.drafting(), model_capture_mode(), capturing(graphs, target_graphs.stream):
            for work in self.by_tier:
                work.capture(graphs, map(self._tier_size, target_graphs.tiers))
            for width, work in self.by_width.items():
                work.capture(graphs, self._even_sizes(width))
            for work in self.by_batch:
                work.capture(graphs, map(Size, self.graph_batch_sizes))

    def _tier_size(self, tier: int) -> Size:
        return Size(graph_batch_size(tier, self.target.max_running_requests, self.width), tier)

    def _even_sizes(self, width: int) -> list[Size]:
        most = len(self.verified.target_tokens) // width
        batches = sorted({min(batch, most) for batch in self.graph_batch_sizes})
        return [Size(batch, batch * width) for batch in batches]

    def graph_buffers(self, batch: int) -> tuple[BatchPositions, Draft]:
        positions = BatchPositions(self.verified.table, *self._staged[:3, :batch])
        return positions, self._draft_of(batch, Origin.GRAPH)

    def _draft_of(self, batch: int, origin: Origin) -> Draft:
        tokens, confidence, greedy, *_ = self.draft
        return Draft(tokens[:batch], confidence[:batch], greedy[:batch], None, origin)

    def prefill(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        result = self.prefill_both(batch, publish)
        tokens = self._ranks.sync(SpecTpSyncSite.DSPARK_TARGET, result.next_token_ids)
        result.logits_output.hidden_states = None
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=tokens, new_seq_lens=result.new_seq_lens
        )
        return result

    @abstractmethod
    def prefill_both(self, batch: ScheduleBatch, publish: Publish) -> GenerationBatchResult:
        """The target and the draft model."""

    def _stage(self, padded: int, *fields: Tensor) -> None:
        batch = len(fields[0])
        if padded > batch:
            self._staged[:, batch:padded].zero_()
        torch._foreach_copy_([*self._staged[: len(fields), :batch]], [*fields])

    def propose(self, batch: ScheduleBatch, passes: int) -> Draft:
        size, sizes = len(batch.reqs), self.graph_batch_sizes
        in_graphs = size <= max(sizes, default=0)
        padded = sizes[bisect_left(sizes, size)] if in_graphs else size
        self._stage(padded, batch.req_pool_indices, batch.seq_lens, batch.spec_info.bonus_tokens)
        with self.drafting():
            self.draft_block(Size(padded), passes)
        draft = self._draft_of(size, Origin.GRAPH if in_graphs else Origin.EAGER)
        for field in (draft.tokens, draft.confidence):  # ranks that differed would part for good
            self._ranks.sync(SpecTpSyncSite.DSPARK_PLAN, field)
        return draft

    @abstractmethod
    def draft_block(self, size: Size, passes: int) -> None:
        """Fills the staged batch's part of `draft`."""

    def commit(self, positions: BatchPositions, accept_lengths: Tensor, rows: int) -> None:
        size, works = Size(len(accept_lengths), rows), self.by_tier
        if self.by_width:
            width = rows // size.batch
            works = [self.by_width[width]]
            size = next((each for each in self._even_sizes(width) if each >= size), size)
            if size.rows > rows:  # past the tier, an earlier step's rows are still there
                packed = self.verified.rows
                torch._foreach_zero_(
                    [own[rows : size.rows] for own in (packed.position, packed.slot)]
                )
        elif not works:
            return
        elif self.graph_batch_sizes:
            size = self._tier_size(self._tiers[bisect_left(self._tiers, rows)])
        self._stage(size.batch, *positions[1:], accept_lengths)
        with self.drafting():
            for work in works:
                work(size, len(accept_lengths))

    def last_accepted(self, batch: int) -> Tensor:
        """In `commit`, each request's last accepted row."""
        start = self.verified.query_offsets.start[:batch]
        return (start + self.accept_lengths[:batch] - 1).clamp_(min=0)

    def by_row(self, width: int) -> Tensor:
        return self._states(len(self.verified.target_tokens), width)

    def by_request(self, *shape: int) -> Tensor:
        return self._states(len(self.verified.table), *shape)

    def _states(self, *shape: int) -> Tensor:
        return self.verified.table.new_zeros(shape, dtype=self.target.dtype)


def _shield_shared_weights(draft: torch.nn.Module, target: torch.nn.Module) -> None:
    """A drafter's checkpoint may have its own copy of the embeddings or the head that it shares
    with the target. An update of the drafter must not write those into the target."""
    shared, borrowed = {id(weight) for weight in target.parameters()}, set(target.modules())
    for module in set(draft.modules()) - borrowed:
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in shared:
                alias = torch.nn.Parameter(weight.data, requires_grad=False)
                vars(alias).update(vars(weight), weight_loader=lambda *args, **kwargs: None)
                setattr(module, name, alias)
