"""Packs the checkout, with all that `make gpu-report` needs, for a host that has no network.

The host has Python 3.12, nvcc and the packages of gpu-host.txt. SGLang's prebuilt kernels are
too big to bring and are built for another torch. Their Python wrappers come along, since those
that a dense model calls go on to FlashInfer. The files of `stand_ins` replace what is left out.
"""

import argparse
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from importlib.metadata import distribution, version
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.gpu_report.sizes import GPU
from benchmarks.gpu_report.workloads import SAMPLE, files_of
from sglang_hspark.cli.arguments import between
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import InputError
from tools.gpu_unpack import PACKED, ROOT, SITE, pack_weights

PYTHON = "3.12"
NAME = "gpu-bundle.tar"
PART_MIB, LARGEST_PART_MIB = 46, 55  # a part and a checkout together stay under 64 MiB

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
        *(f"sglang/{part}/**/*" for part in ("api", "benchmark", "kernels", "lang", "srt")),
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
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tools/stand_ins", site, ignore=caches, dirs_exist_ok=True)


def _record(file: object) -> bool:
    return str(file).endswith((".dist-info/METADATA", ".dist-info/entry_points.txt"))


def contents(traces: Path) -> Iterator[tuple[str, bytes]]:
    """Each file of the bundle, by its place there."""
    for file in dict.fromkeys(files_of(traces, GPU).values()):
        yield f"traces/{file.name}", file.read_bytes()
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        yield name, (ROOT / name).read_bytes()
    # The model lies as in the hub's cache, so that the README's command finds it by its name.
    model = Path(
        snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    )
    cached = f"hub/{model.parents[1].name}"
    yield f"{cached}/refs/main", model.name.encode()
    for file in filter(Path.is_file, model.iterdir()):
        yield f"{cached}/snapshots/{model.name}/{file.name}", file.read_bytes()
    with tempfile.TemporaryDirectory() as site:
        fill_site(Path(site))
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:xz", preset=2) as tar:
            tar.add(site, ".")
    yield f"{PACKED}/{SITE}", archive.getvalue()


def archive_of(files: Iterator[tuple[str, bytes]]) -> bytes:
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, data in files:
            if name.endswith(".safetensors"):
                name, data = f"{PACKED}/{name}.{PACKED}", pack_weights(data)
            member = tarfile.TarInfo(f"sglang-hspark/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def write_parts(archive: bytes, folder: Path, part_bytes: int) -> list[Path]:
    """Their names sort in order. An earlier bundle's parts go, as `cat` would join them too."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob(f"{NAME}.*"):
        old.unlink()
    starts = range(0, len(archive), part_bytes)
    parts = [folder / f"{NAME}.{at + 1:03}-of-{len(starts):03}" for at in range(len(starts))]
    for part, start in zip(parts, starts, strict=True):
        part.write_bytes(archive[start : start + part_bytes])
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the parts are written")
    parser.add_argument("--traces", type=Path, default=SAMPLE, help="a folder of traces, or a file")
    parser.add_argument("--part-mib", type=between(1, LARGEST_PART_MIB), default=PART_MIB)
    args = parser.parse_args()
    try:
        archive = archive_of(contents(args.traces))
    except InputError as error:
        sys.exit(f"gpu-bundle: {error}")
    for part in write_parts(archive, args.folder, args.part_mib * 2**20):
        print(f"{part}: {part.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
