"""SGLang's own attention backends, as far as they run without a GPU: what they assert once the
model has loaded, and what their verify graphs bake in."""

import ast
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from sglang.srt.layers.attention import attention_registry
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from hspark_patches.install import install
from sglang_hspark.attention import choice

install("integration.attention")
CARDS = (choice.AMPERE, choice.HOPPER, choice.SM100, choice.SM120)
FA4 = "kernels/ops/attention/flash_attn/cute/interface.py"


def attention(card, key=128, value=128, **traits):
    return choice.Attention(card, frozenset([(key, value)]), **traits)


def source_of(path):
    """These modules do not import without a GPU."""
    return (Path(find_spec("sglang").origin).parent / path).read_text()


@pytest.fixture
def create_fa3(monkeypatch):
    """Through SGLang's registry, with only the constructor left out."""
    monkeypatch.setitem(sys.modules, "sgl_kernel", MagicMock())  # it does not import without a GPU
    from sglang.srt.layers.attention import flashattention_backend

    monkeypatch.setattr(flashattention_backend.FlashAttentionBackend, "__init__", lambda *_: None)

    def create(card, latent=False):
        monkeypatch.setattr(attention_registry, "get_device_capability", lambda: (card, 0))
        return attention_registry.ATTENTION_BACKENDS["fa3"](SimpleNamespace(use_mla_backend=latent))

    return create


@pytest.mark.parametrize(("card", "latent"), [*product(CARDS, [False, True])])
def test_fa3_is_offered_exactly_where_the_registry_builds_it(create_fa3, card, latent):
    if choice.kernel_obstacle("fa3", attention(card, latent=latent)):
        with pytest.raises(AssertionError, match="requires SM"):
            create_fa3(card, latent)
    else:
        assert create_fa3(card, latent).supports_ragged_verify_graph


def test_fa4_takes_every_head_size_that_we_offer_it_for():
    functions = {getattr(node, "name", ""): node for node in ast.parse(source_of(FA4)).body}
    scope = {}
    exec(ast.unparse(functions["_validate_head_dims"]), scope)
    shapes = product(CARDS, range(4, 520, 4), range(4, 520, 4))
    offered = [shape for shape in shapes if not choice.kernel_obstacle("fa4", attention(*shape))]
    assert {(choice.HOPPER, 512, 512), (choice.SM100, 192, 128)} <= set(offered)
    for card, key, value in offered:
        scope["_validate_head_dims"](key, value, card, 8)


@pytest.mark.parametrize(
    ("path", "words", "backend", "refused"),
    [
        (FA4, "paged KV not supported on SM 8.0", "fa4", attention(choice.AMPERE)),
        (FA4, "only support Blackwell arch with qv", "fa4", attention(choice.HOPPER, latent=True)),
        (FA4, "FP8 is only supported on SM100", "fa4", attention(choice.SM120, kv_dtype="mxfp8")),
        (
            "srt/layers/attention/trtllm_mha_backend.py",
            "def _assert_ragged_verify_supported(self) -> None:\n        if self.is_xqa_impl:",
            "trtllm_mha",
            attention(choice.HOPPER),
        ),
    ],
    ids=["pages", "latent", "fp8", "uneven chains"],
)
def test_what_a_kernel_asserts_is_refused_at_launch(path, words, backend, refused):
    assert words in source_of(path)
    assert choice.ragged_obstacle(backend, refused)


@pytest.mark.parametrize(("tier", "longest"), [(8, 8), (48, 48), (1024, 256)])
def test_a_verify_graph_bakes_in_no_longer_a_query_than_its_tier(create_fa3, tier, longest):
    backend = create_fa3(choice.HOPPER)
    buffers = ("cache_seqlens", "cu_seqlens_q", "cu_seqlens_k", "page_table")
    vars(backend).update(
        topk=1,
        fa_impl_ver=3,
        speculative_num_draft_tokens=256,
        use_sliding_window_kv_pool=False,
        target_verify_metadata={name: torch.zeros(9, 1) for name in buffers},
        _set_decode_page_metadata=lambda *_: None,
    )
    batch = MagicMock(forward_mode=ForwardMode.TARGET_VERIFY, batch_size=8, encoder_lens=None)
    batch.positions, batch.spec_info.ragged_verify_layout = torch.zeros(tier), None
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    assert backend.forward_metadata.max_seq_len_q == longest
