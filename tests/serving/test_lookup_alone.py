"""A model that has no drafter."""

import pytest

from support.live import CHEAP_ROWS, FEW_GRAPHS, GRAPHS_A_STEP, live
from support.sampling import assert_sampled_from_target

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("graphs", [False, True])
def test_the_lookup_serves_it_exactly(tiny, tmp_path, reference, prompts, graphs):
    flags = "--speculative-algorithm", "HYBRID_SPARK", *FEW_GRAPHS * graphs
    with live(tmp_path, tiny / "target", *flags, curve=CHEAP_ROWS, graphs=graphs) as server:
        with server.steps() as steps:
            server.assert_exact(reference, prompts, 150)
            replies = assert_sampled_from_target(server, reference, prompts[3:], {"temperature": 1})
        assert server.server.http.get(server.server.url + "/server_info").ok
    assert max(max(step["accept_lengths"]) for step in steps) > 16
    assert {step["graphs"] for step in steps} == {(GRAPHS_A_STEP - 1) * graphs}
    assert [read for step in steps for read in step["host_reads"]] == []
    assert {reply["meta_info"]["hspark_sources"]["dspark"] for reply in replies} == {0}
    assert steps[-1]["modules"] == []
    assert "no drafter, so the lookup alone" in (tmp_path / "server.log").read_text()
