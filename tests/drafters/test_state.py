"""Each kind of drafter keeps up with the text, whatever the steps do, and with its weights."""

import pytest
from safetensors.torch import load_file

from support.drafters import BUILDERS, LABELS
from support.drafting import CACHED, TOKENS, compare_with_fresh_prefills, drafts_for, live_drafting
from support.live import DEAR_ROWS, EVEN, FEW_GRAPHS
from support.updates import from_disk, send_tensors

pytestmark = pytest.mark.slow
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}
# A kind that differs from another only in its layers or its head takes the same eager path.
SERVERS = [f"{kind} in graphs" for kind in BUILDERS] + ["eagle3", "multi_layer", "lilicorr"]


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tiny, tmp_path_factory):
    kind, _, graphs = request.param.partition(" ")
    folder, flags = tmp_path_factory.mktemp(kind), (*FEW_GRAPHS, "--chunked-prefill-size", 96)
    with live_drafting(folder, tiny, kind, *flags, graphs=bool(graphs), **RETRACTING) as server:
        yield kind, server


def test_it_drafts_as_after_a_fresh_prefill(served, reference, prompts):
    (kind, server), batch = served, [*map(reference.encode, prompts[2:])]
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


def test_an_even_extension_keeps_up_at_both_widths(tiny, tmp_path, reference, prompts):
    batch, options = [*map(reference.encode, prompts[2:])], {"curve": DEAR_ROWS} | RETRACTING
    with (
        live_drafting(tmp_path, tiny, "mtp", *FEW_GRAPHS, *EVEN, graphs=True, **options) as server,
        server.steps() as steps,
    ):
        replies, compared = compare_with_fresh_prefills(server, batch, longest=16)
    assert {step["width"] for step in steps} == {4, 16}
    for ids, reply in zip(batch, replies, strict=True):
        assert reply["output_ids"] == reference.generate(tuple(ids), TOKENS)
    for _, tokens, confidences in compared:
        assert tokens[0] == tokens[1]
        assert confidences[0] == pytest.approx(confidences[1], abs=2e-4)


def test_an_update_reaches_the_model_that_it_is_for(served, tiny, reference, prompts):
    (kind, server), ids = served, reference.encode(prompts[2])

    def first_block():
        server.server.post("/flush_cache")
        replies, drafts = drafts_for(server, {"asked": ids}, 12)
        assert replies["asked"]["output_ids"] == reference.generate(tuple(ids), 12)
        return drafts["asked", len(ids)]

    weights, usual = load_file(tiny / kind / "model.safetensors"), first_block()
    from_disk(server, tiny / "target", recapture_cuda_graph=True)
    assert first_block() == usual
    others = {name: weight.roll(1, -1) for name, weight in weights.items() if weight.ndim > 1}
    send_tensors(server, weights | others, selector="draft")
    assert first_block() != usual
    send_tensors(server, weights, selector="draft")
    assert first_block() == usual
