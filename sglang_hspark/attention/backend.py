"""SGLang's FlashInfer backend, with ragged verification for the target and the drafter.

Prefill is stock. A verify pass is scheduled inside its graph, from lengths on the device.
"""

from typing import Any

import torch
import triton
from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend, PrefillMetadata
from sglang.srt.mem_cache.kv_loc_plan import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_spec

from sglang_hspark.attention.choice import another_backend
from sglang_hspark.attention.layers import attention_layers
from sglang_hspark.attention.wrapper import Heads, RaggedAttention, workspace_bytes
from sglang_hspark.errors import LaunchError

GATHER_PROGRAMS = 512  # that copy the KV slots, over all requests
CHECKED = ([9000, 0, 70, 0], [5, 1, 2, 0]), ([*range(0, 6400, 100)], [1, 40, 0, 7] * 16)


def _check_layers(runner: Any, heads: Heads) -> None:
    """The backend was chosen from the model's config. Its layers may still ask for something that
    our plans lack, which the kernel would then ignore."""
    layers = attention_layers(runner.model)
    unplanned = {
        "sliding windows of several sizes": len(_windows_of(runner)) > 1,
        "soft-capped attention": any(layer.logit_cap for layer in layers),
        "several shapes of heads": any(
            layer.tp_q_head_num > heads.query
            or (layer.tp_k_head_num, layer.head_dim) != (heads.kv, heads.size)
            for layer in layers
        ),
    }
    if trait := next((trait for trait, present in unplanned.items() if present), None):
        raise LaunchError(f"flashinfer cannot run a model with {trait}", _remedy(runner))


def _windows_of(runner: Any) -> set[int]:
    return {layer.sliding_window_size for layer in attention_layers(runner.model)} - {-1}


def _remedy(runner: Any) -> str:
    if runner.is_draft_worker:
        return "pass --speculative-draft-attention-backend triton"
    return another_backend(runner.server_args)


class RaggedFlashInferBackend(FlashInferAttnBackend):
    supports_ragged_verify_graph = True
    needs_cpu_seq_lens = False
    zeroes_unused_rows = True

    def __init__(self, runner: Any) -> None:
        # The kernel goes by the layer's window, so the plans must too, and SGLang makes its own by
        # the runner's. For some models that is one more, and for others it is missing.
        window, declared = max(_windows_of(runner), default=None), runner.sliding_window_size
        runner.sliding_window_size = window
        super().__init__(runner, init_new_workspace=runner.init_new_workspace)
        runner.sliding_window_size = declared
        sizes = self.indices_updater_prefill
        heads = Heads(
            sizes.num_qo_heads, sizes.num_kv_heads, sizes.head_dim, runner.dtype, sizes.data_type
        )
        _check_layers(runner, heads)
        # In the order of SGLang's wrappers: the sliding window's first, if there is one.
        self.heads = [heads]
        if window is not None:
            self.heads.insert(0, heads._replace(window=window))
            # SGLang's other way to prefill ignores the window among the tokens of one chunk.
            self.use_paged = True
        table = self.req_to_token_pool.req_to_token
        self._kv_slots = [table.new_zeros(table.numel()) for _ in self.heads]
        self._workspace, self._width = (
            self.workspace_buffer,
            get_spec().speculative_num_draft_tokens,
        )
        self._attentions: dict[tuple[int, int], list[RaggedAttention]] = {}
        self._window_writes = table.new_zeros(0, dtype=torch.int64)

    def attentions(self, tier: int, max_batch: int) -> list[RaggedAttention]:
        if (tier, max_batch) not in self._attentions:
            needed = workspace_bytes(self.heads[0], tier, max_batch, self._workspace.device)
            if needed > len(self._workspace):
                self._workspace = self._workspace.new_empty(triton.next_power_of_2(needed))
            one_each = self._width == 1 and tier == max_batch
            self._attentions[tier, max_batch] = [
                RaggedAttention(heads, tier, max_batch, self._workspace, kv_slots, one_each)
                for heads, kv_slots in zip(self.heads, self._kv_slots, strict=True)
            ]
        return self._attentions[tier, max_batch]

    def check_plans(self) -> None:
        """Raises AssertionError unless our plans are FlashInfer's, with and without a split."""
        for before, count in CHECKED:
            for attention in self.attentions(sum(count), len(count)):
                attention.check(torch.tensor(before), torch.tensor(count))

    def init_cuda_graph_state(
        self, max_bs: int, max_num_tokens: int, kv_indices_buf: None = None
    ) -> None:
        """Stock buffers take 5 bytes x rows x context, for passes that DSpark never makes."""
        self._window_writes = self._window_writes.new_zeros(max_num_tokens)
        self.cuda_graph_swa_out_cache_loc = self._window_writes

    def init_forward_metadata(self, batch: ForwardBatch) -> None:
        if not batch.forward_mode.is_target_verify():
            return super().init_forward_metadata(batch)
        attentions = self.attentions(len(batch.input_ids), triton.next_power_of_2(batch.batch_size))
        self._use(attentions, self._writes_in_window(batch))
        self._schedule(attentions, batch)

    def init_forward_metadata_out_graph(
        self, batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        if not batch.forward_mode.is_target_verify():
            return super().init_forward_metadata_out_graph(batch, in_capture)
        static = None
        if (writes := self._writes_in_window(batch)) is not None:
            static = self._window_writes[: len(batch.input_ids)].zero_()
            static[: len(writes)] = writes
        if in_capture:
            self._use(self.attentions(len(batch.input_ids), batch.batch_size), static)

    def init_forward_metadata_in_graph(self, batch: ForwardBatch) -> None:
        if batch.forward_mode.is_target_verify():
            self._schedule(self.attentions(len(batch.input_ids), batch.batch_size), batch)

    def _writes_in_window(self, batch: ForwardBatch) -> torch.Tensor | None:
        """The rows' slots in the pool of the sliding-window layers, if those have their own."""
        if not self.use_sliding_window_kv_pool:
            return None
        return self.kv_index_translator.write_ids(batch, IdSpaceKind.SLIDING_WINDOW)

    def _use(self, attentions: list[RaggedAttention], writes: torch.Tensor | None) -> None:
        wrappers = [attention.wrapper for attention in attentions]
        self.forward_metadata = PrefillMetadata(wrappers, False, False, swa_out_cache_loc=writes)

    def _schedule(self, attentions: list[RaggedAttention], batch: ForwardBatch) -> None:
        size, layout = batch.batch_size, batch.spec_info.ragged_verify_layout
        if layout is None:  # the drafter's block
            count = torch.full_like(batch.seq_lens, len(batch.input_ids) // size)
        else:
            count = layout.verify_lens
        for attention in attentions:
            attention.schedule(batch.seq_lens, count)
            own_pool = attention.heads.window >= 0 and self.use_sliding_window_kv_pool
            self.kv_index_translator.pack_read_stream(
                batch.kv_loc_plan,
                req_pool_indices=batch.req_pool_indices,
                seq_lens=attention.work.kv_length[:size],
                indptr=attention.work.kv_start,
                out=attention.kv_slots,
                token_mapping=self._swa_kv_pool.full_to_swa_index_mapping if own_pool else None,
                num_token_blocks=max(GATHER_PROGRAMS // size, 16),
            )
