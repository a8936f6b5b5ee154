"""The two entry points. SGLang calls them in every process of every launch, ours or not.

So they do the least that lets HYBRID_SPARK be asked for, and a problem stops only a launch that
asks for it. The hooks that change serving are installed once it is chosen.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from typing import Any

from hspark_patches.install import CPU, LAUNCH, REINSTALL, SGLANG_VERSION, install
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import ALGORITHM, asks_for_hybrid

CPU_PLATFORM = "hspark_cpu"


def _is_pinned_release() -> bool:
    return version("sglang").partition("+")[0] == SGLANG_VERSION


@cache
def activate_cpu() -> str | None:
    """Our platform, unless SGLang has a device of its own or another plugin brings one."""
    if not _is_pinned_release():
        return None
    with suppress(LaunchError):  # only `Runtime` needs it
        install("integration.launch.frontend")
    if os.environ.get("SGLANG_PLATFORM") != CPU_PLATFORM and _has_device():
        return None
    return "hspark_patches.cpu.platform.CpuPlatform"


def _has_device() -> bool:
    from sglang.srt import platforms

    devices = ("cpu", "cuda", "rocm", "npu", "xpu", "musa", "mps")  # "cpu" is SGLang's own engine
    if any(getattr(platforms, f"_is_{device}_available")() for device in devices):
        return True
    others = [e for e in entry_points(group="sglang.srt.platforms") if e.name != CPU_PLATFORM]
    return bool(find_spec("habana_frameworks")) or any(map(_activates, others))


def _activates(entry_point: Any) -> bool:
    try:
        return entry_point.load()() is not None
    except Exception:  # SGLang logs it, and goes on without that platform
        return False


def register() -> None:
    try:
        if not _is_pinned_release():
            raise LaunchError(f"SGLang is {version('sglang')}, not {SGLANG_VERSION}", REINSTALL)
        install(*LAUNCH, *(CPU if activate_cpu() else ()))
    except LaunchError as error:
        _refuse(error)


def _refuse(error: LaunchError) -> None:
    """SGLang swallows a plugin's exceptions, so stop the launch by the two ways that remain."""
    if any(word.upper().rpartition("=")[2] == ALGORITHM for word in sys.argv):
        raise SystemExit(str(error))
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    @register_resolution_hook("handle_hardware_runtime_validation")
    def refuse(server_args: Any, previous: Callable[[Any], None]) -> None:
        if asks_for_hybrid(server_args) or activate_cpu():
            raise error
        previous(server_args)
