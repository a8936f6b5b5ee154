"""HYBRID_SPARK on tiny models with recurrent layers, beside Transformers."""

import pytest

from serving.test_cpu_recurrent import (
    CACHE,
    SMALL,
    assert_follows,
    assert_sees_an_image,
    assert_two_turns,
)
from support import recurrent
from support.live import DEAR_ROWS, Reference, live, together

pytestmark = pytest.mark.slow

OURS = "--speculative-algorithm", "HYBRID_SPARK"


def assert_copies_break_and_go_on(server, reference):
    """Each prompt holds what the model goes on to write, with some tokens changed. The requests
    outgrow the KV pool together."""

    def edit(first):
        text = reference.generate((first,), 100)
        ids = [first, *(40 if at % 29 == 28 else token for at, token in enumerate(text)), first]
        reply = server.generate(ids, 150, {"return_logprob": True})
        assert_follows(reply, reference.logits(ids, reply["output_ids"]))
        return reply["meta_info"]

    with server.steps() as steps:
        infos = together(edit, range(40, 44))
    assert not any(step["host_reads"] for step in steps)
    assert sum(info["num_retractions"] for info in infos) > 0
    return steps


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_gated_delta_with_its_mtp_head(tmp_path, graphs):
    model = recurrent.gated_delta(tmp_path / "model")
    flags = (
        *CACHE,
        *SMALL,
        *OURS,
        "--max-total-tokens",
        900,
        *("--cuda-graph-bs-decode", 1, 4) * graphs,
    )
    options = {
        "curve": DEAR_ROWS,
        "graphs": graphs,
        "OMP_NUM_THREADS": "1",
        "SGLANG_INIT_NEW_TOKEN_RATIO": "0.05",
    }
    with live(tmp_path, model, *flags, **options) as server:
        assert_two_turns(server, reference := Reference(model))
        assert_sees_an_image(server, model, tmp_path)
        steps = assert_copies_break_and_go_on(server, reference)
    assert {step["width"] for step in steps} == {4, 16}
    assert {*range(1, 5), 16} < {length for step in steps for length in step["accept_lengths"]}
