"""The self-check of the step, in live servers. Every other test's server passes it too."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

from sglang_hspark.server import ServerError
from support.live import CHEAP_ROWS, FEW_GRAPHS, live, live_tiny

pytestmark = pytest.mark.slow
PASSED = "the self-check passed in"
CAUSES = {
    "wrong_position": r"the position of row \d+ is \d+, not \d+",
    "slots_run_on_past_a_page": r"the KV slot of row \d+ is \d+, not [1-9]",
    "padding_writes_to_a_real_slot": r"the KV slot of row \d+ is \d+, not 0",
    "rejected_row_is_committed": "the next position of request",
    "target_tokens_are_of_other_rows": "did not get its likeliest token",
    "lost_mask": "sees later tokens",
    "mask_is_one_too_long": "sees later tokens",
    "lost_window": "layer 0.*before its sliding window",
    "window_is_one_too_long": "layer 0.*before its sliding window",
    "window_is_one_too_short": "does not see the token at position",
    "lost_chunk": "layer 1.*before its attention chunk",
    "stale_slot": "sees a stale KV slot",
    "another_requests_slot": "or another request's",
    "far_rows_are_not_computed": "row 128 does not see the token",
}


@pytest.fixture(scope="module")
def said(tiny, tmp_path_factory):
    """Of each fault, on a model with a window and chunks. With none, the server starts."""
    folder, flags = tmp_path_factory.mktemp("faults"), ("--page-size", 16, "--dtype", "bfloat16")
    with live_tiny(folder, tiny, *flags, curve=CHEAP_ROWS, FAULT="each_fault"):
        assert PASSED in (folder / "server.log").read_text()
    return json.loads((folder / "faults.json").read_text())


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_is_found_and_named(said, fault):
    assert re.search(CAUSES[fault], said[fault] or "nothing")


def test_a_fault_in_a_graph_stops_the_launch(tiny, tmp_path):
    fault = {"FAULT": "one_fault", "STEP_FAULT": "stale_slot"}
    server = live_tiny(tmp_path, tiny, *FEW_GRAPHS, curve=CHEAP_ROWS, graphs=True, **fault)
    with pytest.raises(ServerError, match=r"self-check failed.*stale KV slot.*; serve"), server:
        pass


def test_it_can_be_switched_off(tiny, tmp_path):
    flags = "--speculative-hspark-self-check", "off"
    fault = {"FAULT": "one_fault", "STEP_FAULT": "lost_mask"}
    with live_tiny(tmp_path, tiny, *flags, curve=CHEAP_ROWS, **fault):
        assert PASSED not in (tmp_path / "server.log").read_text()


def test_a_model_that_runs_through_transformers_is_checked(tiny, tmp_path):
    flags = "--model-impl", "transformers", "--speculative-algorithm", "HYBRID_SPARK"
    with live(tmp_path, tiny / "target", *flags, curve=CHEAP_ROWS):
        assert PASSED in (tmp_path / "server.log").read_text()


def test_rounding_raises_no_false_alarm(tiny, tmp_path):
    """An MoE in bfloat16, with FP8 in its KV cache and its activations, and sums in no order."""
    torch.manual_seed(0)
    config = json.loads((tiny / "target" / "config.json").read_text())
    sizes = {name: config[name] for name in config if re.search("_size$|^num_|head_dim", name)}
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = Qwen3MoeConfig(**sizes, **experts, initializer_range=0.2, max_position_embeddings=1024)
    Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "moe")
    AutoTokenizer.from_pretrained(tiny / "target").save_pretrained(tmp_path / "moe")
    flags = "--dtype bfloat16 --kv-cache-dtype fp8_e4m3 --speculative-algorithm HYBRID_SPARK"
    with live(tmp_path, tmp_path / "moe", *flags.split(), curve=CHEAP_ROWS, FAULT="gpu_rounding"):
        assert PASSED in (tmp_path / "server.log").read_text()
