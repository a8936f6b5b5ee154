"""Opens the packed files of a bundle, and packs weights for it. It needs only NumPy."""

import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
PACKED = "packed"  # the folder in the bundle, and the suffix of the weights there
SITE = "site.tar.xz"


def pack_weights(data: bytes) -> bytes:
    """A bfloat16 has 8 bits of exponent, which hold under 3 bits of information, and 8 of sign and
    mantissa, which are noise. So the exponents are coded apart. It is lossless for any bytes."""
    words = np.frombuffer(data, "<u2", len(data) // 2)
    noise, exponents = (words << 1 | words >> 15).view(np.uint8).reshape(-1, 2).T
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    stored = zlib.compress(noise.tobytes() + data[2 * len(words) :], level=0)  # for its checksum
    return coder.compress(exponents.tobytes()) + coder.flush() + stored


def unpack_weights(packed: bytes) -> bytes:
    decoder = zlib.decompressobj()
    exponents = np.frombuffer(decoder.decompress(packed), np.uint8)
    rest = zlib.decompress(decoder.unused_data)
    words = exponents.astype("<u2") << 8 | np.frombuffer(rest, np.uint8, len(exponents))
    return (words >> 1 | words << 15).tobytes() + rest[len(exponents) :]


def unpack(root: Path) -> None:
    """`site` appears last, so a run that was stopped half way is taken up again."""
    for file in (root / PACKED).rglob(f"*.{PACKED}"):
        place = root / file.relative_to(root / PACKED).with_suffix("")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(unpack_weights(file.read_bytes()))
    with tarfile.open(root / PACKED / SITE) as tar:
        tar.extractall(root / PACKED / "site", filter="data")
    shutil.move(root / PACKED / "site", root / "site")


if __name__ == "__main__":
    unpack(ROOT)
