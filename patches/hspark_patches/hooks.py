"""Installs hooks so that a failure is an error. SGLang's own `apply_hooks` only logs one."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from sglang_hspark.errors import LaunchError

SGLANG_VERSION = "0.5.23"
REINSTALL = (
    f"install the stock release with `pip install --force-reinstall sglang=={SGLANG_VERSION}`"
)

_installed: set[str] = set()


class Hook(NamedTuple):
    target: str  # a dotted path under `sglang.`
    kind: str  # a value of SGLang's HookType: before, after, around or replace
    function: Callable[..., Any]


def install(*modules: str) -> None:
    """Apply the HOOKS of these modules of the package, once a process."""
    for name in modules:
        if name in _installed:
            continue
        try:
            from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

            source = HookSource("hspark", "sglang-hspark")
            for target, kind, function in import_module(f"hspark_patches.{name}").HOOKS:
                HookRegistry._apply_target(f"sglang.{target}", [(HookType(kind), function, source)])
        except Exception as error:
            raise LaunchError(f"the patch {name!r} failed ({error!r})", REINSTALL) from error
        _installed.add(name)
