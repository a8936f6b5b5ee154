"""Keeps draft tokens out of the index keys of earlier tokens, under Qwen's sparse attention (QSA).

A group of tokens gets one index key, the mean of theirs, which wait in a ring of one group. A
verify pass stores all its rows first, so those past a group's end replace its first members. Past
the indexer's budget, the drafts then change the output. We give each request a ring of two groups,
which holds a pass of up to one group's rows. This goes when SGLang's ring is as long.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_hspark.hooks import Hook


def _build_pool(
    original: Callable[..., None], pool: Any, *, num_request_slots: int, **given: Any
) -> None:
    original(pool, num_request_slots=2 * num_request_slots, **given)


def _shift(slots: Tensor, positions: Tensor, group: int) -> Tensor:
    """From SGLang's slots to ours, where a request's groups take turns in its two halves."""
    return (slots // group + positions // group % 2) * group


def _move_rows(
    slots: Tensor, *, logical_positions: Tensor, compress_ratio: int, **_: Any
) -> Tensor:
    return slots + _shift(slots, logical_positions, compress_ratio)


def _move_groups(
    slots: Tensor, *, group_end_positions: Tensor, compress_ratio: int, **_: Any
) -> Tensor:
    return slots + _shift(slots, group_end_positions[:, None], compress_ratio)


def _move_in_graph_buffers(_: None, *, metadata: Any, **__: Any) -> None:
    """Only a row that ends a group has its members used, and they lie in that row's half."""
    own = metadata.indexer_metadata
    shift = _shift(own.pending_ring_slots, own.decode_logical_positions, own.compress_ratio)
    own.pending_ring_slots.add_(shift)
    own.graph_ring_group_locs.add_(shift[:, None])


_QSA = "srt.layers.attention.qsa"
HOOKS = [
    Hook("srt.mem_cache.qsa_kv_pool.QSATokenToKVPool.__init__", "around", _build_pool),
    Hook(f"{_QSA}.metadata.build_pending_ring_slots", "after", _move_rows),
    Hook(f"{_QSA}.metadata.build_group_ring_slots", "after", _move_groups),
    Hook(f"{_QSA}.graph_metadata.launch_graph_metadata", "after", _move_in_graph_buffers),
]
