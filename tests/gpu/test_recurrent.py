"""Gated delta on SGLang's own kernels, in real graphs, with its MTP head."""

from importlib.util import find_spec

import pytest

from support import recurrent
from support.live import DEAR_ROWS, Reference, live
from support.sampling import assert_greedy

FLAGS = (
    *("--speculative-algorithm", "HYBRID_SPARK", "--max-running-requests", 6),
    *("--max-total-tokens", 30000, "--max-mamba-cache-size", 48, "--mem-fraction-static", 0.5),
    *("--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", 64),
    *("--cuda-graph-backend-prefill", "disabled", "--mm-attention-backend", "sdpa"),
)

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")


def test_it_follows_transformers_through_copies_and_a_cached_turn(tmp_path):
    reference = Reference(model := recurrent.gated_delta(tmp_path / "model", head_size=128))
    texts = [[first, *reference.generate((first,), 100), first] for first in range(40, 45)]
    options = {"curve": DEAR_ROWS, "graphs": True, "SGLANG_MAMBA_CONV_DTYPE": "float16"}
    with live(tmp_path, model, *FLAGS, **options) as server, server.steps() as steps:
        for _ in range(2):
            replies = server.generate(texts, 150)
            for ids, reply in zip(texts, replies, strict=True):
                assert_greedy(reference, ids, reply["output_ids"])
                ids += [*reply["output_ids"], 40]
    assert all(reply["meta_info"]["cached_tokens"] >= 192 for reply in replies)
    assert {step["width"] for step in steps} == {4, 16}
