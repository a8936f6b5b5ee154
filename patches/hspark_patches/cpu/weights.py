"""Packs the CPU platform's weights anew after an update, which would otherwise change nothing.

This goes when SGLang calls the platform's `post_load_model` after updates too.
"""

from typing import Any

from hspark_patches.cpu.linear import pack_weights
from hspark_patches.fixes.weight_updates import after_each_update


def _repack(_: Any, updater: Any, *args: Any, **kwargs: Any) -> None:
    pack_weights(updater.get_model())


HOOKS = after_each_update(_repack)
