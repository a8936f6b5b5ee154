"""HYBRID_SPARK on a tiny random Qwen3 target and drafter, from local paths."""

from collections import Counter

import pytest

from support.live import CHEAP_ROWS, FEW_GRAPHS, GRAPHS_A_STEP, WAYS_IN, live_tiny, together
from support.sampling import assert_sampled_from_target


@pytest.fixture(scope="module", params=["eager", pytest.param("graphs", marks=pytest.mark.slow)])
def server(request, tiny, tmp_path_factory):
    folder, graphs = tmp_path_factory.mktemp("server"), request.param == "graphs"
    flags = "--chunked-prefill-size", 128, *FEW_GRAPHS * graphs
    with live_tiny(folder, tiny, *flags, curve=CHEAP_ROWS, graphs=graphs) as server:
        yield server


@pytest.fixture
def ids(reference, prompts):
    return reference.encode(prompts[-1])


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize(("path", "stream"), WAYS_IN)
def test_the_output_is_that_of_transformers(server, reference, prompts, path, stream, alone):
    with server.unwatched(), server.steps() as steps:
        server.assert_exact(reference, prompts, 150, path, stream, alone)
    assert max(max(step["accept_lengths"]) for step in steps) > 16
    assert {step["graphs"] for step in steps} == {GRAPHS_A_STEP * server.graphs}
    assert alone or any(len(set(step["rows"])) > 1 for step in steps)


def test_every_token_is_credited_to_a_source(server, reference, prompts):
    totals = Counter()
    for reply in together(lambda p: server.generate(reference.encode(p), 150), prompts):
        sources = reply["meta_info"]["hspark_sources"]
        assert sum(sources.values()) == 150
        assert sources["target"] == 1 + reply["meta_info"]["spec_verify_ct"]
        totals.update(sources)
    assert min(totals["dspark"], totals["copy"]) > 50


def test_no_step_reads_a_current_device_value(server, ids):
    options = [
        {},
        {"temperature": 0.8},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.05},
        {"frequency_penalty": 0.1, "min_new_tokens": 5, "logit_bias": {"40": 1}},
        {"request": {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5]}},
    ]
    with server.steps() as steps:
        server.generate(ids, 60)
        together(lambda option: server.generate(ids, 60, **option), options)
    assert len(steps) > 10
    assert [read for step in steps for read in step["host_reads"]] == []


@pytest.mark.parametrize(
    "read",
    [
        "confidence.sum().item()",
        "block.tolist()",
        "confidence.numpy()",
        "bool(greedy[0])",
        "block[block > 3]",
        "confidence.nonzero()",
        "block.unique()",
        "policy._relay._under_way[-1][1][0].numpy()",  # one step old
    ],
)
@pytest.mark.parametrize("server", ["eager"], indirect=True)
def test_a_planted_host_read_is_caught(server, ids, read):
    server.generate(ids, 3)
    (server.folder / "plant").write_text(read)
    with server.steps() as steps:
        server.generate(ids, 3)
    (server.folder / "plant").unlink()
    assert any("<string>" in found for found in steps[-1]["host_reads"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.8}, {"temperature": 1.3, "top_k": 4, "top_p": 0.8, "min_p": 0.2}]
)
def test_sampled_tokens_have_the_targets_distribution(server, reference, prompts, sampling):
    mostly_edits = prompts + prompts[3:] * 2  # few sampled tokens repeat, and their count is chance
    with server.unwatched():
        replies = assert_sampled_from_target(server, reference, mostly_edits, sampling)
    totals = sum((Counter(reply["meta_info"]["hspark_sources"]) for reply in replies), Counter())
    assert min(totals["dspark"], totals["copy"]) > 50
