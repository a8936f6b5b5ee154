"""EAGLE, EAGLE-3 and MTP. Each drafts a token from the one before it and a hidden state: at first
the target's, and then its own."""

from sglang.srt.runtime_context import get_spec

from sglang_hspark.drafters.eagle.frozen_kv import FrozenKVDrafter
from sglang_hspark.drafters.eagle.multi_layer import MultiLayerDrafter
from sglang_hspark.drafters.eagle.single_layer import SingleLayerDrafter
from sglang_hspark.drafters.interface import Drafter, Launch


def load(launch: Launch) -> Drafter:
    if get_spec().speculative_algorithm == "FROZEN_KV_MTP":
        return FrozenKVDrafter(launch)
    return (MultiLayerDrafter if get_spec().enable_multi_layer_eagle else SingleLayerDrafter)(
        launch
    )
