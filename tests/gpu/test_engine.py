"""The server on a GPU, on the tiny model in float16. Any wait for the device in a step ends it.

Batches of other shapes round differently, so an output may leave plain decoding's at a near tie.
Transformers, in float32, says whether it was one.
"""

import re
from collections import Counter
from importlib.util import find_spec

import pytest
import torch

from support.live import CHEAP_ROWS, GRAPHS_A_STEP, live, live_tiny, together
from support.sampling import NEAR_TIE, assert_greedy, assert_sampled_from_target

TOKENS = 300
SMALL = "--max-total-tokens", 30000, "--chunked-prefill-size", 128, "--mem-fraction-static", 0.5
FLASHINFER = "--attention-backend", "flashinfer"
SETTINGS = {
    "default": (),
    "eager": (*FLASHINFER, "--disable-cuda-graph"),
    "pages, timed curve": (*FLASHINFER, "--page-size", 16),
    "even": ("--attention-backend", "triton", "--max-running-requests", 12),
    "fa3": ("--attention-backend", "fa3", "--max-running-requests", 12),
}

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory, reference, prompts):
    flags = *SMALL, *SETTINGS["eager"]
    with live(tmp_path_factory.mktemp("plain"), tiny / "target", *flags) as server:
        return [server.generate(reference.encode(p), TOKENS)["output_ids"] for p in prompts]


# When the tests run in several processes, each setting's server is started in only one of them.
@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SETTINGS],
)
def server(request, tiny, tmp_path_factory):
    if request.param == "fa3" and torch.cuda.get_device_capability()[0] > 9:
        pytest.skip("fa3 does not run on this card")
    curve = None if "timed" in request.param else CHEAP_ROWS
    folder, flags = tmp_path_factory.mktemp("server"), (*SMALL, *SETTINGS[request.param])
    with live_tiny(folder, tiny, *flags, curve=curve, graphs=request.param != "eager") as server:
        server.may_skip = curve is None
        yield server


def assert_replayed(server, steps):
    """Under a timed curve, a step may do without DSpark and its graph."""
    wanted = {GRAPHS_A_STEP, GRAPHS_A_STEP - server.may_skip} if server.graphs else {0}
    assert {step["graphs"] for step in steps} <= wanted


def test_a_model_with_no_drafter(tiny, tmp_path, reference, prompts):
    flags = *SMALL, *FLASHINFER, "--speculative-algorithm", "HYBRID_SPARK"
    batch = [reference.encode(prompt) for prompt in prompts]
    with live(tmp_path, tiny / "target", *flags) as server, server.steps() as steps:
        replies = server.generate(batch, TOKENS)
    for ids, reply in zip(batch, replies, strict=True):
        assert_greedy(reference, ids, reply["output_ids"])
    assert {step["graphs"] for step in steps} == {GRAPHS_A_STEP - 1}
    assert replies[-1]["meta_info"]["spec_accept_length"] > 2


@pytest.mark.parametrize("copies", [0, 1, 7], ids=["alone", "together", "crowded"])
def test_the_output_is_that_of_plain_decoding(plain, server, reference, prompts, copies):
    batch = [reference.encode(prompt) for prompt in prompts] * max(copies, 1)
    with server.steps() as steps:
        if copies:
            replies = server.generate(batch, TOKENS)
        else:
            replies = [server.generate(ids, TOKENS) for ids in batch]
    outputs = [reply["output_ids"] for reply in replies]
    for ids, output in zip(batch, outputs, strict=True):
        assert_greedy(reference, ids, output)
    assert sum(own == plain[i % len(plain)] for i, own in enumerate(outputs)) >= len(batch) / 2
    assert_replayed(server, steps)
    assert not any(step["host_reads"] for step in steps)
    totals = sum((Counter(reply["meta_info"]["hspark_sources"]) for reply in replies), Counter())
    assert totals["dspark"] > 50 or server.may_skip
    assert totals["copy"] > totals["target"]


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.8}, {"temperature": 1.3, "top_k": 4}, {"temperature": 1.0, "min_p": 0.2}],
)
def test_sampled_tokens_have_the_targets_distribution(server, reference, prompts, sampling):
    with server.steps() as steps:
        assert_sampled_from_target(server, reference, prompts, sampling, slack=NEAR_TIE)
    assert_replayed(server, steps)


def test_requests_of_every_kind_share_a_batch(server, reference, prompts):
    ids, bias = reference.encode(prompts[-1]), torch.zeros(reference.model.config.vocab_size)
    bias[40] = 6
    kinds = [
        {},
        {"logit_bias": {"40": 6}},
        {"request": {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5]}},
        {"regex": "[!-~]{30}[0-9]{30}"},
        {"frequency_penalty": 0.2},
        {"temperature": 0.7, "top_p": 0.9},
    ]
    greedy, biased, scored, ruled, penalised, _ = together(
        lambda kind: server.generate(ids, TOKENS, **kind), kinds
    )
    assert_greedy(reference, ids, greedy["output_ids"])
    assert_greedy(reference, ids, biased["output_ids"], bias)
    assert re.fullmatch(kinds[3]["regex"], ruled["text"])
    emitted = torch.eye(len(bias))[penalised["output_ids"]]
    assert_greedy(reference, ids, penalised["output_ids"], -0.2 * (emitted.cumsum(0) - emitted))
    wanted = reference.logits(ids, scored["output_ids"]).log_softmax(-1)
    got = torch.tensor([entry[0] for entry in scored["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(got, wanted.amax(-1), atol=NEAR_TIE, rtol=0)
