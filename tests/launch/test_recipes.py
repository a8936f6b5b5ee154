"""The cookbook's recipes, under their own algorithms and under ours. No model is loaded."""

import shlex
from pathlib import Path

import pytest
import sglang.srt
from sglang.srt.arg_groups.overrides import resolving_view

from sglang_hspark.options import ALGORITHM, options_of
from support.cards import verifier
from support.launching import refusal
from support.recipes import KIMI, RECIPES

PACKED = ()
# The drafter, the backends of the target and of the drafter, and the widths of even verification.
SERVED = {
    "Qwen3.8-27B": ("dspark", "flashinfer", "flashinfer", (8, 16)),
    "Qwen3.5-397B": ("mtp", "flashinfer", "flashinfer", (4, 16)),
    "Kimi-K3": ("dspark", "fa3", "flashinfer", (8,)),
    "Nemotron 3.5 Super": ("mtp", "flashinfer", "flashinfer", (4,)),
    "GLM-5.3-Flash": ("mtp", "dsa", "dsa", (6, 16)),
    "GLM-5.3": ("mtp", "dsa", "dsa", (6, 16)),
    "MiMo-V2.6": ("dflash", "fa4", "fa4", (8,)),
    "Laguna-S-2.1": ("dflash", "fa3", "fa3", PACKED),
    "Muse Spark Open": ("dflash", "flashinfer", "fa4", PACKED),
    "DeepSeek-V4-Pro": ("mtp", "dsv4", "dsv4", (4,)),
    "DeepSeek-V4.1-Flash": ("dspark", "dsv4", None, (6,)),
    "Qwen3.8-Flash-Next": ("mtp", "flashinfer", "flashinfer", (4,)),
}
NEED_A_NEWER_SGLANG = "Kimi-K3.1-Pro", "MiniMax-M3.1-Flash"


@pytest.fixture
def launch(resolve_configs):
    def launch(recipe, algorithm=ALGORITHM):
        given = recipe.card, recipe.model, recipe.drafter, shlex.split(recipe.flags)
        return resolve_configs(*given, recipe.variables, algorithm=algorithm)

    return launch


def test_every_recipe_is_accounted_for():
    listed = [*SERVED, *NEED_A_NEWER_SGLANG]
    assert sorted(listed) == sorted(RECIPES)


@pytest.mark.parametrize("name", SERVED)
def test_a_recipe_resolves_with_its_own_drafter(launch, name):
    recipe = RECIPES[name]
    stock, args = resolving_view(launch(recipe, recipe.algorithm)), launch(recipe)
    cfg, options = resolving_view(args), options_of(args)
    backends = verifier(args), cfg.speculative_draft_attention_backend
    assert (options.drafter, *backends, options.widths) == SERVED[name]
    assert cfg.speculative_algorithm == stock.speculative_algorithm
    assert options.gamma + 1 == stock.speculative_num_draft_tokens
    assert cfg.speculative_num_draft_tokens == max(options.widths, default=256)
    for field in ("max_running_requests", "disable_overlap_schedule", "disable_radix_cache"):
        assert getattr(cfg, field) == getattr(stock, field), field


def test_sglang_has_no_model_for_the_newer_kimi():
    (models,) = (Path(folder, "models") for folder in sglang.srt.__path__)
    source = "".join(file.read_text() for file in models.glob("kimi*.py"))
    assert KIMI["architectures"][0] in source
    assert RECIPES["Kimi-K3.1-Pro"].model["architectures"][0] not in source


def test_sglang_rejects_a_flag_of_minimax_and_we_refuse_the_rest(launch, capsys):
    recipe = RECIPES["MiniMax-M3.1-Flash"]
    with pytest.raises(SystemExit):
        launch(recipe, recipe.algorithm)
    assert "--monokernel-backend: invalid choice" in capsys.readouterr().err
    rest = recipe._replace(flags=recipe.flags.replace("--monokernel-backend msa", ""))
    assert "a model with sparse attention is not supported" in refusal(launch, rest)


def test_latent_attention_that_is_even_anyway_keeps_sglangs_backend(launch):
    recipe = RECIPES["Kimi-K3"]._replace(card="B200", flags="--trust-remote-code")
    assert verifier(launch(recipe)) == verifier(launch(recipe, recipe.algorithm)) == "trtllm_mla"
