"""DeepSeek-V4 and Qwen3.8-Flash-Next: their launch, and the state that they keep between steps."""

import random
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.attention.qsa import graph_metadata, metadata
from sglang.srt.layers.engram import EngramHasher
from sglang.srt.mem_cache.deepseek_v4_compress_state import CompressStatePool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.model_executor.model_runner_components.ngram_embedding_manager import (
    NgramEmbeddingManager,
)

from hspark_kernels.pack import Rows
from hspark_patches.install import install
from sglang_hspark.options import options_of
from sglang_hspark.target.deepseek_v4 import DeepSeekV4Target
from sglang_hspark.target.even import EvenTarget
from support.launching import refusal
from support.recipes import BUNDLED_DSPARK, DEEPSEEK, DEEPSEEK_FLASH, DSPARK, QWEN_NEXT

install("fixes.qsa_ring")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = 4


@pytest.fixture
def launch(resolve_configs):
    def launch(model, flags="", drafter=None, card="H200", **variables):
        return resolve_configs(card, model, drafter, flags.split(), variables)

    return launch


@pytest.mark.parametrize(
    ("model", "flags", "drafter", "width"),
    [
        (DEEPSEEK, "", "mtp", 4),
        (DEEPSEEK, "--speculative-num-steps 1", "mtp", 3),
        (DEEPSEEK, "--speculative-num-steps 9", "mtp", 10),
        (DEEPSEEK | BUNDLED_DSPARK, "", "dspark", 6),
        (DEEPSEEK | BUNDLED_DSPARK, "--speculative-num-steps 3", "mtp", 4),
        (DEEPSEEK_FLASH, "", "dspark", 6),
    ],
)
def test_it_has_one_width_and_its_own_drafter(launch, model, flags, drafter, width):
    options = options_of(launch(model, flags))
    assert (options.drafter, options.widths) == (drafter, (width,))


def test_qwen_keeps_the_commit_that_has_its_ngram_state(launch):
    args = launch(QWEN_NEXT, "--speculative-num-steps 3")
    assert options_of(args).widths == (4,)
    assert not resolving_view(args).enable_linear_replayssm_spec


@pytest.mark.parametrize(
    ("model", "flags", "others", "words"),
    [
        (DEEPSEEK, "--speculative-num-steps 10", {}, "cache takes 10"),
        (QWEN_NEXT, "--speculative-num-steps 4", {}, "cache takes 4"),
        (DEEPSEEK, "--speculative-draft-model-path none", {}, "only with its own"),
        (DEEPSEEK, "", {"drafter": DSPARK}, "only with its own"),
        (DEEPSEEK, "--attention-backend triton", {}, "--attention-backend dsv4"),
        (DEEPSEEK, "--disaggregation-mode decode", {}, "--disaggregation-mode is not"),
        (DEEPSEEK, "", {"SGLANG_OPT_USE_ONLINE_COMPRESS": "1"}, "ONLINE_COMPRESS is not"),
        (DEEPSEEK_FLASH, "--enable-encoder-swa-bounded-replay", {}, "bounded-replay is not"),
        (QWEN_NEXT, "--enable-linear-replayssm-spec", {}, "replayssm-spec is not"),
    ],
)
def test_what_leaves_stocks_pass_is_refused(launch, model, flags, others, words):
    assert words in refusal(launch, model, flags, **others)


def test_deepseek_commits_the_accepted_rows_alone(monkeypatch):
    def tensor(values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=DEVICE)

    hasher, pool = object.__new__(EngramHasher), object.__new__(DeepSeekV4TokenToKVPool)
    vars(hasher).update(max_ngram_size=3, history=tensor([[1, 2]] * 3, torch.int32))
    states = CompressStatePool(
        size=3 * 256,
        ring_size=256,
        overlap=False,
        head_dim=8,
        dtype=torch.float32,
        device=DEVICE,
        enable_memory_saver=False,
        ratio=128,
    )
    pool.compress_state_pools, scores = [None, states], states.kv_score_buffer.kv_score.fill_(1)
    target = object.__new__(DeepSeekV4Target)
    manager = NgramEmbeddingManager(enabled=False, table=None, n=0, engram_hasher=hasher)
    target.width = 4
    target.runner = SimpleNamespace(token_to_kv_pool=pool, ngram_embedding_manager=manager)
    monkeypatch.setattr(EvenTarget, "verify", lambda *_: None)

    batch = SimpleNamespace(reqs=[0, 0], req_pool_indices=tensor([2, 1]), seq_lens=tensor([9, 254]))
    target.verify(batch, Rows(*[tensor(range(10, 26))] * len(Rows._fields)), None, 4)
    target.commit(batch, tensor([3, 1], torch.int32))
    assert hasher.history.tolist() == [[1, 2], [2, 14], [11, 12]]
    cleared = scores[:, -1].isinf().nonzero().flatten().tolist()
    assert cleared == [256 + 0, 256 + 1, 256 + 255, 2 * 256 + 12]


def eager_slots(requests, before):
    """Of each row, and of the group that it would end."""
    positions = (before[:, None] + torch.arange(GROUP, device=DEVICE)).flatten()
    rows, shared = torch.arange(len(positions), device=DEVICE) // GROUP, {"compress_ratio": GROUP}
    shared["req_pool_indices"] = requests
    own = metadata.build_pending_ring_slots(
        token_to_batch_idx=rows,
        sequence_lengths=before + GROUP,
        logical_positions=positions,
        is_extend=False,
        **shared,
    )
    return own, metadata.build_group_ring_slots(
        group_end_positions=positions, sequence_ids=rows, **shared
    )


def graph_slots(requests, before):
    def by_row(*shape, dtype=torch.int32):
        return torch.zeros(len(requests) * GROUP, *shape, dtype=dtype, device=DEVICE)

    names = (
        "graph_prefix_lengths graph_compressed_lengths graph_write_locs decode_logical_positions"
    )
    indexer = SimpleNamespace(
        compress_ratio=GROUP,
        graph_compressed_page_table=by_row(1),
        pending_ring_slots=by_row(dtype=torch.int64),
        graph_ring_group_locs=by_row(GROUP),
        **{name: by_row() for name in names.split()},
    )
    graph_metadata.launch_graph_metadata(
        mode=1,
        bs=len(requests),
        num_rows=len(requests) * GROUP,
        seq_lens=before,
        req_pool_indices=requests,
        extend_lens=None,
        extend_len=GROUP,
        num_padding=0,
        metadata=SimpleNamespace(
            indexer_metadata=indexer, sequence_lengths=by_row(), row_req_pool_indices=by_row()
        ),
        req_to_token=torch.zeros(3, 128, dtype=torch.int32, device=DEVICE),
        pool=SimpleNamespace(qsa_compressed_page_size=16),
    )
    return indexer.pending_ring_slots, indexer.graph_ring_group_locs


@pytest.mark.parametrize("slots_of", [eager_slots, graph_slots])
def test_a_qsa_group_is_made_of_its_own_tokens(slots_of):
    """The ring holds each token's request and position, in place of its key."""
    pool = QSATokenToKVPool(
        size=64,
        dtype=torch.bfloat16,
        page_size=64,
        head_num=1,
        head_dim=8,
        full_attention_layer_ids=[0],
        device=DEVICE,
        mamba_pool=None,
        qsa_index_kv_heads=1,
        qsa_index_head_dim=8,
        qsa_compress_ratio=GROUP,
        qsa_token_topk=2048,
        num_request_slots=3,
    )
    ring, seeded = pool.qsa_rope_position_buffer[:, 0], random.Random(0)
    requests, before = torch.tensor([[2, 1], [7, 10]], device=DEVICE)
    rows = torch.arange(len(before), device=DEVICE).repeat_interleave(before)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in before.tolist()])
    prefilled = metadata.build_pending_ring_slots(
        token_to_batch_idx=rows,
        req_pool_indices=requests,
        sequence_lengths=before,
        logical_positions=positions,
        compress_ratio=GROUP,
        is_extend=True,
    )
    ring[prefilled] = 1000 * requests[rows] + positions
    for _ in range(20):
        keys = ((1000 * requests + before)[:, None] + torch.arange(GROUP, device=DEVICE)).flatten()
        own, members = slots_of(requests, before)
        ring[own] = keys
        for key, group in zip(keys.tolist(), ring[members].tolist(), strict=True):
            if key % GROUP == GROUP - 1:
                assert group == [*range(key - GROUP + 1, key + 1)]
        before = before + before.new_tensor([seeded.randint(1, GROUP) for _ in requests])
