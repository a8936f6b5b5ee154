"""Shows the self-check what went into a few attention layers in a verify pass, and what came out.

No Python runs when a graph is replayed. So a tap keeps hold of the layer's tensors at capture: the
allocator then gives their memory to nothing else, and each replay leaves its values there.
"""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_hspark.attention.layers import attention_layers
from sglang_hspark.worker.self_check.scene import Span

TAPPED = 2  # layers of each span


class Tap(NamedTuple):
    inputs: list[Tensor]  # [rows, any]: the queries, keys and values
    output: Tensor  # [rows, any]


class Pass(NamedTuple):
    width: int  # of every request, or 0 if chains are packed
    rows: int  # with any padding


class Taps:
    """Made before the graphs are captured. It watches these `passes`, and later all."""

    def __init__(self, runner: Any, passes: Collection[Pass]) -> None:
        self._passes, self.watches_all, chunk = passes, False, runner.attention_chunk_size
        self._spans = {
            layer: Span(layer.sliding_window_size, chunk if layer.use_irope else None)
            for layer in attention_layers(runner.model)
        }
        self.spans = set(self._spans.values())
        self.layers: dict[Span, list[int]] = {}  # those that have run, in their order
        self._held: dict[Pass, dict[int, Tap]] = {}  # and by layer
        self._given: dict[Pass, tuple[Tensor, ...]] = {}
        for layer in self._spans:  # some models call `forward` itself, which would pass a hook by
            layer.forward = partial(self._attend, layer)

    def _attend(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        output = type(layer).forward(layer, *args, **kwargs)
        named = dict(zip(("q", "k", "v", "forward_batch"), args, strict=False)) | kwargs
        batch, has_own_kv = named["forward_batch"], named["k"] is not None
        if batch.forward_mode.is_target_verify() and has_own_kv:
            self._hold(layer, batch, named.values(), output)
        return output

    def _hold(self, layer: Any, batch: Any, arguments: Iterable[Any], output: Any) -> None:
        rows, is_even = len(batch.input_ids), batch.spec_info.ragged_verify_layout is None
        ran = Pass(batch.spec_info.draft_token_num * is_even, rows)
        if not (self.watches_all or ran in self._passes):
            return
        layers = self.layers.setdefault(self._spans[layer], [])
        if layer.layer_id not in layers:
            layers.append(layer.layer_id)
        if layer.layer_id in layers[:TAPPED]:
            tensors = (given for given in arguments if isinstance(given, Tensor))
            inputs = [given for given in tensors if given.dim() > 1 and len(given) == rows]
            # A backend may give every layer the same buffer for its output.
            output = output[0] if isinstance(output, tuple) else output
            self._held.setdefault(ran, {})[layer.layer_id] = Tap(inputs, output.clone())
            self._given[ran] = batch.input_ids, batch.positions, batch.out_cache_loc

    def pass_of(self, rows: int, width: int) -> Pass:
        """That gave logits for so many `rows`. A graph of even rows may have padded the batch."""
        return min(ran for ran in self._held if ran.width == width and ran.rows >= rows)

    def given(self, ran: Pass) -> list[list[int]]:
        """The tokens, positions and KV slots of the last such pass."""
        return [field.tolist() for field in self._given[ran]]

    def read(self, ran: Pass) -> dict[int, Tap]:
        """Copies from the last such pass, by layer."""
        return {
            layer: Tap([given.clone() for given in inputs], output.clone())
            for layer, (inputs, output) in self._held[ran].items()
        }

    def remove(self) -> None:
        for layer in self._spans:
            del layer.forward


def same_rows(one: Tensor, other: Tensor) -> list[bool]:
    """Whether each row holds exactly the same numbers in both. A NaN equals a NaN."""
    same = torch.isclose(one.float(), other.float(), rtol=0, atol=0, equal_nan=True)
    return same.flatten(1).all(1).tolist()
