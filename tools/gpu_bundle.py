"""Packs the checkout, with what its GPU tests import, for a host that has no network.

The host has Python 3.12, nvcc and the packages of gpu-host.txt. SGLang's prebuilt kernels are
too big to bring and are built for another torch. Their Python wrappers come along, since those
that a dense model calls go on to FlashInfer.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 64 * 2**20
PYTHON = "3.12"

# Whole wheels, built for the host, at the versions that are installed here.
WHEELS = """
    annotated-types apache-tvm-ffi cffi compressed-tensors dill distro fastapi gguf jiter
    jsonschema jsonschema-specifications loguru msgspec openai openai-harmony opentelemetry-api
    orjson partial-json-parser pybase64 pycparser pydantic pydantic-core python-multipart pyzmq
    referencing rpds-py setproctitle sniffio soundfile starlette typing-inspection uvicorn xgrammar
    xopen backports.zstd
"""
# Parts of the big packages, by distribution.
PARTS = {
    "sglang": [
        "sglang/*.py",
        *(f"sglang/{part}/**/*" for part in ("api", "kernels", "lang", "srt")),
    ],
    "sglang-kernel": ["sgl_kernel/**/*.py"],
    "flashinfer-python": [
        "flashinfer/**/*.py",
        "flashinfer/data/csrc/*",
        "flashinfer/data/include/**/*",
        "flashinfer/data/cccl/**/*",
        "flashinfer/data/cutlass/include/**/*",
        "flashinfer/data/cutlass/tools/util/include/**/*",
        "flashinfer/data/spdlog/include/**/*",
    ],
}
STAND_INS = {
    "sgl_kernel/load_utils.py": (
        "_load_architecture_specific_ops = _preload_cuda_library = lambda: None\n"
    ),
    # A fused MLP that needs the CuTe DSL. Models then use their plain one.
    "sglang/kernels/ops/gemm/cutedsl_dual_gemm.py": (
        "from unittest.mock import Mock\n"
        "MAX_DUAL_GEMM_DECODE_TOKENS, DualGemmQuantMode = 0, Mock()\n"
        "can_use_dual_gemm = lambda *_: False\n"
    ),
    "IPython/display.py": "HTML = display = None\n",
}


def fill_site(site: Path) -> None:
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    install += ["--target", str(site), "--python-version", PYTHON, "--link-mode", "copy"]
    subprocess.run([*install, *(f"{name}=={version(name)}" for name in WHEELS.split())], check=True)
    installed = Path(sysconfig.get_path("purelib"))
    # Our own record is what gives SGLang the plugin's entry points.
    for name, patterns in {**PARTS, "sglang-hspark": []}.items():
        files = [path for pattern in patterns for path in installed.glob(pattern)]
        files += [Path(file.locate()) for file in distribution(name).files or [] if _record(file)]
        for file in files:
            if file.is_file() and file.suffix not in (".pyc", ".so"):
                copy = site / file.relative_to(installed)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
    for name, text in STAND_INS.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)


def _record(file: object) -> bool:
    return str(file).endswith((".dist-info/METADATA", ".dist-info/entry_points.txt"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    archive = parser.parse_args().archive
    archive.parent.mkdir(exist_ok=True)
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    with tempfile.TemporaryDirectory() as site, tarfile.open(archive, "w:xz", preset=2) as tar:
        fill_site(Path(site))
        tar.add(site, "sglang-hspark/site")
        for name in tracked:
            if not name.endswith(".safetensors"):  # the host has no model for that drafter
                tar.add(ROOT / name, f"sglang-hspark/{name}")
    size = archive.stat().st_size
    print(f"{archive}: {size / 2**20:.1f} MiB")
    if size > LIMIT:
        raise SystemExit(f"that is over {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
