"""DeepSeek-V4, which keeps two things for each request beside its KV: the rows that its compressors
have yet to fold, and from V4.1 on the last tokens for its n-gram embeddings."""

from collections.abc import Sequence

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from torch import Tensor

from hspark_kernels.pack import QueryOffsets, Rows
from sglang_hspark.target.even import EvenTarget


class DeepSeekV4Target(EvenTarget):
    """It has one width."""

    def prepare_graphs(self, tiers: Sequence[int], query_offsets: QueryOffsets) -> None:
        super().prepare_graphs(tiers, query_offsets)
        # SGLang leaves these unset for a prefill to write, and our start-up steps have none.
        pool = self.runner.token_to_kv_pool
        for states in filter(None, pool.compress_state_pools + pool.indexer_compress_state_pools):
            states.kv_score_buffer.clear()

    def verify(
        self, batch: ScheduleBatch, rows: Rows, query_offsets: QueryOffsets, width: int
    ) -> GenerationBatchResult:
        self._tokens = rows.token[: len(batch.reqs) * width].view(-1, width)
        return super().verify(batch, rows, query_offsets, width)

    def commit(self, batch: ScheduleBatch, accept_lengths: Tensor) -> None:
        pool_indices = batch.req_pool_indices
        self.runner.token_to_kv_pool.clear_unaccepted_c128_draft_states(
            pool_indices, batch.seq_lens, accept_lengths, self.width
        )
        self.runner.ngram_embedding_manager.update_after_verify(
            verify_ids_2d=self._tokens, req_pool_indices=pool_indices, commit_lens=accept_lengths
        )
