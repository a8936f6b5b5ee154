"""Whole programs, each in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.live import clean_env

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
UV = sys.executable, "-m", "uv"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=clean_env(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(origin, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(*UV, "build", "--out-dir", tmp_path, ROOT, cwd=tmp_path)  # by way of the sdist
        (package,) = tmp_path.glob("*.whl")
    with TemporaryDirectory() as env:  # some 10 GB, which pytest would keep
        run(*UV, "venv", "--python", sys.executable, env, cwd=tmp_path)
        run(*UV, "pip", "install", "--python", env, package, cwd=tmp_path)
        shown = run(Path(env, "bin", "hspark"), "demo", cwd=tmp_path)

    assert "def apply_headers(" in shown
    rows = re.findall(r"^ *(edit|chat) +HYBRID_SPARK +([\d. ]+)$", shown, re.MULTILINE)
    figures = {task: list(map(float, row.split())) for task, row in rows}
    for _, _, dspark, copied, target, total in figures.values():
        assert dspark + copied + target == total
    assert figures["edit"][3] > figures["edit"][5] / 2  # mostly copied
    assert figures["chat"][2] > figures["chat"][3]  # more from DSpark than copied


def test_the_demo_says_why_a_server_did_not_start(tiny):
    command = [Path(sys.executable).with_name("hspark"), "demo", "--model-path", tiny / "target"]
    result = subprocess.run(command, env=clean_env(), capture_output=True, text=True)
    assert result.returncode == 1
    assert "no drafter is known" in result.stderr.splitlines()[-1]


def test_the_engine_example(tmp_path):
    shown = run(sys.executable, ROOT / "examples" / "offline_engine.py", cwd=tmp_path)
    assert "keeper climbed the stairs at dusk, trimmed the wick" in shown
    assert int(re.search(r"'copy': (\d+)", shown)[1]) > 15


def test_the_small_drafter_accepts_one_and_a_half_tokens_a_step_on_chat(tmp_path):
    shown = run(sys.executable, ROOT / "benchmarks" / "drafter_accept_length.py", cwd=tmp_path)
    assert float(shown) > 1.5
