"""A draft model's passes, run by us: eagerly, or in a graph for each size.

To its attention backend each is a verify pass, in which every request adds some rows to its
context. That is the one kind of pass for which all backends take the lengths from the device.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_model, get_spec
from sglang.srt.speculative.draft_worker_common import make_draft_block_spec_info
from torch import Tensor

from hspark_kernels.pack import QueryOffsets
from sglang_hspark.attention.layout import layout_of


class Size(NamedTuple):
    batch: int
    rows: int = 0  # of a pass over the target's rows


class Places(NamedTuple):
    """Where a pass's rows lie. All are views of buffers that never move."""

    pool_indices: Tensor  # int64 [batch]
    before: Tensor  # int64 [batch]; the tokens of context that precede a request's rows
    positions: Tensor  # int64 [rows]
    slots: Tensor  # int64 [rows]
    layout: Any = None  # SGLang's RaggedVerifyLayout, unless all requests have the full width


@dataclass(frozen=True)
class Forward:
    """One runner's model, over one pass's places."""

    runner: Any
    backend: Any
    batch: ForwardBatch
    in_graph: bool

    def __call__(
        self, tokens: Tensor, hidden: Tensor | None = None, scored: Tensor | None = None, **own: Any
    ) -> Any:
        """Gives every row's hidden state, and logits for the `scored` rows, or for all."""
        batch, model = copy(self.batch), self.runner.model
        batch.input_ids, batch.spec_info = tokens, copy(batch.spec_info)
        batch.spec_info.hidden_states, batch.spec_info.scored_rows = hidden, scored
        if self.runner.model_config.model_is_mrope:
            batch.mrope_positions = batch.positions.repeat(3, 1)
        context = forward_context(ForwardContext(attn_backend=self.backend), forward_batch=batch)
        with context, get_model().override(shared_experts=model.shared_experts_config):
            if self.in_graph:
                self.backend.init_forward_metadata_in_graph(batch)
            else:
                self.backend.init_forward_metadata(batch)
            return model.forward(tokens, batch.positions, batch, **own)

    def plan(self, requests: int, in_capture: bool = False) -> None:
        """What the backend does outside the graph, before each replay. It deals a packed pass's
        unused rows out to the padding, which follows so many `requests`."""
        translator = self.runner.kv_index_translator
        translator.own_plan(self.batch).bind(self.batch, translator)
        if not self.in_graph:
            return
        batch = self.batch
        if layout := batch.spec_info.ragged_verify_layout:
            batch = copy(batch)
            batch.spec_info = copy(batch.spec_info)
            offsets = QueryOffsets(layout.verify_lens, layout.qo_indptr_device)
            batch.spec_info.ragged_verify_layout = layout_of(
                offsets, requests, len(batch.input_ids)
            )
        self.backend.init_forward_metadata_out_graph(batch, in_capture)


class Work:
    """Device work that depends on a size alone. A size with no graph runs eagerly."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._replays: dict[Size, Callable[[], None]] = {}

    def capture(self, graphs: Any, sizes: Iterable[Size]) -> None:
        """Within a capture session of the backend `graphs`."""
        for size in sorted(sizes, reverse=True):
            run = self._prepare(size, in_graph=True)
            graphs.capture_one((self, size), run, post_warmup_hook=self._after_warmup)
            self._replays[size] = partial(graphs.replay, (self, size), None)

    def _prepare(self, size: Size, in_graph: bool) -> Callable[[], None]:
        return partial(self._body, size)

    def _after_warmup(self) -> None:
        """Follows each of the runs before a capture."""

    def __call__(self, size: Size, requests: int = 0) -> None:
        """Where rows are packed, `requests` says how many of the batch are not padding."""
        (self._replays.get(size) or self._prepare(size, in_graph=False))()


class Pass(Work):
    """Work whose `body` runs the `runners`' models. It is given the size, and a Forward of each."""

    def __init__(
        self,
        runners: Sequence[Any],
        width: int,
        places: Callable[[Size], Places],
        body: Callable[..., None],
        before_norm: bool = False,
    ) -> None:
        """No request has more than `width` rows."""
        super().__init__(body)
        self._runners, self._width, self._places = runners, width, places
        self._before_norm = before_norm
        self._captured: dict[Size, list[Forward]] = {}
        with get_spec().override(speculative_num_draft_tokens=width):
            built = [runner._get_attention_backend() for runner in runners]
        # A recurrent model's MTP head has its config, but none of its recurrent layers.
        self.backends = [getattr(backend, "full_attn_backend", backend) for backend in built]
        for runner, backend in zip(runners, self.backends, strict=True):
            backend.prefill_attention_backend_str = runner.prefill_attention_backend_str
            backend.decode_attention_backend_str = runner.decode_attention_backend_str

    def capture(self, graphs: Any, sizes: Iterable[Size]) -> None:
        largest = max(sizes := list(sizes))
        for backend in self.backends:
            backend.init_cuda_graph_state(largest.batch, len(self._places(largest).slots))
        super().capture(graphs, sizes)

    def _prepare(self, size: Size, in_graph: bool) -> Callable[[], None]:
        forwards = [
            Forward(runner, backend, self._batch(runner, self._places(size)), in_graph)
            for runner, backend in zip(self._runners, self.backends, strict=True)
        ]
        for forward in forwards:
            forward.plan(1, in_capture=in_graph)
        if in_graph:
            self._captured[size] = forwards
        return partial(self._body, size, *forwards)

    def _after_warmup(self) -> None:
        """A backend may keep the metadata that a run has built. The graph would never renew it."""
        for backend in self.backends:
            backend.on_after_cuda_graph_warmup()

    def __call__(self, size: Size, requests: int = 0) -> None:
        for forward in self._captured.get(size, ()):
            forward.plan(requests)
        super().__call__(size)

    def _batch(self, runner: Any, places: Places) -> ForwardBatch:
        spec_info = make_draft_block_spec_info(draft_token_num=self._width, device=runner.device)
        spec_info.ragged_verify_layout = places.layout
        return ForwardBatch(
            forward_mode=ForwardMode.TARGET_VERIFY,
            batch_size=len(places.before),
            input_ids=places.slots,  # for their number, until the pass is given its tokens
            req_pool_indices=places.pool_indices,
            seq_lens=places.before,
            seq_lens_sum=None,
            out_cache_loc=places.slots,
            positions=places.positions,
            spec_algorithm=runner.spec_algorithm,
            spec_info=spec_info,
            capture_hidden_mode=CaptureHiddenMode.FULL,
            return_hidden_states_before_norm=self._before_norm,
        )
