"""How each kind of drafter is found and launched.

A kind is a module here, beside the module of the same name in `sglang_hspark.drafters`. It has:

    resolve(server_args, handle)  checks that the drafter fits, lets SGLang resolve its speculative
                                  arguments by calling `handle`, and returns the block's size
    PATCHES                       the names of the patches that it needs in the scheduler
"""

from importlib import import_module
from types import ModuleType


def kind(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
