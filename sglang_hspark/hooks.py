"""Hooks into SGLang, applied so that a failure is an error. Its own `apply_hooks` only logs one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest.mock import patch


class Hook(NamedTuple):
    target: str  # a dotted path under `sglang.`
    kind: str  # a value of SGLang's HookType: before, after, around or replace
    function: Callable[..., Any]


def apply(hooks: Iterable[Hook]) -> None:
    from sglang.srt.plugins import hook_registry
    from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

    source, propagate = HookSource("hspark", "sglang-hspark"), hook_registry._propagate_patch

    def to_importers(original: Any, wrapped: Any, owner: Any) -> int:
        """SGLang searches every module, for 0.1 s a hook. But no module imports a method."""
        return 0 if isinstance(owner, type) else propagate(original, wrapped, owner)

    with patch.object(hook_registry, "_propagate_patch", to_importers):
        for target, kind, function in hooks:
            HookRegistry._apply_target(f"sglang.{target}", [(HookType(kind), function, source)])
