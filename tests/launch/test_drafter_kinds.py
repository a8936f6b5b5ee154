"""A command line for any of SGLang's drafters, with our name in place of its own."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from sglang.srt.arg_groups.overrides import resolving_view

from sglang_hspark.options import PEER, options_of
from support.drafters import BLOCK, BUILDERS, DEPTH, LABELS, flags_for
from support.launching import changed, launcher, refusal

STOCK = {"eagle": "EAGLE", "eagle3": "EAGLE3", "mtp": "EAGLE", "dflash": "DFLASH"}


@pytest.fixture
def launch(tiny):
    return launcher(tiny / "target", drafter=None)


def folder_of(kind, tiny):
    return flags_for(kind, tiny)[1]


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_kind_is_read_from_the_checkpoint_and_the_flags_size_it_alone(launch, tiny, kind):
    args = launch(*flags_for(kind, tiny))
    cfg, options = resolving_view(args), options_of(args)
    assert options.drafter == LABELS[kind]
    assert options.gamma == (BLOCK - 1 if LABELS[kind] == "dflash" else DEPTH)
    assert (cfg.speculative_num_draft_tokens, cfg.disable_overlap_schedule) == (256, False)
    stock = resolving_view(launch(*flags_for(kind, tiny), algorithm=PEER))
    assert stock.speculative_algorithm == STOCK[LABELS[kind]]
    assert stock.speculative_num_draft_tokens == options.gamma + 1


@pytest.mark.parametrize(
    ("kind", "flags", "gamma"),
    [
        ("eagle3", "num-steps 5 eagle-topk 8 num-draft-tokens 32", 5),
        ("eagle3", "num-draft-tokens 3", 2),
        ("mtp", "num-steps 1 eagle-topk 1 num-draft-tokens 2", 1),
        ("dflash", "num-draft-tokens 4", 3),
        ("dflash", "dflash-block-size 5", 4),
    ],
)
def test_sizes(launch, tiny, capfd, kind, flags, gamma):
    flags = [word if word.isdigit() else f"--speculative-{word}" for word in flags.split()]
    args = launch(*flags, drafter=folder_of(kind, tiny))
    assert (options_of(args).gamma, resolving_view(args).speculative_eagle_topk) == (gamma, 1)
    assert ("drafts a chain" in capfd.readouterr().err) == ("8" in flags)


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_models_own_head_is_used_with_no_flag(launch, tiny, tmp_path, has_weights):
    head = folder_of("mtp", tiny)
    shutil.copytree(tiny / "target", model := tmp_path / "model")
    config = json.loads((head / "config.json").read_text()) | {"num_hidden_layers": 3}
    config["layer_types"] *= 3
    (model / "config.json").write_text(json.dumps(config))
    weights = load_file(model / "model.safetensors")
    weights |= load_file(head / "model.safetensors") if has_weights else {}
    save_file(weights, model / "model.safetensors")
    assert options_of(launch(model=model)).drafter == ("mtp" if has_weights else "none")
    assert options_of(launch(model=model, drafter="none")).drafter == "none"


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("eagle", {"hidden_size": 128}, "hidden size of 128, but the model's is 64"),
        ("eagle3", {"vocab_size": 999}, "vocabulary size of 999"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 7]}}, "layer 7"),
        ("mtp", {"hidden_size": 32}, "hidden size of 32"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 5]}}, "layer 5"),
        ("dflash", {"dflash_config": {"mask_token_id": 999}}, "no mask token"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(launch, tiny, tmp_path, kind, change, words):
    drafter = changed(folder_of(kind, tiny), tmp_path / "drafter", **change)
    assert words in refusal(launch, drafter=drafter)


def test_a_block_that_is_longer_than_a_chain_is_refused(launch, tiny):
    flags = *flags_for("dflash", tiny), "--speculative-hspark-max-chain", 4
    assert "raise it to at least 5" in refusal(launch, *flags)


def test_the_peer_needs_a_drafter(launch):
    assert "has no drafter" in refusal(launch, algorithm=PEER)
