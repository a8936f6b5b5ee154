"""Lends KV slots to the self-check's requests, and poisons them on demand.

The pool is still empty, so the allocator need not know. Afterwards all is as it was found.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Not NaN: a healthy kernel may load a masked value, and give it a weight of exactly 0.
POISON = 8.0


class BorrowedSlots:
    def __init__(self, runner: Any, counts: Sequence[int]) -> None:
        """Pool indices from 1 on get so many slots each, in pages that lie in no order."""
        self._pool, self._page = runner.token_to_kv_pool, runner.page_size
        self._table = runner.req_to_token_pool.req_to_token[1:][: len(counts)]
        pages = torch.randperm(
            sum(counts) // self._page, generator=torch.Generator().manual_seed(0)
        )
        slots = (1 + pages[:, None]) * self._page + torch.arange(self._page)  # page 0 is padding's
        self.of_request: list[list[int]] = [own.tolist() for own in slots.flatten().split(counts)]
        self._all = slots.flatten().to(self._table.device)
        for table, own in zip(self._table, self._all.split(counts), strict=True):
            table[: len(own)] = own[: len(table)]

        # Sliding-window layers may have a pool of their own, with other slots for the same tokens.
        mapping = getattr(self._pool, "full_to_swa_index_mapping", None)
        self._to_window = None if mapping is None or mapping[self._all].any() else mapping
        if self._to_window is not None:
            self._to_window[self._all] = slots.roll(1, 0).flatten().to(self._all.device)

        self._states = getattr(runner.req_to_token_pool, "mamba_pool", None)

    def clear_states(self) -> None:
        """So that a step can be repeated on a model with recurrent layers."""
        if self._states is not None:
            self._states.clear_slots(torch.arange(len(self._table) + 1, device=self._all.device))

    @contextmanager
    def poisoned(self, layers: Iterable[int], slots: Sequence[int]) -> Iterator[None]:
        """Within the block, these layers hold POISON as the values at these slots."""
        at = torch.tensor(slots, dtype=torch.int64, device=self._all.device)
        places = [self._locate(self._pool.get_value_buffer(layer), layer, at) for layer in layers]
        kept = [_bytes(values)[index] for values, index in places]
        for values, index in places:
            _bytes(values)[index] = _bytes(values.new_full(values.shape[-1:], POISON))
        yield
        for (values, index), old in zip(places, kept, strict=True):
            _bytes(values)[index] = old

    def give_back(self, layers: Iterable[int]) -> None:
        for layer in layers:
            for buffer in self._pool.get_kv_buffer(layer):
                cells, index = self._locate(buffer, layer, self._all)
                _bytes(cells)[index] = 0
        if self._to_window is not None:
            self._to_window[self._all] = 0
        self._table.zero_()
        self.clear_states()

    def _locate(self, buffer: Tensor, layer: int, slots: Tensor) -> tuple[Tensor, Any]:
        """A view of one of the layer's buffers, and the index of the `slots` in it."""
        if self._to_window is not None and self._pool.layers_mapping[layer][1]:
            slots = self._to_window[slots]
        if buffer.dim() == 3:  # [slots, heads, size]
            return buffer, slots
        return buffer.transpose(1, 2), (slots // self._page, slots % self._page)


def _bytes(tensor: Tensor) -> Tensor:
    """Torch cannot index every type that a KV cache may have."""
    return tensor.view(torch.uint8)
