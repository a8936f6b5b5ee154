"""Where a live server's cost curve comes from, and what it then does with it."""

import json
import time

import pytest
import torch
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

from sglang_hspark.cost.curve import CostCurve
from support.live import CHEAP_ROWS, FEW_GRAPHS, Reference, live, live_tiny
from support.tiny import CONTEXT, END, VOCAB

pytestmark = pytest.mark.slow


def cached(folder):
    (path,) = folder.glob("cost-*.json")
    return path


def refined(folder, before):
    """The cached curve, once the server has written another than the one `before`."""
    deadline = time.monotonic() + 60
    while (curve := CostCurve.load(cached(folder))) == before:
        assert time.monotonic() < deadline, "the server learned nothing"
        time.sleep(0.1)
    return curve


def assert_learns_with_a_prefill_before_every_step(server, folder, before):
    with server.steps() as steps:
        for at in range(40):
            server.generate([40 + at] * (20 + 9 * at), 2)
    assert len({step["rids"][0] for step in steps}) == len(steps) == 40
    assert not any(step["host_reads"] for step in steps)
    after = refined(folder, before)
    assert after.base_ms != before.base_ms
    assert after.prefill_pass_ms != before.prefill_pass_ms


def test_the_curve_is_measured_once_and_again_if_its_file_is_damaged(
    tiny, tmp_path, reference, prompts
):
    def launch():
        with live_tiny(tmp_path, tiny, HSPARK_CACHE_DIR=str(tmp_path)) as server:
            before = CostCurve.load(cached(tmp_path))
            assert_learns_with_a_prefill_before_every_step(server, tmp_path, before)
            with server.steps() as steps:
                server.assert_exact(reference, prompts, 150, alone=True)
        assert not any(step["host_reads"] for step in steps)
        assert {"sglang", "sglang-hspark", "page_size"} <= set(before.measured_on)
        assert before.draft_ms[-1] > 0
        assert before.experts is None
        return (tmp_path / "server.log").read_text()

    assert "the cost curve was measured" in launch()
    assert "the cost curve was read from" in launch()
    cached(tmp_path).write_text('{"base_ms": 1')
    assert "the cost curve was measured" in launch()


@pytest.mark.parametrize(("flags", "graphs"), [("--page-size 16", True), ("--tp-size 2", False)])
def test_steps_are_timed_in_graphs_and_on_two_ranks(
    tiny, tmp_path, reference, prompts, flags, graphs
):
    options = {"graphs": graphs, "HSPARK_CACHE_DIR": str(tmp_path)}
    with live_tiny(tmp_path, tiny, *FEW_GRAPHS, *flags.split(), **options) as server:
        server.assert_exact(reference, prompts, 150)
    assert CostCurve.load(cached(tmp_path)).tier_tokens == (8 if graphs else 1)


def test_two_ranks_start_from_dsparks_table_and_learn_together(tiny, tmp_path, reference, prompts):
    table = {"sample_batch_tokens": [8, 512], "sample_steps_per_sec": [0.5, 0.25]}
    (tmp_path / "sps.json").write_text(json.dumps(table | {"max_batch_tokens": 512}))
    flags = "--tp-size", 2, "--speculative-dspark-sps-table-path", tmp_path / "sps.json"
    with live_tiny(tmp_path, tiny, *flags, HSPARK_CACHE_DIR=str(tmp_path)) as server:
        first = CostCurve.load(cached(tmp_path))
        server.assert_exact(reference, prompts, 150, alone=True)
        assert refined(tmp_path, first).base_ms < 2000
    assert (first.base_ms, first.verify_ms) == (2000, [0, 2000])


def test_a_dear_drafter_is_skipped_and_steps_keep_their_bound(tiny, tmp_path, reference, prompts):
    curve = CHEAP_ROWS | {"verify_ms": [0, 25.6], "draft_requests": [1, 2], "draft_ms": [500, 500]}
    flags = *FEW_GRAPHS, "--speculative-hspark-max-step-ms", 12
    options = {"curve": curve, "graphs": True, "HSPARK_CACHE_DIR": str(tmp_path)}
    with live_tiny(tmp_path, tiny, *flags, **options) as server, server.steps() as steps:
        server.assert_exact(reference, prompts, 150)
        sources = server.generate([40], 200)["meta_info"]["hspark_sources"]
    assert sources["dspark"] == 0 < sources["copy"]
    assert max(sum(step["rows"]) for step in steps) == 16
    assert not list(tmp_path.glob("cost-*"))


def assert_penalised(reference, replies):
    """Of the prompts [40], [41] and so on, under a frequency penalty of 2."""
    for first, reply in enumerate(replies, start=40):
        emitted = torch.eye(VOCAB)[reply["output_ids"]]
        logits = reference.logits([first], reply["output_ids"])
        penalised = logits - 2 * (emitted.cumsum(0) - emitted)
        assert penalised.argmax(-1).tolist() == reply["output_ids"]


def test_steps_with_no_draft_are_exact_and_keep_the_draft_kv(tiny, tmp_path, reference):
    dear = {"verify_ms": [0, 2560], "draft_requests": [1, 2], "draft_ms": [500, 500]}
    with live_tiny(tmp_path, tiny, curve=CHEAP_ROWS | dear) as server:
        with server.steps() as steps:
            replies = server.generate([[40], [41], [42]], 60, frequency_penalty=2)
        assert sum(step["offered"] == [-1] for step in steps) > 30
        assert not any(step["host_reads"] for step in steps)
        assert_penalised(reference, replies)

        # From now on it always drafts: on the KV of those steps, then on that of a prefill.
        always = f"setattr(policy, 'curve', type(policy.curve)(**{CHEAP_ROWS}))"
        note = "print(confidence.tolist(), file=open(WATCH / 'sure', 'a'), flush=True)"
        (tmp_path / "plant").write_text(f"{always}, {note}")
        server.generate([50], 5)
        seen = []
        for cached_tokens in (50, 0):
            (tmp_path / "sure").write_text("")
            reply = server.generate([40, *replies[0]["output_ids"][:50]], 2)
            assert reply["meta_info"]["cached_tokens"] == cached_tokens
            server.server.http.post(server.server.url + "/flush_cache?timeout=30")
            seen += json.loads((tmp_path / "sure").read_text().splitlines()[-1])
    assert seen[0] == pytest.approx(seen[1], abs=1e-5)


def test_an_moe_gets_an_expert_term_with_no_flag(tiny, tmp_path, prompts):
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,
        eos_token_id=END,
    )
    Qwen3MoeForCausalLM(config).save_pretrained(model := tmp_path / "moe")
    AutoTokenizer.from_pretrained(tiny / "target").save_pretrained(model)
    flags, env = ("--speculative-algorithm", "HYBRID_SPARK"), {"HSPARK_CACHE_DIR": str(tmp_path)}
    with live(tmp_path, model, *flags, OMP_NUM_THREADS="1", **env) as server:
        server.assert_exact(Reference(model), prompts, 80)
    curve = CostCurve.load(cached(tmp_path))
    assert curve.experts.together[0] == 2
    assert not curve.draft_ms
