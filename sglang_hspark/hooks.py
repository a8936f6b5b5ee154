"""Hooks into SGLang, applied so that a failure is an error. Its own `apply_hooks` only logs one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    target: str  # a dotted path under `sglang.`
    kind: str  # a value of SGLang's HookType: before, after, around or replace
    function: Callable[..., Any]


def apply(hooks: Iterable[Hook]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

    source = HookSource("hspark", "sglang-hspark")
    for target, kind, function in hooks:
        HookRegistry._apply_target(f"sglang.{target}", [(HookType(kind), function, source)])
