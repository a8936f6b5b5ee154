"""The dummy requests of the self-check: how long they are, and how many rows they verify."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

# For each request, the shortest first: its context, its rows in the first step and in the second,
# and the drafts that it should accept in the first. The last has the longest chain that may be.
CONTEXTS, ROWS, ACCEPTED = (3, 20, 37), ((1, 6), (5, 1), (12, 256)), (0, 1, 3)
CROSSING_ROW = 2  # of a first chain; a page begins there, and an attention chunk if there is one
LONGEST_SPAN = 32768  # a longer window or chunk would take too long to cross


class Span(NamedTuple):
    """How far back a layer attends: over a sliding window, within a chunk, or to the start."""

    window: int = -1  # earlier tokens that a row sees, or -1 for all
    chunk: int | None = None

    def first_seen(self, position: int) -> int:
        in_window = max(position - self.window, 0) if self.window >= 0 else 0
        return max(in_window, position // self.chunk * self.chunk if self.chunk else 0)


class Request(NamedTuple):
    context: int  # tokens before the first step's anchor
    rows: tuple[int, ...]  # in each step
    accepts: int  # drafts, in the first step
    slots: int  # that it needs, in whole pages


class Limits(NamedTuple):
    context: int  # tokens a request
    slots: int  # in the KV pool
    page: int
    block: int  # slots that are written whatever the chain, from the anchor's on


def rows_within(requests: int, width: int, row_cap: int) -> list[tuple[int, ...]]:
    """Each request's rows in the two steps, on a server with these limits."""
    *others, longest = ([min(count, width) for count in rows] for rows in ROWS[-requests:])
    spare = [row_cap - sum(rows[step] for rows in others) for step in range(2)]
    if min(spare) < 1:
        return rows_within(len(others), width, row_cap)
    return [*map(tuple, others), tuple(map(min, longest, spare))]


def even_rows_within(requests: int, widths: Sequence[int], row_cap: int) -> list[tuple[int, ...]]:
    """The same, for a step at the narrowest of the `widths` and one at the widest."""
    limits = widths[0], widths[-1]
    return [tuple(map(min, rows, limits)) for rows in ROWS[-min(requests, row_cap // limits[1]) :]]


def requests_of(
    rows: Sequence[tuple[int, ...]], spans: Collection[Span], limits: Limits
) -> list[Request]:
    """As many of them as fit. The first step's chains run from one page into the next, and the
    last request's also pass the model's windows and the end of its first chunk."""
    page, free = limits.page, limits.slots // limits.page * limits.page
    beyond = max(ACCEPTED) + 1 + limits.block  # slots past a chain's, at the most
    contexts = [CONTEXTS[0], *(_before_multiple(page, least) for least in CONTEXTS[1:])]
    farthest = min(min(limits.context, free) - max(rows[-1]) - beyond, LONGEST_SPAN)
    for span in sorted(spans, key=lambda span: span.chunk or 0):
        crossing = _before_multiple(span.chunk or page, max(contexts[-1], span.window + 2))
        contexts[-1] = crossing if crossing <= farthest else contexts[-1]

    requests: list[Request] = []
    for context, counts, accepts in zip(contexts[::-1], rows[::-1], ACCEPTED[::-1], strict=False):
        if (room := min(limits.context, free) - beyond) < 3:
            break
        counts = tuple(min(count, room - min(context, room // 2 + 1)) for count in counts)
        context = min(context, room - max(counts))
        slots = -(-(context + max(counts) + beyond) // page) * page
        requests.insert(0, Request(context, counts, max(min(accepts, counts[0] - 2), 0), slots))
        free -= slots
    return requests


def _before_multiple(size: int, least: int) -> int:
    """A context of at least `least` tokens, whose CROSSING_ROW is at a multiple of `size`."""
    return -(-(least + CROSSING_ROW) // size) * size - CROSSING_ROW
