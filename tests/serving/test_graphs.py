"""What holds only of graphs. test_tiny.py runs on recorded graphs too."""

import pytest
import requests

from sglang_hspark.server import ServerError
from support.live import CHEAP_ROWS, FEW_GRAPHS, FEW_TIERS, GRAPHS_A_STEP, live_tiny

pytestmark = pytest.mark.slow


def test_graphs_choose_and_accept_as_eager_steps_do(tiny, tmp_path, reference, prompts):
    """A broken drafter or selection would still give the right tokens, only fewer a step."""
    batch = [reference.encode(prompt) for prompt in prompts[1:]]
    sampling = [{"temperature": 0, "max_new_tokens": 60 + 30 * i} for i in range(len(batch))]
    seen = []
    for graphs in (False, True):
        server = live_tiny(tmp_path, tiny, *FEW_GRAPHS, curve=CHEAP_ROWS, graphs=graphs)
        with server as server, server.steps() as steps:
            server.server.post("/generate", input_ids=batch, sampling_params=sampling)
        assert {step["graphs"] for step in steps} == {GRAPHS_A_STEP * graphs}
        seen.append([(step["rows"], step["accept_lengths"]) for step in steps])
    assert seen[0] == seen[1]
    assert {len(rows) for rows, _ in seen[0]} >= {1, 3, 5}


def test_a_batch_beyond_the_drafters_graphs_still_verifies_in_one(
    tiny, tmp_path, reference, prompts
):
    flags = *FEW_TIERS, "--cuda-graph-bs-decode", 2
    server = live_tiny(tmp_path, tiny, *flags, "--page-size", 16, curve=CHEAP_ROWS, graphs=True)
    with server as server, server.steps() as steps:
        server.assert_exact(reference, prompts, 150)
        server.assert_exact(reference, prompts[:1], 20)
    assert {(len(step["rows"]) > 2, step["graphs"]) for step in steps} == {
        (True, 1),
        (False, GRAPHS_A_STEP),
    }


@pytest.mark.parametrize("flags", ["--tp-size 2", "--disable-overlap-schedule"])
def test_graphs_are_exact_under_other_schedules(tiny, tmp_path, reference, prompts, flags):
    server = live_tiny(tmp_path, tiny, *FEW_GRAPHS, *flags.split(), curve=CHEAP_ROWS, graphs=True)
    with server as server, server.steps() as steps:
        server.assert_exact(reference, prompts, 150)
    assert {step["graphs"] for step in steps} == {GRAPHS_A_STEP}
    assert {read for step in steps for read in step["host_reads"]} <= {"seq_lens_cpu"}


def answer(tiny, tmp_path, ids, fault, graphs):
    """The self-check would stop the launch, before the fault could show in a served step."""
    options = {"curve": CHEAP_ROWS, "graphs": graphs, "FAULT": fault, "HSPARK_SELF_CHECK": "off"}
    with live_tiny(tmp_path, tiny, *FEW_GRAPHS, **options) as server:
        return server.generate(ids, 100)["output_ids"]


def test_a_baked_in_python_value_changes_the_output(tiny, tmp_path, reference, prompts):
    ids = reference.encode(prompts[-1])
    wanted = reference.generate(tuple(ids), 100)
    assert answer(tiny, tmp_path, ids, "baked_value", graphs=False) == wanted
    assert answer(tiny, tmp_path, ids, "baked_value", graphs=True) != wanted


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("reallocated_buffer", "has been freed"), ("host_read", "reads the device during a capture")],
)
def test_a_planted_fault_raises(tiny, tmp_path, fault, cause):
    with pytest.raises((ServerError, requests.ConnectionError)):
        answer(tiny, tmp_path, [40, 41], fault, graphs=True)
    assert cause in (tmp_path / "server.log").read_text()
