"""LoRA, on two ranks among which a MiMo deals out the rows of its dense layers."""

import json

import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from scenarios.pair import assert_long_chains
from support.adapter import adapt
from support.drafters import flags_for
from support.live import Reference, live

pytestmark = pytest.mark.slow
TOKENS = 100
MIMO = {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "hybrid_layer_pattern": [0, 0, 0],
    "moe_layer_freq": [0, 0, 0],
    "n_routed_experts": 2,
    "layernorm_epsilon": 1e-6,
    "rope_theta": 10000.0,
    "v_head_dim": 16,
    "swa_head_dim": 16,
    "swa_v_head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "sliding_window_size": 128,
}


@pytest.fixture
def mimo(tiny, tmp_path):
    """With no experts, window or sinks it is a Llama, which is what Transformers takes it for."""
    config = json.loads((tiny / "target/config.json").read_text())
    shape = LlamaConfig(**{k: v for k, v in config.items() if k in vars(LlamaConfig())})
    folder = tmp_path / "mimo"
    LlamaForCausalLM.from_pretrained(tiny / "target", config=shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny / "target").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(shape.to_dict() | MIMO))
    return folder


def test_adapted_and_plain_requests_share_their_steps(mimo, tiny, tmp_path):
    """DFlash borrows two of the adapted layers. Its block of 5 rows does not divide by 2."""
    models = {"own": Reference(mimo), None: Reference(mimo)}
    adapt(models["own"].model, tmp_path / "adapter")
    asked = [(models[None].encode(text), name) for text in ("a", "bc", "def") for name in models]
    flags = "--lora-paths", f"own={tmp_path / 'adapter'}", "--tp-size", 2, "--moe-dense-tp-size", 1
    flags += "--speculative-algorithm", "HYBRID_SPARK", *flags_for("dflash", tiny)
    flags += "--speculative-num-draft-tokens", 5, "--max-running-requests", len(asked)
    options = {"OMP_NUM_THREADS": "1", "WATCH_READS": "0"}
    with live(tmp_path, mimo, *flags, **options) as hybrid, hybrid.steps() as steps:
        request = {"lora_path": [name for _, name in asked]}
        replies = hybrid.generate([ids for ids, _ in asked], TOKENS, request)
    wanted = [models[name].generate(tuple(ids), TOKENS) for ids, name in asked]
    assert wanted[0] != wanted[1]
    assert [reply["output_ids"] for reply in replies] == wanted
    assert {step["width"] for step in steps} == {6}
    assert_long_chains(steps, 6)
    assert max(len(step["rids"]) for step in steps) == len(asked)
