"""The one road from device to host. What travels it arrives two steps later."""

from collections import deque
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

LAG = 2

Label = TypeVar("Label")


class Relay(Generic[Label]):
    """Under overlap scheduling the device may still be running the last step, but has finished
    the one before, so the wait in `receive` is free. Waiting, where polling would do on one
    card, lets every tensor-parallel rank plan from the same results."""

    def __init__(self, device: torch.device) -> None:
        self._new_event = torch.get_device_module(device).Event
        self._under_way: deque[tuple[Label, list[torch.Tensor], Any]] = deque()

    def send(self, label: Label, *tensors: torch.Tensor) -> None:
        """Once a step. `label` is host data that comes back beside the tensors."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        arrived = self._new_event()
        arrived.record()
        self._under_way.append((label, copies, arrived))

    def receive(self) -> tuple[Label, list[NDArray[Any]]] | None:
        """What was sent two steps ago, or None in the first two steps."""
        if len(self._under_way) < LAG:
            return None
        label, copies, arrived = self._under_way.popleft()
        arrived.synchronize()
        return label, [copy.numpy() for copy in copies]
