"""FlashInfer's stock FA2 wrapper, with its work list written on the device. No SGLang.

FlashInfer plans on the host, from every request's lengths. We let it plan once, to lay out its
workspace and fix the launch grid, and from then on write the list with our own kernel.
"""

from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

from hspark_kernels.schedule import Tiling, WorkList, schedule

BLOCKS_PER_MULTIPROCESSOR = 2
NARROWEST_TILE, WIDEST_TILE = 16, 128


class Heads(NamedTuple):
    query: int
    kv: int
    size: int
    query_dtype: torch.dtype
    kv_dtype: torch.dtype
    window: int = -1  # earlier tokens that a row sees, or -1 for all


class PlanInfo(NamedTuple):
    """FlashInfer's PrefillPlanInfo, which the wrapper holds as `_plan_info`."""

    items: int
    rows: int
    tier_at: int  # this and the like: bytes into the integer workspace
    tile: int
    request_at: int
    query_tile_at: int
    kv_chunk_at: int
    row_parts_at: int
    request_parts_at: int
    chunk_at: int
    values_at: int
    scores_at: int
    valid_at: int
    for_graphs: int
    splits_kv: int


def items_at_once(heads: Heads, device: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return BLOCKS_PER_MULTIPROCESSOR * multiprocessors // heads.kv


def _most_items(heads: Heads, tier: int, max_batch: int, tile: int, device: torch.device) -> int:
    tiles = (tier + max_batch) * (heads.query // heads.kv) // tile + max_batch
    return max(tiles, items_at_once(heads, device))


def workspace_bytes(heads: Heads, tier: int, max_batch: int, device: torch.device) -> int:
    """What the partial results can take: a float32 value and score a row and head."""
    items = _most_items(heads, tier, max_batch, WIDEST_TILE, device) + 1
    return 4 * items * WIDEST_TILE * heads.kv * (heads.size + 1)


def list_bytes(heads: Heads, tier: int, max_batch: int, device: torch.device) -> int:
    """What the work list can take, with the gaps that align its parts."""
    items = _most_items(heads, tier, max_batch, NARROWEST_TILE, device)
    return 16 * (items + tier + max_batch) + 256


def work_list(info: PlanInfo, integers: Tensor, starts: Tensor, tier: int) -> WorkList:
    """Views of FlashInfer's uint8 workspace, and of `starts`, int32 [3, max_batch + 1]."""

    def ints(at: int, count: int) -> Tensor:
        return integers[at : at + 4 * count].view(torch.int32)

    return WorkList(
        query_start=starts[0],
        kv_start=starts[1],
        kv_length=starts[2, :-1],
        request=ints(info.request_at, info.items),
        query_tile=ints(info.query_tile_at, info.items),
        kv_chunk=ints(info.kv_chunk_at, info.items),
        valid=integers[info.valid_at : info.valid_at + info.items],
        row_parts=ints(info.row_parts_at, tier + 1),
        request_parts=ints(info.request_parts_at, starts.shape[1]),
        chunk=ints(info.chunk_at, 1),
        tier=ints(info.tier_at, 1),
    )


class RaggedAttention:
    """`tier` query rows, shared in any way by up to `max_batch` requests. Unused rows give zeros.

    `kv_slots` is int32: after `schedule`, the caller puts request i's KV slots there, from
    `work.kv_start[i]` on. Then `wrapper.run` attends. With `one_each`, every request has one row.
    """

    def __init__(
        self,
        heads: Heads,
        tier: int,
        max_batch: int,
        workspace: Tensor,
        kv_slots: Tensor,
        one_each: bool = False,
    ) -> None:
        self.heads, self.kv_slots, device = heads, kv_slots, workspace.device
        # Rows of 16 bytes: each is then aligned as a tensor of its own would be.
        starts = kv_slots.new_zeros(3, max_batch // 4 * 4 + 4)[:, : max_batch + 1]
        self.wrapper: Any = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace,
            "NHD",
            use_cuda_graph=True,
            backend="fa2",
            qo_indptr_buf=starts[0],
            paged_kv_indptr_buf=starts[1],
            paged_kv_indices_buf=kv_slots,
            paged_kv_last_page_len_buf=kv_slots.new_ones(max_batch),
        )
        # Its own are 8 MiB on the card and 8 MiB pinned, and we keep a wrapper a tier.
        integers = workspace.new_zeros(list_bytes(heads, tier, max_batch, device))
        self.wrapper.reset_workspace_buffer(workspace, integers)
        # The first plan fixes the most rows, from which FlashInfer sizes its tile as if every
        # request took one. Ours may have none. The second tells it how many rows will come.
        counts = [[rows] + [0] * (max_batch - 1) for rows in (tier + max_batch - 1, tier)]
        for count in map(torch.tensor, [[1] * max_batch] if one_each else counts):
            self.plan_on_host(torch.zeros_like(count), count)
        info = PlanInfo(*self.wrapper._plan_info)
        self.work = work_list(info, integers, starts, tier)
        at_once = items_at_once(heads, device)
        self.tiling = Tiling(heads.query // heads.kv, info.tile, at_once, heads.window)

    def schedule(self, before: Tensor, count: Tensor) -> None:
        """For requests that add `count` rows to `before` tokens. Reads nothing on the host."""
        schedule(self.work, before, count, self.tiling)

    def plan_on_host(self, before: Tensor, count: Tensor) -> None:
        """FlashInfer's own plan, from host tensors [max_batch]."""
        lengths = torch.stack([count, (before + count) * (count > 0)])
        query_start, kv_start = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).int()
        self.wrapper.plan(
            query_start,
            kv_start,
            self.kv_slots[:0],
            torch.ones_like(count, dtype=torch.int32),
            self.heads.query,
            self.heads.kv,
            self.heads.size,
            page_size=1,
            window_left=self.heads.window,
            q_data_type=self.heads.query_dtype,
            kv_data_type=self.heads.kv_dtype,
        )

    def check(self, before: Tensor, count: Tensor) -> None:
        """Raises AssertionError unless our list is FlashInfer's. `count` must fill the tier."""
        self.plan_on_host(before, count)
        theirs = [field.clone() for field in self.work]
        for field in self.work:
            field.fill_(1)
        self.schedule(before.to(self.kv_slots.device), count.to(self.kv_slots.device))
        assert_same_work(self.work, WorkList(*theirs))


def assert_same_work(ours: WorkList, theirs: WorkList) -> None:
    """FlashInfer keeps no `kv_length`, and leaves items that are not valid as it found them."""
    for name, got, wanted in zip(WorkList._fields, ours, theirs, strict=True):
        if name in ("request", "query_tile", "kv_chunk"):
            wanted = wanted * theirs.valid
        if name != "kv_length" and not got.equal(wanted):
            raise AssertionError(f"the attention plan's `{name}` is not FlashInfer's")
