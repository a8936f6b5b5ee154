"""How each kind of drafter is found and launched.

`sglang_hspark.kinds` names a kind's module here. It has:

    PATCHES                       the names of the patches that only this kind needs
    resolve(server_args, handle)  checks that the drafter fits, calls `handle` to have SGLang
                                  resolve its algorithm's arguments, and returns the block's size
"""

from importlib import import_module
from types import ModuleType

from sglang_hspark.kinds import KINDS


def module_of(kind: str) -> ModuleType:
    return import_module(f"{__name__}.{KINDS[kind].module}")
