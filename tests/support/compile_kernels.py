"""Compiles what one step launches, at Qwen3-4B's sizes, for the architecture in argv.

It needs a process of its own, as Triton chooses between compiling and interpreting at import.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hspark_kernels.accept import accept_triton
from hspark_kernels.allocate import allocate_triton
from hspark_kernels.choose import choose_triton
from hspark_kernels.common import History
from hspark_kernels.learn import learn_triton
from hspark_kernels.lookup import Search, lookup_triton
from hspark_kernels.model import TERMS, Model
from hspark_kernels.pack import BatchPositions, QueryOffsets, Rows, pack_triton
from hspark_kernels.price import price_triton
from hspark_kernels.sample import COINS, rejection_sample_triton
from hspark_kernels.schedule import Tiling, WorkList, schedule_triton

BATCH, GAMMA, CHAIN, TIER, VOCAB, CONTEXT = 4, int(sys.argv[2]), 255, 64, 151936, 40960
built, launch = [], triton.JITFunction.run


def compile_only(function, *args, grid, warmup, **kwargs):
    kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
    target = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name
        usage = re.search(r"STACK:(\d+) .*LOCAL:(\d+)", subprocess.check_output(command, text=True))
    built.append({"name": kernel.name, "target": target, "spilt": sum(map(int, usage.groups()))})


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)

history = History.empty(8, 65536, CONTEXT, torch.device("cpu"))
model = Model.unlearned(torch.zeros(len(TERMS)))
pool_indices, greedy = torch.arange(BATCH), torch.ones(BATCH).bool()
candidates = lookup_triton(
    history, pool_indices, torch.zeros(BATCH, GAMMA).long(), CHAIN, CONTEXT, Search()
)
prices = price_triton(candidates, torch.empty(BATCH, GAMMA), greedy, model, True)
chains = choose_triton(
    candidates, prices, greedy, history.length, pool_indices, torch.empty(6 + 2 * CHAIN)
)
grants = allocate_triton(chains.bid, torch.empty(3))
target, drafter = torch.empty(TIER, VOCAB).bfloat16(), torch.empty(BATCH, GAMMA, VOCAB).bfloat16()
packed = Rows(*torch.empty(len(Rows._fields), TIER).long())
query_offsets = QueryOffsets(torch.empty(BATCH).int(), torch.empty(BATCH + 1).int())
positions = BatchPositions(torch.empty(8, CONTEXT).int(), pool_indices, pool_indices, pool_indices)
pack_triton(
    packed, query_offsets, positions, chains.tokens, chains.graft, grants, torch.empty(3)[2]
)
schedule_triton(
    WorkList.empty(192, TIER, 256), pool_indices, query_offsets.length, Tiling(4, 128, 33, -1)
)
target_tokens = rejection_sample_triton(
    target, drafter, torch.empty(BATCH), packed, torch.empty(TIER, COINS.value)
)
learn_triton(
    model,
    chains,
    grants.granted,
    accept_triton(history, pool_indices, chains, grants, target_tokens),
)
allocate_triton(torch.empty(128, CHAIN), torch.empty(3))
print(json.dumps(built))
