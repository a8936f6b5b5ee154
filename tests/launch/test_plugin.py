"""The entry points: where they stay out of the way, and how they stop a launch."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from sglang.srt import platforms

from hspark_patches import plugin
from support.live import clean_env

OTHER_VERSION = """
import importlib.metadata as metadata
real = metadata.version
metadata.version = lambda name: "0.5.24" if name == "sglang" else real(name)
"""
MISSING_TARGET = """
from sglang.srt.arg_groups import speculative_hook
del speculative_hook.handle_speculative_decoding
"""
COMMAND_LINE = "import runpy; runpy.run_module('sglang.launch_server', run_name='__main__')"
PROGRAM = """
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
load_plugins()
ServerArgs(model_path="dummy").resolve_once()
print("others start")
ServerArgs(model_path="dummy", speculative_algorithm="HYBRID_SPARK").resolve_once()
"""


def run(code, *flags):
    command = [sys.executable, "-W", "ignore", "-c", code, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=clean_env(), timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (OTHER_VERSION, "SGLang is 0.5.24"),
        (MISSING_TARGET, "the patch 'integration.launch.resolve' failed"),
    ],
    ids=["version", "patch"],
)
def test_a_broken_installation_stops_the_launch_with_one_line(damage, cause):
    result = run(damage + COMMAND_LINE, "--model-path=m", "--speculative-algorithm=HYBRID_SPARK")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert cause in result.stderr.splitlines()[-1]
    assert "sglang==0.5.23" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_another_version_stops_only_programs_that_ask_for_us():
    result = run(OTHER_VERSION + PROGRAM)
    assert "others start" in result.stdout
    assert "SGLang is 0.5.24" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("device", ["cpu", "cuda", "rocm", "npu", "xpu", "musa", "mps"])
def test_the_cpu_platform_yields_to_a_device_of_sglangs(monkeypatch, device):
    monkeypatch.setattr(platforms, f"_is_{device}_available", lambda: True)
    assert plugin.activate_cpu.__wrapped__() is None


@pytest.mark.parametrize(("theirs", "active"), [("vendor.Platform", False), (None, True)])
def test_the_cpu_platform_yields_to_another_plugins_device(monkeypatch, theirs, active):
    other = SimpleNamespace(name="vendor", load=lambda: lambda: theirs)
    monkeypatch.setattr(platforms, "_is_cuda_available", lambda: False)
    monkeypatch.setattr(plugin, "entry_points", lambda group: [other])
    assert (plugin.activate_cpu.__wrapped__() is not None) == active
