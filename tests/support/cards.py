"""A stand-in for a card, under which SGLang resolves a launch as it would on a GPU."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.overrides import attention_backends_of, resolving_view
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import override_platform

CARDS = {"Ampere": (8, 0), "Ada": (8, 9), "Hopper": (9, 0), "SM100": (10, 0), "SM120": (12, 0)}
PRODUCTS = {"H100": (9, 0), "H200": (9, 0), "B200": (10, 0), "B300": (10, 3)}


@contextmanager
def on_card(card):
    major, minor = (CARDS | PRODUCTS)[card]
    facts = {f"is_sm{n}": major == n // 10 for n in (90, 100, 110, 120)} | {
        "is_cuda": True,
        "has_flashinfer": True,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100_or_sm110": major == 10,
        "is_blackwell": major >= 10,
        "device_sm": 10 * major + minor,
        "device_capability": (major, minor),
    }
    with (
        override_platform(**facts),
        patch.dict(os.environ),
        patch.object(type(current_platform), "is_out_of_tree", lambda _: False),
        patch.object(memory_hook, "get_device_memory_capacity", lambda _: 80 * 1024),
        patch("torch.cuda.get_device_capability", lambda *_: (major, minor)),
    ):
        yield


def verifier(args):
    """The backend of the target's verify passes."""
    cfg = resolving_view(args)
    return attention_backends_of(cfg)[cfg.speculative_attention_mode == "decode"]
