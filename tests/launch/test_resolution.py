"""What a launch resolves to, or why it is refused. No model is loaded."""

import json
from pathlib import Path

import pytest
import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig

from sglang_hspark.drafters.known import KNOWN, known_drafter
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import options_of
from support.launching import changed, launcher, refusal
from support.live import CHEAP_ROWS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def launch(tiny):
    return launcher(tiny / "target", tiny / "drafter")


@pytest.mark.parametrize("name", ["HYBRID_SPARK", "hybrid_spark"])
def test_it_resolves_to_a_wide_dspark_under_overlap_scheduling(launch, name):
    cfg = resolving_view(launch(algorithm=name))
    assert cfg.speculative_algorithm == "DSPARK"
    assert (cfg.speculative_dspark_block_size, cfg.speculative_num_draft_tokens) == (7, 256)
    assert not cfg.disable_overlap_schedule


def test_stock_dspark_keeps_its_window_after_ours_has_resolved(launch):
    launch()
    cfg = resolving_view(launch("--enable-custom-logit-processor", algorithm="DSPARK"))
    assert cfg.speculative_num_draft_tokens == 8


def test_a_flag_beats_its_variable(launch, tmp_path, monkeypatch):
    (tmp_path / "curve.json").write_text(json.dumps(CHEAP_ROWS))
    monkeypatch.setenv("HSPARK_COST_CURVE", str(tmp_path / "curve.json"))
    monkeypatch.setenv("HSPARK_MAX_CHAIN", "20")
    options = options_of(launch("--speculative-hspark-max-chain", 31))
    assert (options.max_chain, options.cost_curve.base_ms) == (31, 10)


@pytest.mark.parametrize("algorithm", ["HYBRID_SPARK", "DSPARK"])
def test_the_small_drafter_is_picked_for_its_model(launch, algorithm):
    cfg = resolving_view(launch(model=SMOL, drafter=None, algorithm=algorithm))
    weights = Path(cfg.speculative_draft_model_path, "model.safetensors")
    assert weights.stat().st_size <= 16_000_000


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("Qwen/Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("models/qwen3-8b/", "deepseek-ai/dspark_qwen3_8b_block7"),
        ("hub/models--Qwen--Qwen3-14B/snapshots/0f3", "deepseek-ai/dspark_qwen3_14b_block7"),
        (SMOL, KNOWN[SMOL]),
        ("Qwen/Qwen3-4B-FP8", KNOWN["Qwen/Qwen3-4B"]),
        ("models/Qwen3-8B-AWQ", KNOWN["Qwen/Qwen3-8B"]),
        ("someone/Qwen3-14B-GPTQ-Int4", KNOWN["Qwen/Qwen3-14B"]),
        ("hub/models--someone--Qwen3-8B-quantized.w4a16/snapshots/0f3", KNOWN["Qwen/Qwen3-8B"]),
        ("someone/Qwen3-8B-FP8-dynamic", KNOWN["Qwen/Qwen3-8B"]),
        ("Qwen/Qwen3-4B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507-FP8", None),
        ("hub/models--Qwen--Qwen3-4B-Thinking-2507/snapshots/0f3", None),
        ("someone/Qwen3-8B-FP8-tuned", None),
        ("someone/Tuned-Qwen3-8B-AWQ", None),
    ],
)
def test_known_drafters(model, drafter):
    assert known_drafter(model) == drafter


@pytest.mark.parametrize("algorithm", ["HYBRID_SPARK", "DSPARK"])
def test_a_quantised_build_gets_its_drafter_unquantised(launch, tmp_path, algorithm):
    model = tmp_path / "SmolLM2-135M-Instruct-AWQ"
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    AutoConfig.from_pretrained(SMOL, dtype="float16").save_pretrained(tmp_path / "stored")
    changed(tmp_path / "stored", model, quantization_config=awq)
    args = launch("--quantization", "awq", model=model, drafter=None, algorithm=algorithm)
    assert resolving_view(args).speculative_draft_model_path == KNOWN[SMOL]
    drafter = ModelConfig.from_server_args(args, model_path=KNOWN[SMOL], is_draft_model=True)
    assert (drafter.quantization, drafter.dtype) == (None, torch.float16)


def test_the_drafter_is_quantised_only_by_its_own_flag(launch):
    flags = "--quantization", "fp8", "--load-format", "bitsandbytes"
    cfg = resolving_view(launch(*flags))
    assert cfg.speculative_draft_model_quantization is None
    assert cfg.speculative_draft_load_format == "auto"
    cfg = resolving_view(launch("--speculative-draft-model-quantization", "fp8"))
    assert cfg.speculative_draft_model_quantization == "fp8"


def test_a_drafter_inside_the_models_folder_is_picked(launch, tiny, tmp_path):
    model = changed(tiny / "target", tmp_path / "model")
    drafter = changed(tiny / "drafter", model / "dspark")
    cfg = resolving_view(launch(model=model, drafter=None))
    assert cfg.speculative_draft_model_path == str(drafter)


def test_stock_dspark_keeps_a_drafter_that_its_model_bundles(launch, tiny, tmp_path):
    model = changed(tiny / "target", tmp_path / "Qwen3-4B", dspark_block_size=7)
    cfg = resolving_view(launch(model=model, drafter=None, algorithm="DSPARK"))
    assert cfg.speculative_draft_model_path == str(model)


def test_a_model_may_have_no_drafter(launch, tiny):
    for model, drafter in ((tiny / "target", None), (SMOL, "none")):
        cfg = resolving_view(launch(model=model, drafter=drafter))
        assert (cfg.speculative_draft_model_path, cfg.speculative_num_draft_tokens) == (None, 256)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 128}, "hidden size of 128, but the model's is 64"),
        ({"vocab_size": 999}, "vocabulary size of 999"),
        ({"num_target_layers": 36}, "layer count of 36"),
        ({"target_layer_ids": [0, 3]}, "layer 3"),
        ({"enable_confidence_head": False}, "no confidence head"),
        ({"markov_rank": 0}, "no Markov head"),
        ({"mask_token_id": 999}, "no mask token"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(launch, tiny, tmp_path, change, words):
    assert words in refusal(launch, drafter=changed(tiny / "drafter", tmp_path / "d", **change))


def test_a_folder_that_holds_no_drafter_is_refused(launch, tiny, tmp_path):
    assert "cannot read the drafter" in refusal(launch, drafter=tmp_path)
    assert "is a Qwen3ForCausalLM" in refusal(launch, drafter=tiny / "target")


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-dp-attention",
        "--pp-size 2",
        "--enable-unified-memory",
        "--speculative-hspark-max-step-ms 0",
        "--speculative-hspark-max-step-ms soon",
        "--attention-backend torch_native",
        "--speculative-hspark-max-chain 256",
        "--speculative-hspark-max-chain many",
        "--speculative-hspark-max-chain 5",
        "--speculative-hspark-cost-curve missing.json",
    ],
)
def test_an_unsupported_flag_is_refused_by_name(launch, flags):
    assert flags.split()[0] in refusal(launch, *flags.split())


@pytest.mark.parametrize(
    ("name", "value"), [("SGLANG_RAGGED_VERIFY_MODE", "static"), ("SGLANG_SIMULATE_ACC_LEN", "3")]
)
def test_an_unsupported_variable_is_refused_by_name(launch, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert name in refusal(launch)


def test_our_flags_are_not_ignored_under_another_algorithm(launch):
    words = refusal(launch, "--speculative-hspark-max-chain", 31, algorithm="DSPARK")
    assert "--speculative-algorithm HYBRID_SPARK" in words


def test_a_program_gets_an_exception_in_place_of_an_exit(tiny):
    args = ServerArgs(
        model_path=str(tiny / "target"), speculative_algorithm="HYBRID_SPARK", pp_size=2
    )
    with pytest.raises(LaunchError, match="--pp-size"):
        args.resolve_once()
