"""The paper's policy on a live server, and whether replay foretells what a server does."""

import json

import pytest

from sglang_hspark.cli.main import main
from sglang_hspark.replay.files import read_traces
from support.live import CHEAP_ROWS, DTYPE, live_tiny
from support.sampling import assert_sampled_from_target

pytestmark = pytest.mark.slow
TOKENS = 250


@pytest.fixture(scope="module")
def recorded(tiny, prompts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    requests = [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    flags = f"""--model-path {tiny}/target --speculative-draft-model-path {tiny}/drafter
        --dtype {DTYPE} --max-tokens {TOKENS} --max-running-requests 4"""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        main(["record", f"{folder}/requests.jsonl", "-o", f"{folder}/a.jsonl.gz", *flags.split()])
        yield folder / "a.jsonl.gz"


def test_a_recording_holds_the_models_output_and_a_block_for_each_token(
    recorded, reference, prompts
):
    right = []
    for line, (trace, prompt) in enumerate(zip(read_traces(recorded), prompts, strict=True), 1):
        assert (trace.id, trace.prompt_ids) == (line, reference.encode(prompt))
        assert trace.output_ids == reference.generate(tuple(trace.prompt_ids), TOKENS)
        right += [t == block[0] for t, block in zip(trace.output_ids, trace.draft_ids, strict=True)]
    assert sum(right) > 0.3 * len(right)


@pytest.mark.parametrize("policy", ["hspark", "paper"])
def test_replay_foretells_the_accept_length(
    recorded, tiny, tmp_path, reference, prompts, policy, capsys
):
    with live_tiny(
        tmp_path, tiny, "--speculative-hspark-policy", policy, curve=CHEAP_ROWS
    ) as server:
        steps = 0
        for trace in read_traces(recorded):
            reply = server.generate(trace.prompt_ids, TOKENS)
            assert reply["output_ids"] == trace.output_ids
            steps += reply["meta_info"]["spec_verify_ct"]
        if policy == "paper":  # its drafts are greedy, whatever the request
            assert_sampled_from_target(server, reference, prompts[:3], {"temperature": 0.7})
    options = f"--policy {policy} --batch-size 1 --cost-curve {tmp_path}/curve.json --json"
    main(["replay", str(recorded), *options.split()])
    foretold = json.loads(capsys.readouterr().out)["accept_length"]
    assert foretold == pytest.approx(len(prompts) * TOKENS / steps, rel=0.1)


def test_a_server_respells_with_its_own_tokenizer(tiny, tmp_path, reference, prompts):
    with live_tiny(tmp_path, tiny, curve=CHEAP_ROWS) as server:
        # No token of a byte vocabulary is a cue, so all are made one.
        (tmp_path / "plant").write_text(
            "policy._respeller._cued.fill(7), (WATCH / 'low').write_text(str(policy._start.min()))"
        )
        server.assert_exact(reference, prompts, TOKENS, alone=True)
    assert int((tmp_path / "low").read_text()) < -3 * len(prompts[-1])
