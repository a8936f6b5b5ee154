"""How a pass over packed rows tells SGLang's attention backends which are whose."""

from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from hspark_kernels.pack import QueryOffsets


def graph_batch_size(tier: int, requests: int, width: int) -> int:
    """The batch that a tier's graph is captured for. SGLang's backends deal the unused rows out
    to the padding after the last request, which must be enough to take a width each at the most."""
    return min(tier, requests + -(-tier // width))


def layout_of(query_offsets: QueryOffsets, batch: int, tier: int) -> RaggedVerifyLayout:
    starts = query_offsets.start[: batch + 1]
    return RaggedVerifyLayout(query_offsets.length[:batch], tier, starts[:-1], starts)
