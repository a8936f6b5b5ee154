"""Tiny models with recurrent layers or M-RoPE, beside Transformers."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import recurrent
from support.drafters import CHAIN
from support.live import CHEAP_ROWS, Reference, live, together

pytestmark = pytest.mark.slow

OURS = "--speculative-algorithm", "HYBRID_SPARK"
CACHE = "--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", 64
SMALL = (
    *("--chunked-prefill-size", 128, "--max-running-requests", 4, "--max-total-tokens", 900),
    *("--max-mamba-cache-size", 48, "--cuda-graph-bs-decode", 1, 4),
)
# Requests are admitted as if they would write next to nothing, so the pool must overflow.
OVERBOOKED = {"SGLANG_INIT_NEW_TOKEN_RATIO": "0.05", "OMP_NUM_THREADS": "1"}


def assert_follows(reply, logits):
    wanted = logits.log_softmax(-1).max(-1)
    assert reply["output_ids"] == wanted.indices.tolist()
    logprobs = torch.tensor([own[0] for own in reply["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(logprobs, wanted.values, atol=1e-3, rtol=0)


def turn(server, reference, ids, tokens, **sampling):
    """Checks a reply. Returns the whole text, and the reply's `meta_info`."""
    reply = server.generate(ids, tokens, {"return_logprob": True}, **sampling)
    assert_follows(reply, reference.logits(ids, reply["output_ids"]))
    return ids + reply["output_ids"], reply["meta_info"]


def assert_next_turns_resume(server, reference):
    """From a checkpoint that decoding left."""

    def converse(length):
        ids = torch.randint(94, (length,), generator=torch.Generator().manual_seed(length)).tolist()
        whole, _ = turn(server, reference, ids, 70)
        return turn(server, reference, [*whole, 40, 41], 8)[1]["cached_tokens"]

    assert together(converse, [20, 90, 200]) == [64, 128, 256]


def edit_of(reference, first, tokens=100):
    """A prompt that holds what the model goes on to write, with some tokens changed."""
    text = reference.generate((first,), tokens)
    return [first, *(40 if at % 29 == 28 else token for at, token in enumerate(text)), first]


def assert_copies_break_and_go_on(server, reference, widths):
    """The prompts nearly fill the KV pool, so it overflows before any request has ended."""
    prompts = [edit_of(reference, first, 170) for first in range(40, 44)]
    with server.steps() as steps:
        replies = server.generate(prompts, 150, {"return_logprob": True})
    for ids, reply in zip(prompts, replies, strict=True):
        assert_follows(reply, reference.logits(ids, reply["output_ids"]))
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert not any(step["host_reads"] for step in steps)
    assert {step["width"] for step in steps} == widths
    assert {1, 2, max(widths)} < {length for step in steps for length in step["accept_lengths"]}


@torch.no_grad()
def assert_sees_an_image(server, model, folder, tokens):
    """Beside a request that has none, and so other positions."""
    noise = torch.randint(256, (64, 96, 3), generator=torch.Generator().manual_seed(0))
    image, texts = Image.fromarray(noise.byte().numpy()), [f"What is {recurrent.IMAGE}?", "Why?"]
    image.save(file := folder / "image.png")
    processor = AutoProcessor.from_pretrained(model)
    theirs = AutoModelForImageTextToText.from_pretrained(model)
    request = {"text": texts, "image_data": [str(file), None], "return_logprob": True}
    replies = server.generate(None, tokens, request)
    for text, own, reply in zip(texts, (image, None), replies, strict=True):
        wanted = theirs.generate(
            **processor(images=own, text=text, return_tensors="pt"),
            max_new_tokens=tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert_follows(reply, torch.cat(wanted.logits))


@pytest.mark.parametrize(
    ("layer", "graphs", "widths"),
    [("gated_delta", True, {4, 16}), ("kda", False, {8, 16}), ("mamba2", False, {4})],
)
def test_a_recurrent_model_with_its_own_drafter(tmp_path, layer, graphs, widths):
    reference = Reference(model := getattr(recurrent, layer)(tmp_path / "model"))
    drafter = ("--speculative-draft-model-path", model / "drafter") * (layer == "kda")
    flags = *OURS, *CACHE, *SMALL, *drafter
    options = {"curve": CHEAP_ROWS, "graphs": graphs, "WIDTHS_BY_TURNS": "1", **OVERBOOKED}
    with live(tmp_path, model, *flags, **options) as server:
        with server.unwatched():
            assert_next_turns_resume(server, reference)
            if layer == "gated_delta":
                assert_sees_an_image(server, model, tmp_path, 20)
        assert_copies_break_and_go_on(server, reference, widths)


def test_a_state_past_a_stop_is_not_cached(tmp_path):
    """With no checkpoints, SGLang caches a request's last state. The lookup drafts alone, in chains
    too short to fill SGLang's record of them."""
    reference = Reference(model := recurrent.gated_delta(tmp_path / "model"))
    flags = *OURS, *SMALL, "--disable-overlap-schedule", "--mamba-radix-cache-strategy", "no_buffer"
    flags += "--speculative-draft-model-path", "none", "--speculative-hspark-max-chain", 5
    options = {"curve": CHEAP_ROWS, "WATCH_READS": "0", "OMP_NUM_THREADS": "1"}
    with live(tmp_path, model, *flags, **options) as server:
        cut_short = resumed = 0
        for first in range(40, 46):
            ids = edit_of(reference, first)
            *_, last_new = dict.fromkeys(reference.generate(tuple(ids), 20))
            for stops in ([last_new], []):
                server.server.post("/flush_cache")
                with server.steps() as steps:
                    whole, _ = turn(server, reference, ids, 30, stop_token_ids=stops)
                _, info = turn(server, reference, [*whole, 40, 41], 4)
                accepted = sum(step["accept_lengths"][0] for step in steps)
                cut_short += accepted >= len(whole) - len(ids)
                resumed += info["cached_tokens"] == len(whole) - 1
    assert min(cut_short, resumed) > 0


def test_stock_keeps_a_state_for_every_row_of_gated_delta(tmp_path):
    """As we do where its replay is ruled out, which no flag does on the CPU platform."""
    reference = Reference(model := recurrent.gated_delta(tmp_path / "model"))
    flags = "--speculative-algorithm", "NEXTN", *CHAIN, *CACHE, *SMALL
    with live(tmp_path, model, *flags, OMP_NUM_THREADS="1") as server:
        assert_next_turns_resume(server, reference)


def test_packed_rows_get_their_mrope_positions(tmp_path):
    model = recurrent.vision(tmp_path / "model")
    options = {"curve": CHEAP_ROWS, "OMP_NUM_THREADS": "1"}
    with live(tmp_path, model, *OURS, **options) as server, server.steps() as steps:
        assert_sees_an_image(server, model, tmp_path, 120)
    assert any(len(set(step["rows"])) > 1 for step in steps)
    assert max(max(step["accept_lengths"]) for step in steps) > 16
    assert not any(step["host_reads"] for step in steps)
