"""Compiles side by side the CUDA modules that the servers would compile one after another.

This only saves time: whatever is missing here, or fails, is compiled by the server that needs it.
"""

import pkgutil
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import torch

from benchmarks.gpu_report.servers import Context

OPS = "sglang.kernels.ops"
BF16, FP16 = torch.bfloat16, torch.float16


def _attention(dtype: torch.dtype, size: int, window: bool = False) -> tuple[Any, ...]:
    return dtype, dtype, dtype, torch.int32, size, size, 0, window, False


# Each is a function that builds a module, and its arguments. SmolLM2's heads have 64 numbers,
# Qwen3's 128, Qwen3.5's 256; the tests run in float16.
MODULES: list[tuple[Any, ...]] = [
    *(
        ("flashinfer.prefill:get_batch_prefill_module", "fa2", *_attention(*kind), False)
        for kind in [(BF16, 64), (BF16, 128), (BF16, 256), (FP16, 128)]
    ),
    ("flashinfer.decode:get_batch_decode_module", *_attention(BF16, 64)),
    ("flashinfer.norm:get_norm_module",),
    ("flashinfer.sampling:get_sampling_module",),
    ("flashinfer.quantization.packbits:get_quantization_module",),  # for NGRAM's mask
    *(  # for stock EAGLE
        ("flashinfer.decode:get_batch_decode_module", *_attention(BF16, size))
        for size in (128, 256)
    ),
    (f"{OPS}.mamba.causal_conv1d:_jit_causal_conv1d_module", BF16),
    ("flashinfer.topk:get_topk_module",),  # for DFlash2
    (f"{OPS}.speculative.ngram_corpus:get_ngram_corpus_cls",),
    (f"{OPS}.speculative.tree:_jit_tree_module",),
    (f"{OPS}.activation.activation:activation_module", BF16),
    (f"{OPS}.attention.clamp_position:_jit_clamp_position_module", torch.int64),
    *(
        (f"{OPS}.attention.rope:_jit_fused_rope_module", True, size, BF16, BF16)
        for size in (64, 128)
    ),
    *((f"{OPS}.layernorm.norm:_jit_qknorm_module", size, BF16) for size in (64, 128)),
    # By the bytes of a token's keys: in SmolLM2, in its drafter, and in Qwen3-4B.
    *((f"{OPS}.kvcache.kvcache:_jit_kvcache_module", row, row, 0) for row in (384, 1152, 2048)),
]


def compile_all(job: Context) -> None:
    import_module("sglang")  # first, as it tells FlashInfer where to keep its modules
    builders = [(pkgutil.resolve_name(name), arguments) for name, *arguments in MODULES]
    job.turn.wait()

    def build(function: Any, arguments: list[Any]) -> None:
        start = time.monotonic()
        function(*arguments)
        print(f"{time.monotonic() - start:.0f} s: {function.__name__}{arguments}", flush=True)

    with ThreadPoolExecutor(len(builders)) as pool:
        builds = [pool.submit(build, *builder) for builder in builders if job.sizes.compiles]
    for each in builds:
        each.result()
