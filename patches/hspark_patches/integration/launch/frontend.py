"""Loads plugins for the frontend's `Runtime`, which resolves its arguments without them.

The platform's entry point installs this, as `import sglang` calls no other. So it may import
nothing that needs `sglang.srt.utils`, which is only part loaded then. It goes when
`ServerArgs.resolve_once` loads plugins.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt import plugins
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from sglang_hspark.errors import LaunchError
from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid


@register_resolution_hook("handle_hardware_runtime_validation")
def _require_plugins(server_args: Any, previous: Callable[[Any], None]) -> None:
    """For a program's own `launch_server`. By now it is too late to load them for it."""
    if asks_for_hybrid(server_args) and not plugins._plugins_loaded:
        raise LaunchError(
            "SGLang has not loaded its plugins", "call sglang.srt.plugins.load_plugins() first"
        )
    previous(server_args)


def _load_plugins(*_: Any, **__: Any) -> None:
    plugins.load_plugins()


HOOKS = [Hook("lang.backend.runtime_endpoint.Runtime.__init__", "before", _load_plugins)]
