"""Launches of models with DeepSeek's sparse attention. No model is loaded."""

import pytest
from sglang.srt.arg_groups.overrides import resolving_view

from sglang_hspark.options import ALGORITHM, options_of
from support.cards import verifier
from support.launching import refusal
from support.recipes import DFLASH2, GLM, GLM_FLASH

MODELS = {
    "DeepSeek-V3.2": GLM
    | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v3"},
    "GLM": GLM,
    "GLM Flash": GLM_FLASH,
}
# What SGLang derives from the model, which our choice of a backend must leave alone.
DERIVED = "page_size", "kv_cache_dtype", "dsa_prefill_backend", "dsa_decode_backend"


@pytest.fixture
def launch(resolve_configs):
    def launch(*flags, model="GLM", card="H200", drafter=None, algorithm=ALGORITHM):
        return resolve_configs(card, MODELS[model], drafter, flags, algorithm=algorithm)

    return launch


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("card", "widths"), [("H200", (6, 16)), ("B200", (6,))])
def test_only_hopper_gets_a_second_width(launch, model, card, widths):
    flags = "--speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6"
    args, stock = (
        launch(*flags.split(), model=model, card=card, algorithm=algorithm)
        for algorithm in (ALGORITHM, "EAGLE")
    )
    cfg, options = resolving_view(args), options_of(args)
    assert (options.drafter, options.widths) == ("mtp", widths)
    assert verifier(args) == cfg.speculative_draft_attention_backend == "dsa"
    for field in DERIVED:
        assert getattr(cfg, field) == getattr(resolving_view(stock), field), field


@pytest.mark.parametrize("model", ["GLM", "GLM Flash"])
@pytest.mark.parametrize(
    ("drafter", "card", "widths"),
    [("none", "H200", (2, 16)), ("none", "B200", (4,)), (DFLASH2, "H200", (8, 16))],
)
def test_it_serves_without_its_head(launch, model, drafter, card, widths):
    args = launch(model=model, card=card, drafter=drafter)
    assert (verifier(args), options_of(args).widths) == ("dsa", widths)
    assert resolving_view(args).speculative_draft_attention_backend != "dsa"


@pytest.mark.parametrize(
    ("flags", "card", "words"),
    [
        ("--attention-backend fa3", "H200", "pass --attention-backend dsa"),
        ("", "Ampere", "dsa does not run on this device"),
        ("--disaggregation-mode decode", "H200", "--disaggregation-mode is not supported"),
        ("--moe-dense-tp-size 1 --tp 2", "H200", "--moe-dense-tp-size is not supported"),
    ],
)
def test_what_it_cannot_take_is_refused(launch, flags, card, words):
    assert words in refusal(launch, *flags.split(), card=card, drafter="none")


def test_streaming_sessions_are_refused_only_where_index_keys_are_pooled(launch):
    flag = "--enable-streaming-session"
    assert resolving_view(launch(flag)).enable_streaming_session
    assert f"{flag} is not supported" in refusal(launch, flag, model="GLM Flash")
