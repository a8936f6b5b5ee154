"""Gemma 4's MTP keeps up with the text, across the target's sliding window."""

import pytest

from support.drafting import TOKENS, compare_with_fresh_prefills, live_drafting
from support.live import FEW_GRAPHS, Reference

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("graphs", [False, True])
def test_it_drafts_as_after_a_fresh_prefill(gemma, graphs, tmp_path, prompts):
    reference = Reference(gemma / "target")
    batch = [*map(reference.encode, prompts[2:])]
    with live_drafting(tmp_path, gemma, "gemma", *FEW_GRAPHS, graphs=graphs) as server:
        replies, compared = compare_with_fresh_prefills(server, batch)
    for ids, reply in zip(batch, replies, strict=True):
        assert reply["output_ids"] == reference.generate(tuple(ids), TOKENS)
    for _, tokens, confidences in compared:
        assert tokens[0] == tokens[1]
        assert confidences[0] == pytest.approx(confidences[1], abs=2e-4)
