"""Whole programs, each in a process of its own."""

import ast
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from rich.style import Style
from rich.text import Text

from sglang_hspark.cli.demo import STYLES
from sglang_hspark.drafters.known import SMALL_MODEL
from support.examples import EXAMPLES, served_by
from support.live import CHEAP_ROWS, Reference, clean_env

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
HSPARK = Path(sys.executable).with_name("hspark")
UV = sys.executable, "-m", "uv"


def run(*command, cwd, **env):
    result = subprocess.run(command, cwd=cwd, env=clean_env(**env), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture
def cheap_rows(tmp_path):
    """An environment in which what is drafted does not depend on the machine's speed."""
    (tmp_path / "curve.json").write_text(json.dumps(CHEAP_ROWS))
    return {"HSPARK_COST_CURVE": str(tmp_path / "curve.json")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, ROOT, cwd=folder)  # by way of the sdist
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_an_install_from_git_has_the_wheels_files_and_metadata(wheel, tmp_path):
    def installed(package, folder):
        options = "--python", sys.executable, "--no-deps", "--target", folder
        run(*UV, "pip", "install", *options, package, cwd=tmp_path)
        (info,) = folder.glob("*.dist-info")
        files = {file.relative_to(folder) for file in folder.glob("*hspark*/**/*")}
        files = {file for file in files if file.parts[0] != info.name}
        return files, *((info / name).read_text() for name in ("METADATA", "entry_points.txt"))

    from_git = installed(f"git+{ROOT.as_uri()}", tmp_path / "git")
    assert from_git == installed(wheel, tmp_path / "wheel")
    assert Path("hspark_kernels/lookup.py") in from_git[0]


def test_a_fresh_install_runs_the_demo(wheel, tmp_path, cheap_rows):
    with TemporaryDirectory() as env:  # some 10 GB, which pytest would keep
        run(*UV, "venv", "--python", sys.executable, env, cwd=tmp_path)
        run(*UV, "pip", "install", "--python", env, wheel, cwd=tmp_path)
        shown = run(Path(env, "bin", "hspark"), "demo", cwd=tmp_path, **cheap_rows)

    assert "def apply_headers(" in shown
    rows = re.findall(r"^ *(edit|chat) +HYBRID_SPARK +([\d. ]+)$", shown, re.MULTILINE)
    figures = {task: list(map(float, row.split())) for task, row in rows}
    for _, _, dspark, copied, target, total in figures.values():
        assert dspark + copied + target == total
    assert figures["edit"][3] > figures["edit"][5] / 2  # mostly copied
    assert figures["chat"][2] > figures["chat"][3]  # more from DSpark than copied


def test_the_demo_says_why_a_server_did_not_start(tiny):
    command = [
        HSPARK,
        "demo",
        "--model-path",
        tiny / "target",
        "--speculative-hspark-max-chain",
        "1",
    ]
    result = subprocess.run(command, env=clean_env(), capture_output=True, text=True)
    assert result.returncode == 1
    assert "--speculative-hspark-max-chain is '1'" in result.stderr.splitlines()[-1]


def test_the_demo_colours_an_edit_of_a_users_file(tmp_path, cheap_rows):
    source = "def total(prices):\n    return round(sum(prices) * 1.2, 2)  # with tax\n"
    (tmp_path / "shop.py").write_text(source)
    options = "--file", "shop.py", "--instruction", "Add a docstring.", "--picture", "run.svg"
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm-256color"}
    shown = run(HSPARK, "demo", *options, cwd=tmp_path, **terminal, **cheap_rows)
    answer = Text.from_ansi(shown.partition("from the target")[2].partition("Task")[0])
    copied = "".join(
        answer.plain[start:end]
        for start, end, style in answer.spans
        if style.color and style.color.number == Style.parse(STYLES["c"]).color.number
    )
    assert len(source) / 2 < len(copied) < len(answer.plain.strip())
    assert "Add&#160;a&#160;docstring." in (tmp_path / "run.svg").read_text()
    assert (tmp_path / "shop.py").read_text() == source


def test_bench_on_real_servers_until_ctrl_c(tiny, tmp_path, cheap_rows):
    asks = [{"prompt": text, "max_tokens": 60} for text in ("Hi", "Why is the sky blue?", "Name")]
    (tmp_path / "asks.json").write_text(json.dumps(asks))
    ours = f"ours=hspark --speculative-draft-model-path {tiny / 'drafter'}"
    other = """other=plain --json-model-override-args '{"rms_norm_eps": 10.0}'"""
    command = [HSPARK, "bench", "--model-path", tiny / "target", "--requests", "asks.json"]
    command += ["--columns", "plain", "ngram", "dspark", ours, other, "--concurrency", "1", "4"]
    env = clean_env(OMP_NUM_THREADS="1", **cheap_rows)
    options = {"cwd": tmp_path, "env": env, "start_new_session": True}
    with psutil.Popen(
        [*command, "-o", "out"], stderr=subprocess.PIPE, text=True, **options
    ) as bench:
        assert "other: asks at 4, run 1 of 3\n" in bench.stderr
        servers = bench.children(recursive=True)
        os.killpg(bench.pid, signal.SIGINT)  # as a terminal does
        assert bench.wait(60) == 130
    assert servers
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(servers, 2)[1])

    results = json.loads((tmp_path / "out" / "results.json").read_text())
    cells = {(cell["column"], cell["concurrency"]): cell for cell in results["cells"]}
    assert "cannot verify NGRAM" in results["skipped"]["ngram"]
    assert "--speculative-draft-model-path" in results["skipped"]["dspark"]
    for at_once, tokens in ((1, 180), (4, 240)):
        plain, ours = cells["plain", at_once], cells["ours", at_once]
        assert [run["output_tokens"] for run in plain["runs"] + ours["runs"]] == [tokens] * 6
        assert plain["outputs"] == ours["outputs"] == "same"
        assert plain["accept_length"] == 1 < ours["accept_length"]
    assert cells["other", 1]["outputs"] == "differ"
    assert cells["other", 1]["runs"][0]["differences"][0]["logprob_gap"] > 0


def frontend_answers(*options, cwd, **env):
    """The example's texts, once its copies are seen to have been drafted."""
    shown = run(sys.executable, EXAMPLES / "frontend.py", *options, cwd=cwd, **env)
    found = re.findall(
        r"^(?:proofread|title): (.*)\n  tokens by source: (.*)$", shown, re.MULTILINE
    )
    texts, sources = ([ast.literal_eval(row[at]) for row in found] for at in (0, 1))
    assert len(texts) == 4
    assert all(counts["copy"] > 5 for counts in sources[::2]), shown
    return texts


def test_the_frontend_example_on_sglang_serve(tmp_path, cheap_rows):
    with served_by("sglang_serve.sh", tmp_path, **cheap_rows) as live:
        texts = frontend_answers("--base-url", live.server.url, cwd=tmp_path)
    example, reference = runpy.run_path(EXAMPLES / "frontend.py"), Reference(SMALL_MODEL)
    system, wanted = {"role": "system", "content": "You are a careful editor."}, []
    for note, ask in product(example["NOTES"], example["ASKS"].values()):
        chat = [system, {"role": "user", "content": f"{ask}\n\n{note}"}]
        ids = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        wanted.append(reference.generate(tuple(ids), 32))
    assert texts == reference.tokenizer.batch_decode(wanted, skip_special_tokens=True)


def test_the_frontend_example_on_its_own_runtime(tmp_path, cheap_rows):
    assert "leaves at noon, and carries mail" in frontend_answers(cwd=tmp_path, **cheap_rows)[0]


def test_a_launch_without_plugins_is_told_to_load_them(tmp_path):
    code = "import sglang; sglang.ServerArgs('dummy', speculative_algorithm='HYBRID_SPARK')"
    with pytest.raises(AssertionError, match=r"call sglang\.srt\.plugins\.load_plugins"):
        run(sys.executable, "-c", code + ".resolve_once()", cwd=tmp_path)


def test_the_engine_example(tmp_path, cheap_rows):
    shown = run(sys.executable, EXAMPLES / "offline_engine.py", cwd=tmp_path, **cheap_rows)
    assert "keeper climbed the stairs at dusk, trimmed the wick" in shown
    assert int(re.search(r"'copy': (\d+)", shown)[1]) > 15


def test_the_small_drafter_accepts_one_and_a_half_tokens_a_step_on_chat(tmp_path):
    shown = run(sys.executable, ROOT / "benchmarks" / "drafter_accept_length.py", cwd=tmp_path)
    assert float(shown) > 1.5
