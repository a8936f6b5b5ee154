"""The server on the Triton kernels themselves, as a GPU would call them."""

import pytest

from support.live import CHEAP_ROWS, live_tiny

pytestmark = pytest.mark.slow
OURS = {"_scan", "_copy", "_price", "_choose", "_allocate", "_accept", "_learn"}


def test_the_kernels_serve_exactly(tiny, tmp_path, reference, prompts):
    with live_tiny(tmp_path, tiny, curve=CHEAP_ROWS, TRITON_INTERPRET="1") as server:
        with server.steps() as greedy:
            server.assert_exact(reference, prompts[1::2], 60)
        # So cold that sampling, which runs its own kernel, has one outcome.
        ids = reference.encode(prompts[-1])
        with server.steps() as sampled:
            output = server.generate(ids, 40, temperature=1e-4)["output_ids"]
    assert output == reference.generate(tuple(ids), 40)
    assert all(set(step["kernels"]) >= OURS for step in greedy)
    assert "_rejection_sample" in sampled[-1]["kernels"]
    assert max(max(step["accept_lengths"]) for step in greedy) > 8
    assert max(len(step["rows"]) for step in greedy) > 1
