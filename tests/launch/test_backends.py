"""The backends that a launch gets, on each generation of card, for each kind of attention.

SGLang's own resolution runs, on a model's config alone, with a stand-in for the card.
"""

import json
import os
import re
from functools import cache

import pytest
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from sglang_hspark.attention.choice import ANOTHER_ALGORITHM, another_backend
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import MAX_CHAIN, options_of
from support.cards import CARDS, on_card, verifier

load_plugins()

NAMED = ("flashinfer", "fa3", "fa4", "trtllm_mha", "trtllm_mla", "triton")
SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
SPARSE = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
MODELS = {
    "dense": ("Qwen3ForCausalLM", "qwen3", {}),
    "window": ("Gemma3ForCausalLM", "gemma3_text", WINDOWS | {"head_dim": 256}),
    "capped": ("Gemma2ForCausalLM", "gemma2", WINDOWS),
    "Olmo": ("Olmo2ForCausalLM", "olmo2", {}),
    "Gemma 4": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {"text_config": SIZES | WINDOWS | {"head_dim": 256}},
    ),
    "sinks": ("GptOssForCausalLM", "gpt_oss", WINDOWS | {"head_dim": 64}),
    "chunks": ("Llama4ForConditionalGeneration", "llama4", {"text_config": SIZES}),
    "latent": ("DeepseekV3ForCausalLM", "deepseek_v3", LATENT),
    "odd heads": ("LlamaForCausalLM", "llama", {"head_dim": 96}),
    "sparse": ("MistralLarge3ForCausalLM", "deepseek_v3", LATENT | SPARSE),
    "MiniMax": ("MiniMaxM3SparseForCausalLM", "llama", {}),
    "dual chunks": (
        "Qwen2ForCausalLM",
        "qwen2",
        {"dual_chunk_attention_config": {"chunk_size": 8}},
    ),
}
DRAFTER = {
    "block_size": 7,
    "markov_rank": 8,
    "markov_head_type": "vanilla",
    "mask_token_id": 1,
    "target_layer_ids": [1],
}
NEVER = ("sparse", "MiniMax", "dual chunks")

# Every backend that serves the model, the default first, on Ampere and Ada, Hopper, SM100 and
# SM120. These are read from the asserts in the kernels and in the backends' constructors.
SERVING = {
    "dense": (
        "flashinfer fa3",
        "flashinfer fa3 fa4",
        "flashinfer trtllm_mha fa4",
        "flashinfer fa4",
    ),
    "capped": ("fa3", "fa3 fa4", "fa4", "fa4"),
    "Olmo": ("fa3", "fa3 fa4", "trtllm_mha fa4", "fa4"),
    "Gemma 4": ("", "fa4", "trtllm_mha", ""),
    "sinks": ("", "fa3 fa4", "trtllm_mha fa4", "fa4"),
    "chunks": ("", "", "", ""),
    "latent": ("", "fa3", "fa4", ""),
    "odd heads": ("fa3", "fa3 fa4", "fa4", "fa4"),
}
SERVING["window"] = SERVING["dense"]
# Those that come after them, as they verify only evenly.
EVENLY = dict.fromkeys(SERVING, ("triton", "trtllm_mha triton", "triton", "trtllm_mha triton")) | {
    "capped": ("triton",) * 4,
    "chunks": ("",) * 4,
    "latent": ("flashinfer triton",) * 2 + ("trtllm_mla flashinfer triton", "flashinfer triton"),
    "odd heads": ("triton",) * 4,
}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    @cache
    def folder(kind, **changes):
        known = MODELS | {"drafter": ("Qwen3DSparkModel", "qwen3", DRAFTER)}
        architecture, model_type, own = known[kind]
        config = {"architectures": [architecture], "model_type": model_type, **SIZES, **own}
        path = tmp_path_factory.mktemp("model")
        (path / "config.json").write_text(json.dumps(config | changes))
        return str(path)

    return folder


@pytest.fixture
def launch(configs):
    def launch(card, model, max_chain="", **fields):
        given = {"speculative_algorithm": "HYBRID_SPARK", "device": "cuda"}
        given |= {"model_path": configs(model), "speculative_draft_model_path": configs("drafter")}
        with on_card(card):
            os.environ[MAX_CHAIN.variable] = str(max_chain)
            args = ServerArgs(**given | fields)
            args.resolve_once()
        return args

    return launch


def advice_in(remedy):
    """The fields that a user would change."""
    fields = dict.fromkeys(re.findall(r"drop --([\w-]+)", remedy), False)
    for flag, value in re.findall(
        r"pass --(?:speculative-hspark-)?([\w-]+) (\w+)(?=\.| and|$)", remedy
    ):
        fields[flag] = int(value) if value.isdecimal() else value
    return {flag.replace("-", "_"): value for flag, value in fields.items()}


def follow(launch, card, model, **fields):
    """Launches, and takes the advice of a refusal, once. Gives that advice, and what resolves."""
    try:
        return {}, launch(card, model, **fields)
    except LaunchError as error:
        remedy = str(error).rpartition("; ")[2]
    if remedy.startswith(ANOTHER_ALGORITHM):
        return None, None
    advice = advice_in(remedy)
    assert advice, remedy
    return advice, launch(card, model, **fields | advice)


@pytest.mark.parametrize("model", SERVING)
@pytest.mark.parametrize("card", CARDS)
def test_a_launch_gets_a_backend_that_serves_or_a_remedy_that_works(launch, card, model):
    packed, even = (
        own[model][max([*CARDS].index(card) - 1, 0)].split() for own in (SERVING, EVENLY)
    )
    serving = packed + even
    for named in (None, *NAMED):
        advice, args = follow(launch, card, model, attention_backend=named)
        if not serving:
            assert advice != {}
            continue
        kept = named in serving
        assert advice == ({} if kept or not named else {"attention_backend": serving[0]})
        assert verifier(args) == (named if kept else serving[0])
        assert [*options_of(args).other_backends] == [b for b in serving if b != verifier(args)]
        assert options_of(args).widths == (() if verifier(args) in packed else (8, 16))


@pytest.mark.parametrize("model", NEVER)
@pytest.mark.parametrize("named", [None, "fa3"])
def test_attention_that_no_verify_pass_keeps_is_refused(launch, model, named):
    with pytest.raises(LaunchError, match=f"(sparse|dual-chunk) attention.*{ANOTHER_ALGORITHM}"):
        launch("Hopper", model, attention_backend=named)


@pytest.mark.parametrize(
    ("card", "backend"), [("Ampere", "fa3"), ("Hopper", "fa3"), ("SM100", "trtllm_mha")]
)
def test_chunked_attention_is_served_within_one_chunk(launch, card, backend):
    advice, args = follow(launch, card, "chunks")
    assert (advice, verifier(args)) == ({"context_length": 8192}, backend)
    assert resolving_view(args).disable_hybrid_swa_memory
    assert follow(launch, card, "chunks", context_length=8193)[0] == advice


@pytest.mark.parametrize(("card", "advice"), [("Hopper", {}), ("SM100", {"context_length": 8192})])
def test_only_flashattention_outside_graphs_serves_several_chunks(launch, card, advice):
    assert follow(launch, card, "chunks", cuda_graph_backend_decode="disabled")[0] == advice


SEEDS, FP8 = {"enable_deterministic_inference": True}, {"kv_cache_dtype": "fp8_e4m3"}
OWN_KV = {"speculative_draft_kv_cache_dtype": "bf16"}
ON_DECODE = {"speculative_attention_mode": "decode"}


@pytest.mark.parametrize(
    ("card", "model", "fields", "advice", "backend"),
    [
        ("Ampere", "dense", SEEDS, {}, "fa3"),
        ("SM100", "dense", SEEDS, {}, "fa4"),
        ("SM100", "Gemma 4", SEEDS, {}, "triton"),
        (
            "Hopper",
            "dense",
            SEEDS | {"attention_backend": "flashinfer"},
            {"attention_backend": "fa3"},
            "fa3",
        ),
        ("Ada", "dense", FP8, {}, "flashinfer"),
        ("Ada", "capped", FP8, {}, "triton"),
        ("SM120", "sinks", FP8, {}, "triton"),
        ("Hopper", "dense", {"kv_cache_dtype": "fp8_e5m2"}, {}, "flashinfer"),
        ("Hopper", "sinks", {"kv_cache_dtype": "fp8_e5m2"}, {}, "triton"),
        ("SM120", "dense", {"kv_cache_dtype": "nvfp4"}, FP8, "flashinfer"),
        ("SM100", "dense", {"kv_cache_dtype": "mxfp8"}, {}, "fa4"),
        ("Hopper", "dense", {"dtype": "float32"}, {}, "triton"),
        ("SM100", "latent", {"max_chain": 15}, {}, "trtllm_mla"),
        ("SM100", "latent", FP8, {}, "trtllm_mla"),
        ("Hopper", "dense", {"decode_attention_backend": "triton"}, {}, "flashinfer"),
        ("Hopper", "sinks", {"prefill_attention_backend": "fa4"}, {}, "fa4"),
        ("Hopper", "dense", {"prefill_attention_backend": "triton"}, {}, "triton"),
        ("Hopper", "latent", {"attention_backend": "flashmla"}, {}, "flashmla"),
        (
            "Hopper",
            "dense",
            {"prefill_attention_backend": "torch_native"},
            {"prefill_attention_backend": "flashinfer"},
            "flashinfer",
        ),
        ("Hopper", "window", ON_DECODE | {"prefill_attention_backend": "triton"}, {}, "flashinfer"),
        (
            "Hopper",
            "sinks",
            ON_DECODE | {"decode_attention_backend": "flashinfer"},
            {"decode_attention_backend": "fa3"},
            "fa3",
        ),
        (
            "SM100",
            "dense",
            {"speculative_draft_attention_backend": "fa3"},
            {"speculative_draft_attention_backend": "flashinfer"},
            "flashinfer",
        ),
        (
            "Hopper",
            "dense",
            {"cuda_graph_backend_decode": "breakable"},
            {"cuda_graph_backend_decode": "full"},
            "flashinfer",
        ),
    ],
)
def test_other_flags_change_the_backend_or_the_remedy(launch, card, model, fields, advice, backend):
    taken, args = follow(launch, card, model, **fields)
    assert (taken, verifier(args)) == (advice, backend)


@pytest.mark.parametrize(
    ("card", "model", "changes", "fields", "backend"),
    [
        ("Hopper", "dense", {}, {}, "flashinfer"),
        ("Hopper", "sinks", {}, {}, "flashinfer"),
        ("Hopper", "dense", {}, {"attention_backend": "fa3"}, "fa3"),
        ("Hopper", "dense", {}, {"speculative_draft_attention_backend": "triton"}, "triton"),
        ("Hopper", "dense", {}, SEEDS, "fa3"),
        ("Hopper", "dense", {}, FP8 | {"speculative_draft_attention_backend": "fa4"}, "fa4"),
        ("Ampere", "dense", {"head_dim": 96}, FP8, "triton"),
        ("Ampere", "dense", {"head_dim": 96}, FP8 | OWN_KV, "fa3"),
        ("Hopper", "dense", {"head_dim": 96}, {}, "fa3"),
        ("Ampere", "dense", {"attention_sink_bias": True}, {}, "triton"),
        ("SM100", "dense", {"attention_sink_bias": True}, {}, "fa4"),
        ("SM100", "sinks", {"attention_sink_bias": True}, {}, "trtllm_mha"),
    ],
)
def test_the_drafter_gets_a_backend_for_its_own_attention(
    launch, configs, card, model, changes, fields, backend
):
    args = launch(card, model, speculative_draft_model_path=configs("drafter", **changes), **fields)
    assert resolving_view(args).speculative_draft_attention_backend == backend


@pytest.mark.parametrize(
    ("algorithm", "backend"), [("DSPARK", "fa3"), ("HYBRID_SPARK", "flashinfer")]
)
def test_a_stock_algorithm_keeps_its_default(launch, algorithm, backend):
    assert verifier(launch("Hopper", "dense", speculative_algorithm=algorithm)) == backend


def test_a_backend_that_was_only_tried_leaves_no_page_size(launch):
    assert resolving_view(launch("SM100", "dense")).page_size == 1


@pytest.mark.parametrize("fields", [{}, {"prefill_attention_backend": "flashinfer"}])
def test_the_remedy_for_a_backend_that_fails_later_changes_the_backend(launch, fields):
    advice = advice_in(another_backend(launch("Hopper", "dense", **fields)))
    assert verifier(launch("Hopper", "dense", **fields | advice)) == "fa3"
