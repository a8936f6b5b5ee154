"""Stock SGLang's own decoding of recurrent models on the CPU platform."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import recurrent
from support.drafters import CHAIN
from support.live import Reference, live, together

pytestmark = pytest.mark.slow

CACHE = "--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", 64
SMALL = "--chunked-prefill-size", 128, "--max-running-requests", 4, "--max-mamba-cache-size", 48
MTP = "--speculative-algorithm", "NEXTN", *CHAIN
RING = "--enable-linear-replayssm-spec"


def assert_follows(reply, logits):
    wanted = logits.log_softmax(-1).max(-1)
    assert reply["output_ids"] == wanted.indices.tolist()
    logprobs = torch.tensor([own[0] for own in reply["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(logprobs, wanted.values, atol=1e-3, rtol=0)


def assert_two_turns(server, reference):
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


@pytest.mark.parametrize("ring", [False, True], ids=["copies", "ring in graphs"])
def test_stock_verifies_and_commits_gated_delta(tmp_path, ring):
    model = recurrent.gated_delta(tmp_path / "model")
    flags = *CACHE, *SMALL, *MTP, *(RING, "--cuda-graph-bs-decode", 4) * ring
    with live(tmp_path, model, *flags, graphs=ring, OMP_NUM_THREADS="1") as server:
        assert_two_turns(server, Reference(model))
        assert_sees_an_image(server, model, tmp_path)
        assert 1.2 < server.generate([40], 60)["meta_info"]["spec_accept_length"] < 4
    assert ("graph: True" in (tmp_path / "server.log").read_text()) == ring
