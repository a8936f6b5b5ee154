"""Stock SGLang's own decoding of recurrent models on the CPU platform.

RECURRENT=kda or RECURRENT=mamba2 tests those layers in place of gated delta.
"""

import os

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import recurrent
from support.drafters import CHAIN
from support.live import Reference, live, together

pytestmark = pytest.mark.slow

LAYER = os.environ.get("RECURRENT", "gated_delta")
CACHE = "--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", 64
SMALL = "--chunked-prefill-size", 128, "--max-running-requests", 4, "--max-mamba-cache-size", 48
MTP = "--speculative-algorithm", "NEXTN", *CHAIN
RING = "--enable-linear-replayssm-spec"


def assert_follows(reply, logits):
    wanted = logits.log_softmax(-1).max(-1)
    assert reply["output_ids"] == wanted.indices.tolist()
    logprobs = torch.tensor([own[0] for own in reply["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(logprobs, wanted.values, atol=1e-3, rtol=0)


def assert_turns(server, reference):
    """The second turn resumes from a state that decoding left, and the third from a prompt's."""

    def turn(ids, tokens):
        reply = server.generate(ids, tokens, {"return_logprob": True})
        assert_follows(reply, reference.logits(ids, reply["output_ids"]))
        return ids + reply["output_ids"], reply["meta_info"]["cached_tokens"]

    def converse(length):
        ids = torch.randint(94, (length,), generator=torch.Generator().manual_seed(length)).tolist()
        whole, _ = turn(ids, 70)
        return turn([*whole, 40, 41], 8)[1], turn([*ids, 42], 8)[1]

    second, third = zip(*together(converse, [20, 90, 200]), strict=True)
    assert second == (64, 128, 256)
    assert third[2] > 128  # where its chunks end depends on what it was batched with


@torch.no_grad()
def assert_sees_an_image(server, model, folder):
    noise = torch.randint(256, (64, 96, 3), generator=torch.Generator().manual_seed(0))
    image, text = Image.fromarray(noise.byte().numpy()), f"What is {recurrent.IMAGE}?"
    image.save(file := folder / "image.png")
    inputs = AutoProcessor.from_pretrained(model)(images=image, text=text, return_tensors="pt")
    wanted = AutoModelForImageTextToText.from_pretrained(model).generate(
        **inputs, max_new_tokens=20, output_logits=True, return_dict_in_generate=True
    )
    request = {"text": text, "image_data": str(file), "return_logprob": True}
    assert_follows(server.generate(None, 20, request), torch.cat(wanted.logits))


@pytest.mark.parametrize("ring", [False, True], ids=["copies", "ring"])
def test_stock_verifies_and_commits(tmp_path, ring):
    """The second runs in a graph that is mostly padding. Mamba2 has no ring."""
    model = getattr(recurrent, LAYER)(tmp_path / "model")
    dspark = (
        "--speculative-algorithm",
        "DSPARK",
        "--speculative-draft-model-path",
        model / "drafter",
    )
    flags = *CACHE, *SMALL, *(dspark if LAYER == "kda" else MTP), "--cuda-graph-bs-decode", 4
    flags += (RING,) * (ring and LAYER != "mamba2")
    with live(tmp_path, model, *flags, graphs=ring, OMP_NUM_THREADS="1") as server:
        assert_turns(server, Reference(model))
        if LAYER == "gated_delta":
            assert_sees_an_image(server, model, tmp_path)
        assert server.generate([40], 60)["meta_info"]["spec_accept_length"] > 1.2
    assert ("graph: True" in (tmp_path / "server.log").read_text()) == ring
