"""Each kind of drafter in real graphs. In float16 a near tie may part a block from its twin."""

from importlib.util import find_spec

import pytest

from support.drafters import BUILDERS
from support.drafting import compare_with_fresh_prefills, live_drafting
from support.sampling import assert_greedy

SMALL = "--max-total-tokens", 30000, "--chunked-prefill-size", 128, "--mem-fraction-static", 0.5
FEW = "--max-running-requests", 6, "--cuda-graph-backend-prefill", "disabled"
SERVERS = [(kind, FEW) for kind in BUILDERS] + [("eagle3", ())]  # the last with SGLang's defaults

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")


@pytest.mark.parametrize(("kind", "flags"), SERVERS)
def test_it_drafts_as_after_a_fresh_prefill(kind, flags, tiny, tmp_path, reference, prompts):
    batch = [*map(reference.encode, prompts[2:])]
    with live_drafting(tmp_path, tiny, kind, *SMALL, *flags, graphs=True) as server:
        replies, compared = compare_with_fresh_prefills(server, batch)
    for ids, reply in zip(batch, replies, strict=True):
        assert_greedy(reference, ids, reply["output_ids"])
    alike = [
        tokens[0] == tokens[1] and confidences[0] == pytest.approx(confidences[1], abs=0.03)
        for _, tokens, confidences in compared
    ]
    assert sum(alike) >= 0.8 * len(alike)
