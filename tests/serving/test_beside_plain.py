"""Server flags that change the answer, so that only plain decoding can say what it is."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Qwen3MoeConfig, Qwen3MoeForCausalLM

from support import live as servers
from support.live import CHEAP_ROWS, live_tiny, together
from support.tiny import CONTEXT

pytestmark = pytest.mark.slow
live = partial(servers.live, OMP_NUM_THREADS="1")
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": CONTEXT}
SEEDED = [
    {"temperature": 0.3},
    {"temperature": 1.0},
    {"temperature": 0.5, "top_k": 5, "top_p": 0.9},
    {"temperature": 0.4, "frequency_penalty": 0.05},
    {"temperature": 0},
]


def copy_of(target, folder, reference):
    reference.tokenizer.save_pretrained(folder)
    return AutoConfig.from_pretrained(target)


def in_fp8(target, folder, reference):
    """A checkpoint as Qwen publishes them: FP8 in blocks, each with a scale."""
    config, weights = copy_of(target, folder, reference), load_file(target / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        blocks = weights[name].unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scale).to(torch.float8_e4m3fn).view(weights[name].shape)
        weights[name + "_scale_inv"] = scale[:, 0, :, 0].contiguous()
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
    }
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return folder


def test_seeds_fp8_pages_and_yarn(tiny, tmp_path, reference, prompts):
    model = in_fp8(tiny / "target", tmp_path / "fp8", reference)
    rope = reference.model.config.rope_parameters | YARN
    longer = {"rope_parameters": rope, "max_position_embeddings": 2 * CONTEXT}
    flags = [
        "--enable-deterministic-inference",
        "--kv-cache-dtype",
        "fp8_e4m3",
        "--page-size",
        "16",
    ]
    flags += "--json-model-override-args", json.dumps(longer)
    ids = reference.encode(prompts[-1])
    requests = [(ids, own | {"sampling_seed": seed}) for own in SEEDED for seed in (1, 2)]
    requests.append((ids * 6, {"temperature": 0}))
    assert len(ids) * 6 > CONTEXT

    def ask(request):
        return server.generate(request[0], 150, ignore_eos=True, **request[1])

    with live(tmp_path, model, *flags, "--disable-overlap-schedule") as server:
        wanted = [ask(request)["output_ids"] for request in requests]
    assert wanted[2] != wanted[3]

    flags += "--speculative-algorithm", "HYBRID_SPARK"
    flags += "--speculative-draft-model-path", tiny / "drafter"
    with live(tmp_path, model, *flags, curve=CHEAP_ROWS) as server:
        replies = together(ask, requests)
        # A min-p beside a seed ends SGLang's own server. It has a top-k's effect here.
        cut = [{"min_p": 0.999}, {"top_k": 1}]
        cut = together(ask, [(ids, {"temperature": 1, "sampling_seed": 3} | own) for own in cut])
    assert [reply["output_ids"] for reply in replies] == wanted
    assert max(len(r["meta_info"]["spec_correct_drafts_histogram"]) for r in replies[:2]) > 9
    assert cut[0]["output_ids"] == cut[1]["output_ids"]


def test_quantising_at_launch(tiny, tmp_path, reference, prompts):
    ids, outputs = reference.encode(prompts[-1]), []
    for server in (
        live(tmp_path, tiny / "target", "--quantization", "fp8"),
        live_tiny(tmp_path, tiny, "--quantization", "fp8", curve=CHEAP_ROWS),
    ):
        with server as server:
            outputs.append(server.generate(ids, 150, {"return_logprob": True}))
    assert outputs[0]["output_ids"] == outputs[1]["output_ids"]
    assert outputs[1]["meta_info"]["spec_accept_length"] > 4
    first = float(reference.logits(ids, [0]).log_softmax(-1).max())
    assert 1e-5 < abs(outputs[1]["meta_info"]["output_token_logprobs"][0][0] - first) < 0.2


@torch.no_grad()
def test_routed_experts_and_embeddings_on_a_mixture_of_experts(tiny, tmp_path, reference, prompts):
    torch.manual_seed(0)
    dense = copy_of(tiny / "target", tmp_path / "moe", reference).to_dict()
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    del dense["model_type"], dense["architectures"]
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**dense, **experts))
    model.load_state_dict(reference.model.state_dict(), strict=False)
    model.save_pretrained(tmp_path / "moe")
    ids = reference.encode(prompts[-1])
    embeds = model.get_input_embeddings().weight[ids].tolist()

    seen, flags = [], ["--enable-return-routed-experts", "--disable-radix-cache"]
    flags += "--chunked-prefill-size", 64
    for more, curve in (([], None), (["--speculative-algorithm", "HYBRID_SPARK"], CHEAP_ROWS)):
        with live(tmp_path, tmp_path / "moe", *flags, *more, curve=curve) as server:
            reply = server.generate(ids, 300, {"return_routed_experts": True})
            embedded = server.generate(None, 100, {"input_embeds": embeds})
        assert embedded["output_ids"] == reply["output_ids"][:100]
        seen.append((reply["output_ids"], reply["meta_info"]["routed_experts"]))
    assert seen[0] == seen[1]
    assert len(set(seen[0][1])) > 4
    assert len(reply["meta_info"]["spec_correct_drafts_histogram"]) > 16
