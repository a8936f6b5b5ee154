import pytest
import torch

import hspark_patches.cpu.attention  # noqa: F401


@pytest.mark.parametrize(("window", "chunk"), [(-1, 0), (0, 0), (3, 0), (-1, 4)])
@pytest.mark.parametrize("causal", [True, False])
def test_cpu_attention_equals_its_definition(causal, window, chunk):
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(12, 6, 8), torch.randn(2, 60, 2, 8)
    slots, requests = torch.randperm(60).view(3, 20).int(), [(2, 9, 1), (0, 0, 4), (1, 7, 5)]
    args = queries, keys, values, slots, torch.tensor(requests), 0.3, causal, window, chunk
    out = torch.ops.hspark.attend(*args)

    rows = [(row, before + i, before + n) for row, before, n in requests for i in range(n)]
    for got, query, (row, at, end) in zip(out, queries, rows, strict=False):
        first = at - at % chunk if chunk else max(at - window, 0) if window >= 0 else 0
        seen = slots[row, first : at + 1 if causal else end]
        k, v = (pool[seen].repeat_interleave(3, dim=1) for pool in (keys, values))
        weights = (0.3 * (k * query).sum(-1)).softmax(0)
        torch.testing.assert_close(got, (weights[..., None] * v).sum(0))
    assert (out[len(rows) :] == 0).all()
