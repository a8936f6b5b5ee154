"""What the CPU platform does in place of SGLang's GPU kernels."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel
from sglang.srt.models.dspark import VanillaMarkov, project_through_lm_head

from hspark_patches.cpu.dspark import _base_logits, _next_token, _note_vocabulary
from hspark_patches.cpu.fp8 import FP8, _widen
from hspark_patches.cpu.kernels import _murmur
from hspark_patches.cpu.linear import PackedHead


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs the kernel in Triton's interpreter")
def test_the_hash_of_a_seed_is_sglangs():
    seed, positions = torch.tensor([0, 42, -(2**63), 2**63 - 1]), torch.tensor([0, 7, 99, 2**20])
    columns, wanted = torch.arange(16) * 9973, torch.zeros(4, 16, dtype=torch.int64)
    murmur_hash32_kernel[4, 1](seed, positions, columns, wanted, 4, 16, 16)
    assert _murmur(seed.to(torch.uint64), positions, columns).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("block", "scales", "wanted"),
    [
        ([2, 3], [[1, 2], [3, 4]], [[1, 1, 1, 2], [1, 1, 1, 2], [3, 3, 3, 4]]),
        (None, [5, 6], [[5] * 4, [6] * 4, [6] * 4]),
    ],
)
def test_fp8_weights_take_the_scale_of_their_block_or_shard(block, scales, wanted):
    layer, scales = torch.nn.Module(), torch.tensor(scales).float()
    layer.weight = torch.nn.Parameter(torch.ones(3, 4).to(FP8), requires_grad=False)
    layer.weight_scale = layer.weight_scale_inv = scales
    layer.logical_widths, layer.orig_dtype = [1, 2], torch.float32
    _widen(SimpleNamespace(block_quant=bool(block), weight_block_size=block), layer)
    assert layer.weight.tolist() == wanted


@pytest.mark.parametrize(("common", "ranks", "wanted"), [(None, 1, 7), (6, 1, 4), (6, 2, 7)])
@torch.no_grad()
def test_one_rank_drafts_only_a_drafters_common_tokens(common, ranks, wanted):
    """The logits rise with the id, and the Markov head lifts 4 past 5."""
    head = SimpleNamespace(weight=torch.arange(8.0)[:, None], tp_size=ranks)
    head.quant_method, head.packed_weight = PackedHead(), head.weight
    markov = VanillaMarkov(vocab_size=8, markov_rank=1)
    markov.markov_w1.weight.fill_(1)
    markov.markov_w2.weight.zero_()[4] = 2
    drafter = SimpleNamespace(config=SimpleNamespace(common_tokens=common), markov_head=markov)
    _note_vocabulary(None, drafter, embed_tokens=None, lm_head=head)
    base = _base_logits(project_through_lm_head, torch.ones(1, 1), head)
    assert base.isinf().tolist() == [[False] * 6 + [wanted == 4] * 2]
    step = partial(_next_token, None, markov, torch.tensor([0]), base, state=None)
    kept = torch.zeros(1, 8)
    for out in (None, kept):
        assert step(logits_out=out, temperatures=torch.zeros(1))[0].tolist() == [wanted]
    assert kept.isinf().equal(base.isinf())
    torch.manual_seed(0)
    drawn = torch.cat([step(logits_out=kept, temperatures=torch.ones(1))[0] for _ in range(2000)])
    shares = drawn.bincount(minlength=8) / len(drawn)
    torch.testing.assert_close(shares, kept[0].softmax(0), atol=0.04, rtol=0)
