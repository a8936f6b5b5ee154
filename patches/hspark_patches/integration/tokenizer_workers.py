"""Installs the serving patches in each of several tokenizer workers.

SGLang loads no plugin there. All that a worker gets is a pickle, so reading that installs them.
This goes when its workers load plugins.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins import load_plugins

from hspark_patches.install import HTTP, install
from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid


def _install() -> None:
    load_plugins()
    install(*HTTP)


class _InstallsWhenRead:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _install, ()


def _write(original: Callable[..., Any], ports: Any, server_args: Any, info: dict[str, Any]) -> Any:
    ours = {"hspark": _InstallsWhenRead()} if asks_for_hybrid(server_args) else {}
    return original(ports, server_args, info | ours)


HOOKS = [
    Hook("srt.managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer", "around", _write)
]
