"""Each kind of drafter keeps up with the text, whatever the steps do."""

import pytest

from support.drafters import BUILDERS, LABELS
from support.drafting import CACHED, TOKENS, compare_with_fresh_prefills, live_drafting
from support.live import FEW_GRAPHS

pytestmark = pytest.mark.slow
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_it_drafts_as_after_a_fresh_prefill(kind, graphs, tiny, tmp_path, reference, prompts):
    flags, batch = (
        (*FEW_GRAPHS, "--chunked-prefill-size", 96),
        [*map(reference.encode, prompts[2:])],
    )
    with live_drafting(tmp_path, tiny, kind, *flags, graphs=graphs, **RETRACTING) as server:
        replies, compared = compare_with_fresh_prefills(server, batch)
    for ids, reply in zip(batch, replies, strict=True):
        assert reply["output_ids"] == reference.generate(tuple(ids), TOKENS)
        assert set(reply["meta_info"]["hspark_sources"]) == {LABELS[kind], "copy", "target"}
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    for rid, tokens, confidences in compared:
        # The prefix cache's keys look one token ahead, and these layers further.
        exact = 1 if (kind, rid) == ("multi_layer", CACHED) else None
        assert tokens[0][:exact] == tokens[1][:exact]
        assert confidences[0][:exact] == pytest.approx(confidences[1][:exact], abs=2e-4)
