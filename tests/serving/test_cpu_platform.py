"""Stock SGLang's own decoding on the CPU platform."""

import pytest

from support.live import CHEAP_ROWS, Reference, live, live_tiny
from support.sampling import assert_sampled_from_target

pytestmark = pytest.mark.slow


def test_plain_decoding(tiny, tmp_path, reference, prompts):
    with live(tmp_path, tiny / "target") as server:
        server.assert_exact(reference, prompts, 150)
        assert_sampled_from_target(server, reference, prompts, {"temperature": 0.8})
        assert "hspark_sources" not in server.generate([40], 5)["meta_info"]

        changed = Reference(tiny / "target")
        changed.model.lm_head.weight.data *= -1
        changed.model.model.layers[0].mlp.down_proj.weight.data *= 9
        changed.model.save_pretrained(tmp_path / "changed")
        server.server.post("/update_weights_from_disk", model_path=str(tmp_path / "changed"))
        server.assert_exact(changed, prompts[:2], 30)


def test_strict_thinking_in_graphs_of_the_default_size(tiny, tmp_path, prompts):
    flags = "--enable-strict-thinking", "--reasoning-parser", "qwen3"
    with live_tiny(tmp_path, tiny, *flags, curve=CHEAP_ROWS, graphs=True) as server:
        messages = [{"role": "user", "content": prompts[-1]}]
        body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 60}
        reply = server.server.post("/v1/chat/completions", **body).json()
    thought = reply["choices"][0]["message"]["reasoning_content"]
    assert len(thought) == 60
    assert not set(thought) & set("<tool_call>")  # a token a byte, so it bans each of these
    assert "chains of up to 31 tokens, 128 rows a step" in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize("mode", ["static", "compact"])
def test_stock_dspark(tiny, tmp_path, reference, prompts, mode):
    with live_tiny(tmp_path, tiny, algorithm="DSPARK", SGLANG_RAGGED_VERIFY_MODE=mode) as server:
        server.assert_exact(reference, prompts, 150)
        assert_sampled_from_target(server, reference, prompts, {"temperature": 0.8, "top_k": 5})
        info = server.generate(reference.encode(prompts[-1]), 150)["meta_info"]
    assert 1.2 < info["spec_accept_length"] <= 8
    assert "hspark_sources" not in info
