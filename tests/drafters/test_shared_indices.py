"""A sparse head's indices pass from its extension to its next passes, through SGLang's own code."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.index_topk_share import IndexTopKShareState
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from sglang_hspark.drafters.eagle.shared_indices import SharedIndices
from sglang_hspark.drafters.passes import Pass, Places


def batch_of(pool_indices, positions, width):
    runner = SimpleNamespace(device="cpu", spec_algorithm=None)
    pool_indices, positions = torch.tensor(pool_indices), torch.tensor(positions)
    places = Places(pool_indices, positions[::width], positions, positions)
    return Pass._batch(SimpleNamespace(_width=width, _before_norm=False), runner, places)


def test_later_passes_attend_to_what_the_last_accepted_row_chose():
    table = torch.arange(30, dtype=torch.int32).view(3, 10)
    shared = SharedIndices(table, top_k=4, width=5)
    extension = batch_of([2, 1], [0, 1, 6, 7], width=2)
    chosen = shared.capture(extension, torch.tensor([1, 2]))
    by_row = [[20, -1, -1, -1, -1], [20, 21, -1, -1, -1], [16, 11, 13, 10, -1], [17, 1, 2, 3, 4]]
    with forward_context(ForwardContext(attn_backend=SimpleNamespace())):
        state = IndexTopKShareState.from_mtp_carry(extension)
        assert state.topk_indices is None  # so the indexer runs
        IndexTopKShareState(extension, torch.tensor(by_row, dtype=torch.int32)).publish()
    shared.by_request[extension.req_pool_indices] = chosen

    shared.lend(later := batch_of([1, 2], [7, 2], width=1))
    lent = IndexTopKShareState.from_mtp_carry(later).topk_indices
    assert lent.dtype == torch.int32
    assert lent.tolist() == [[16, 11, 13, 10, -1], [20, 21, 22, -1, -1]]
