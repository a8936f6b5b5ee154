"""HYBRID_SPARK on a tiny random Qwen3 target and drafter, from local paths."""

import re
from collections import Counter

import pytest
import torch

from sglang_hspark.cli.server import ServerError
from support.live import CHEAP_ROWS, FEW_GRAPHS, GRAPHS_A_STEP, WAYS_IN, live_tiny, together
from support.sampling import assert_sampled_from_target
from support.tiny import CONTEXT, END


@pytest.fixture(scope="module", params=["eager", "graphs"])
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
    with server.steps() as steps:
        server.assert_exact(reference, prompts, 150, path, stream, alone)
    assert max(max(step["gained"]) for step in steps) > 16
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


@pytest.mark.parametrize("server", ["eager"], indirect=True)
def test_nan_confidences_change_no_token(server, reference, prompts):
    (server.folder / "plant").write_text("confidence.fill_(float('nan'))")
    try:
        server.assert_exact(reference, prompts, 150)
    finally:
        (server.folder / "plant").unlink()


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.8}, {"temperature": 1.3, "top_k": 4, "top_p": 0.8, "min_p": 0.2}]
)
def test_sampled_tokens_have_the_targets_distribution(server, reference, prompts, sampling):
    replies = assert_sampled_from_target(server, reference, prompts, sampling)
    totals = sum((Counter(reply["meta_info"]["hspark_sources"]) for reply in replies), Counter())
    assert min(totals["dspark"], totals["copy"]) > 50


def test_greedy_requests_stay_exact_beside_sampled_ones(server, reference, ids):
    sampling = [{"temperature": t, "max_new_tokens": 150} for t in (1, 0, 0.5, 0)]
    replies = server.server.post("/generate", input_ids=[ids] * 4, sampling_params=sampling).json()
    wanted = reference.generate(tuple(ids), 150)
    assert [reply["output_ids"] == wanted for reply in replies] == [False, True, False, True]


def test_logprobs_are_those_of_transformers(server, reference, ids):
    def ask(top):
        request = {"return_logprob": True, "top_logprobs_num": top, "token_ids_logprob": [7, top]}
        return server.generate(ids, 150, request)

    for top, reply in zip((1, 3), together(ask, (1, 3)), strict=True):
        wanted, info = (
            reference.logits(ids, reply["output_ids"]).log_softmax(-1),
            reply["meta_info"],
        )
        got = {
            "own": [[entry] for entry in info["output_token_logprobs"]],
            "top": info["output_top_logprobs"],
            "asked": info["output_token_ids_logprobs"],
        }
        columns = {
            "own": torch.tensor(reply["output_ids"])[:, None],
            "top": wanted.topk(top).indices,
            "asked": torch.tensor([[7, top]] * 150),
        }
        for kind, rows in got.items():
            assert [[entry[1] for entry in row] for row in rows] == columns[kind].tolist()
            values = torch.tensor([[entry[0] for entry in row] for row in rows])
            torch.testing.assert_close(values, wanted.gather(1, columns[kind]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 0.2},
        {"presence_penalty": 1.0},
        {"repetition_penalty": 1.1},
        {"logit_bias": {"40": 6.0}},
        {"min_new_tokens": 70, "logit_bias": {str(END): 100.0}},
    ],
)
def test_each_token_is_penalised_for_all_before_it(server, reference, ids, options):
    with server.steps() as steps:
        output = server.generate(ids, 100, **options)["output_ids"]
    assert max(max(step["gained"]) for step in steps) > 4
    assert output != reference.generate(tuple(ids), 100)
    for at, logits in enumerate(reference.logits(ids, output)):
        counts = torch.tensor(output[:at], dtype=torch.int64).bincount(minlength=len(logits))
        logits -= options.get("frequency_penalty", 0) * counts
        logits -= options.get("presence_penalty", 0) * (counts > 0)
        logits *= options.get("repetition_penalty", 1) ** -(logits.sign() * (counts > 0))
        for token, bias in options.get("logit_bias", {}).items():
            logits[int(token)] += bias * (at >= options.get("min_new_tokens", 0))
        assert output[at] == logits.argmax()


def test_a_grammar_rules_out_a_copy_that_breaks_it(server, reference, ids):
    reply = server.generate(ids, 80, regex="[!-~]{30}[0-9]{30}")
    assert re.fullmatch("[!-~]{30}[0-9]{30}", reply["text"])
    allowed = [
        reference.tokenizer.encode(bytes(r).decode()) for r in (range(33, 127), range(48, 58))
    ]
    for at, logits in enumerate(reference.logits(ids, reply["output_ids"])[:60]):
        tokens = allowed[at // 30]
        assert reply["output_ids"][at] == tokens[logits[tokens].argmax()]


@pytest.mark.parametrize("tokens", [1, 2, 3, 77])
def test_the_length_limit_may_fall_anywhere(server, reference, ids, tokens):
    assert (
        server.generate(ids, tokens)["output_ids"] == reference.generate(tuple(ids), 150)[:tokens]
    )


def test_the_first_stop_in_a_chain_wins(server, reference, ids):
    output = reference.generate(tuple(ids), 150)
    firsts = [at for at in range(1, 140) if output[at] not in output[:at]]
    for at in firsts[-6:]:
        later = reference.tokenizer.decode(output[at : at + 3])
        reply = server.generate(ids, 150, stop_token_ids=[output[at]], stop=later)
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": output[at]}
        assert reply["output_ids"] == output[: at + 1]


def test_one_token_of_prompt_up_to_the_end_of_the_context(server, reference):
    replies = together(lambda token: server.generate([token], CONTEXT - 3), [40, 50])
    for token, reply in zip([40, 50], replies, strict=True):
        assert reply["output_ids"] == reference.generate((token,), CONTEXT - 3)


def test_an_unsupported_request_gets_a_400_and_the_server_goes_on(server, ids):
    with pytest.raises(ServerError, match=r"400.*return_sampling_mask"):
        server.generate(ids, 5, {"return_sampling_mask": True}, temperature=1, top_k=3)
    assert len(server.generate(ids, 5)["output_ids"]) == 5
