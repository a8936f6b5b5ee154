"""`hspark experts`, and the reading of routers, on tiny random models."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sglang_hspark.cli.main import main
from sglang_hspark.experts.config import experts_of
from sglang_hspark.experts.model import ExpertModel
from sglang_hspark.experts.overlaps import Overlaps
from sglang_hspark.experts.router import Router
from sglang_hspark.experts.routing import count_unique
from sglang_hspark.experts.sample import default_text, opening_of
from support.tiny import END, VOCAB

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "eos_token_id": END,
    "initializer_range": 0.2,
}
FAMILIES = {
    "granitemoe": {"num_local_experts": 12},
    "mixtral": {"num_local_experts": 12},
    "olmoe": {"num_experts": 12},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "qwen2_moe": {"num_experts": 12, "moe_intermediate_size": 16},  # with a shared expert
    "gpt_oss": {"num_local_experts": 12},
}
TEXT = "".join(f"Line {n}: {n * n} is the square of {n}. <end>\n" for n in range(30)).strip()


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    folder, tokenizer = (
        tmp_path_factory.mktemp("moe"),
        AutoTokenizer.from_pretrained(tiny / "target"),
    )
    for family, own in FAMILIES.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SHAPE, **own)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    huge = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 2**20}
    AutoConfig.for_model("qwen3_moe", **huge).save_pretrained(folder / "huge")
    for family in ("jetmoe", "qwen3_vl_moe"):
        AutoConfig.for_model(family).save_pretrained(folder / family)
    (folder / "dense").symlink_to(tiny / "target")
    (folder / "text.txt").write_text(TEXT)
    (folder / "short.txt").write_text("x" * 300)
    (folder / "blank.txt").write_text("\n \n")
    (folder / "binary.txt").write_bytes(bytes(range(256)))
    return folder


@pytest.fixture
def experts(models, monkeypatch, capsys):
    """Runs the command in the models' folder, and gives what it printed, parsed if it is JSON."""
    monkeypatch.chdir(models)

    def run(*args):
        main(["experts", *map(str, args)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in args else printed

    return run


def chosen_by_logits(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder)
    logits = model(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack(logits, 1).topk(2).indices.numpy()


def column(rows, key):
    return [row[key] for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_reports_its_routers_choices_on_the_held_out_part(experts, models, family):
    report = experts(family, "--text", "text.txt", "--max-tokens", 800, "--json")
    assert (report["experts"], report["top_k"], report["routing"]) == (12, 2, "measured")
    rows = report["rows"]
    assert set(rows[0]) == {"tokens", "measured", "ipf", "independent", "uniform"}
    ids = AutoTokenizer.from_pretrained(models / family).encode(TEXT, split_special_tokens=True)
    fitted, held_out = (chosen_by_logits(models / family, ids[at : at + 400]) for at in (0, 400))
    tokens = np.array(column(rows, "tokens"))
    assert column(rows, "measured") == pytest.approx(count_unique(held_out, 12, tokens))
    model = ExpertModel.fit(Overlaps.measure(fitted, 12))
    assert column(rows, "ipf") == pytest.approx(model.chain(tokens))
    assert column(rows, "uniform") == pytest.approx(12 * (1 - (10 / 12) ** tokens))
    errors = [abs(row["ipf"] / row["measured"] - 1) for row in rows if row["tokens"] <= 8]
    assert report["mean_errors"][0]["ipf"] == pytest.approx(np.mean(errors))


def test_a_start_token_is_run_but_not_counted(models):
    tokenizer = AutoTokenizer.from_pretrained(models / "mixtral", bos_token="<end>")
    assert opening_of(tokenizer) == []
    start = TemplateProcessing(single="<end> $A", special_tokens=[("<end>", END)])
    tokenizer.backend_tokenizer.post_processor = start
    ids = list(range(40))
    (routing,) = Router(str(models / "mixtral")).route([ids], opening_of(tokenizer))
    assert (routing == chosen_by_logits(models / "mixtral", [END, *ids])[1:]).all()


def test_check_reports_for_the_other_text(experts):
    report = experts("olmoe", "--text", "text.txt", "--check", "short.txt", "--json")
    assert report["fitted_on"] == f"{len(TEXT):,} tokens of text.txt"
    assert report["checked_on"] == "300 tokens of short.txt"
    assert column(report["rows"], "measured") == [2] * 12  # one letter, over and over
    assert report["rows"][-1]["ipf"] > 6


def test_a_text_as_windows_saves_it_gives_the_same_report(experts, tmp_path):
    saved = tmp_path / "saved.txt"
    saved.write_text(f"\n{TEXT}\n\n", encoding="utf-8-sig", newline="\r\n")
    clean, windows = (experts("mixtral", "--text", one, "--json") for one in ("text.txt", saved))
    assert clean["rows"] == windows["rows"]


def test_the_default_text_has_prose_and_code(experts):
    assert default_text().count(" the ") > 100
    assert default_text().count("    def ") > 10
    assert "Fitted on 1,024 tokens of the default text" in experts("olmoe", "--max-tokens", 2048)


def test_tables_and_plot_show_the_figures_and_keep_names_as_text(experts, tmp_path):
    text, plot = tmp_path / "[bold]$\\x$ {0}.txt", tmp_path / "plot.svg"
    text.write_text(TEXT)
    printed = experts("granitemoe", "--text", text, "--plot", plot)
    report = experts("granitemoe", "--text", text, "--json")
    lines = [line.split() for line in printed.splitlines()]
    for row in report["rows"] + report["speedups"]:
        first, *figures = row.values()
        assert [str(first), *(f"{figure:.2f}" for figure in figures)] in lines
    for shown in (printed, plot.read_text()):
        assert all(word in shown for word in (text.name, "Measured", "IPF", "Batch size"))


def test_a_model_too_big_to_load_is_predicted_from_its_config(experts):
    given = "huge", "--overlaps", 0.38, 0.3, 0.26, "--apart", 0.16, "--max-tokens", 4096
    report = experts(*given, "--chain", 3, "--acceptance", 0.5, "--expert-share", 0.6, "--json")
    assert report["routing"] == "synthetic"
    assert report["held_out_overlaps"] == pytest.approx([0.38, 0.3, 0.26], abs=0.01)
    four = report["rows"][2]
    assert list(four.values()) == pytest.approx([4, 20.4, 20.4, 25.4, 29.1], rel=0.02)
    speedups = column(report["speedups"], "ipf")
    assert speedups[0] == pytest.approx(1.875 / (0.6 * four["ipf"] / 8 + 0.4))
    assert speedups[0] < speedups[-1] < 1.875
    assert "Measured" not in experts(*given)


def test_a_model_that_is_not_causal_needs_only_its_experts_share(experts):
    given = "qwen3_vl_moe", "--overlaps", 0.4, "--max-tokens", 512, "--json"
    with pytest.raises(SystemExit, match="--expert-share"):
        experts(*given)
    assert experts(*given, "--expert-share", 0.5)["experts"] == 60


def test_the_experts_share_is_of_the_weights_that_a_token_reads(models):
    experts, rest = 3 * 2 * 3 * 32 * 16, 3 * (4 * 32 * 32 + 12 * 32 + 2 * 32) + 32 + 32 * VOCAB
    assert Router(str(models / "mixtral")).expert_share() == experts / (experts + rest)


@pytest.mark.parametrize(
    ("family", "options", "shape"),
    [
        ("deepseek_v3", {}, (256, 8)),
        ("qwen3_vl_moe", {"text_config": {"num_experts": 64, "num_experts_per_tok": 4}}, (64, 4)),
        ("dbrx", {"ffn_config": {"moe_num_experts": 16, "moe_top_k": 4}}, (16, 4)),
        ("hunyuan_v1_moe", {"num_experts": 64, "moe_topk": [8, 8]}, (64, 8)),
        ("ernie4_5_moe", {}, (64, 6)),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}, None),
        ("granitemoehybrid", {"num_local_experts": 0}, None),
        ("llama", {}, None),
    ],
)
def test_experts_are_found_under_each_familys_names(family, options, shape):
    assert experts_of(AutoConfig.for_model(family, **options)) == shape


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("dense", "dense is dense"),
        ("dense --overlaps 0.4", "dense is dense"),
        ("./absent", "no such folder"),
        (".", "cannot load the config"),
        ("huge", "GB .* give --overlaps"),
        ("jetmoe", "cannot read the routing of a jetmoe model; give --overlaps"),
        ("olmoe --text absent.txt", "cannot read absent.txt"),
        ("olmoe --text binary.txt", "cannot read binary.txt"),
        ("olmoe --text blank.txt", "blank.txt is empty"),
        ("olmoe --check blank.txt", "blank.txt is empty"),
        ("olmoe --text short.txt", "short.txt is too short: it has 300 tokens, and 512"),
        ("olmoe --apart 0.3", "goes with --overlaps"),
        ("olmoe --overlaps 0.4 --check text.txt", "--check needs"),
        ("olmoe --overlaps 0.9 0.2", "contradict"),
        ("olmoe --plot plot.txt", "end its name in"),
        ("olmoe --plot absent/plot.png", "folder that exists"),
    ],
)
def test_bad_input_is_named(experts, args, cause):
    with pytest.raises(SystemExit, match=cause):
        experts(*args.split())


@pytest.mark.parametrize("value", ["38", "-0.1", "nan", "much"])
def test_a_share_is_from_zero_to_one(experts, capsys, value):
    with pytest.raises(SystemExit):
        experts("huge", "--overlaps", value)
    assert "argument --overlaps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("*.safetensors", "weights of .* give --overlaps"), ("tokenizer*", "the tokenizer of")],
)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_folder_without_a_part_is_refused(experts, tmp_path, family, lost, cause):
    shutil.copytree(family, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(SystemExit, match=cause):
        experts(tmp_path / "model")


def test_a_router_that_is_not_in_the_checkpoint_is_refused(experts, tmp_path):
    file = shutil.copytree("olmoe", tmp_path / "model") / "model.safetensors"
    save_file({name: w for name, w in load_file(file).items() if ".gate." not in name}, file)
    with pytest.raises(SystemExit, match=r"lack model\.layers\.0\.mlp\.gate"):
        experts(file.parent)


def test_the_expert_model_needs_neither_sglang_nor_torch():
    code = "import sys, sglang_hspark.cli.experts; print({'sglang', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
