"""Finds a loaded model's attention layers."""

from sglang.srt.layers.radix_attention import RadixAttention
from torch.nn import Module


def attention_layers(model: Module) -> list[RadixAttention]:
    """A model that runs through Transformers keeps them apart from its modules."""
    apart = (getattr(module, "attention_instances", {}).values() for module in model.modules())
    found = (*model.modules(), *(layer for layers in apart for layer in layers))
    return [layer for layer in found if isinstance(layer, RadixAttention)]
