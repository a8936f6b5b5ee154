"""A drafter may borrow the target's embeddings and head. LoRA's wrappers of them know only the
target's batch, so it must borrow the layers within."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from sglang.srt.lora.layers import unwrap_lora_layer


@contextmanager
def unadapted(model: torch.nn.Module) -> Iterator[None]:
    wrapped = [
        (parent, name, layer)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if unwrap_lora_layer(layer) is not layer
    ]
    for parent, name, layer in wrapped:
        setattr(parent, name, unwrap_lora_layer(layer))
    try:
        yield
    finally:
        for parent, name, layer in wrapped:
            setattr(parent, name, layer)
