"""How each kind of drafter is found and launched.

A kind is a module here, beside the module of the same name in `sglang_hspark.drafters`. It has:

    SGLANG_ALGORITHM              the algorithm under which SGLang loads such a drafter
    PATCHES                       the names of the patches that only this kind needs
    resolve(server_args, handle)  checks that the drafter fits, calls `handle` to have SGLang
                                  resolve that algorithm's arguments, and returns the block's size
"""

from importlib import import_module
from types import ModuleType


def kind(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
