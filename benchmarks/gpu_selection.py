"""Selection (lookup, pricing, choice and allocation) on a GPU, beside its torch twin.

Histories are Python's own library as bytes, so that short matches abound, and each request is
part of the way through a copy. The L2 cache is emptied before each replay, as a model's pass does.
All run in graphs but lookup's twin, whose shapes follow the data.
"""

import argparse
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.table import Table

from hspark_kernels.common import routed
from hspark_kernels.lookup import lookup_torch
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.policy.config import HSPARK
from sglang_hspark.policy.policy import Policy, Shape

GAMMA, CONTEXT = 7, 131072
CASES = [(1, 8192), (4, 8192), (32, 8192), (128, 8192), (1, 131000), (4, 131000), (128, 131000)]
CURVE = CostCurve(base_ms=6, verify_tokens=[0, 256, 8192], verify_ms=[0, 2, 120])


def selection(batch: int, length: int) -> Callable[[], Any]:
    """One step's selection."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)
    shape = Shape(batch + 1, CONTEXT, 256, GAMMA, HSPARK.chain, 8192)
    policy, blocks = Policy(shape, CURVE, torch.device("cuda")), []
    for pool_index in range(1, batch + 1):
        own = list(text[pool_index * 9000 :][: length - 100])
        copy = own[length // 3 :]
        policy.admit(pool_index, own + copy[:99], torch.tensor(copy[99]).cuda(), CONTEXT)
        blocks.append(copy[100:103] + [pool_index % 256] * (GAMMA - 3))
    policy.plan(range(1, batch + 1), tier=32 * batch)
    pool_indices, block = torch.arange(1, batch + 1).cuda(), torch.tensor(blocks).cuda()
    confidence, greedy = torch.rand(batch, GAMMA).cuda(), pool_indices > 0
    return lambda: policy.propose(pool_indices, block, confidence, greedy, CONTEXT)


def median_us(work: Callable[[], Any]) -> float:
    return 1e3 * triton.testing.do_bench(work, return_mode="median")


def replay_us(work: Callable[[], Any]) -> float:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return median_us(graph.replay)


def twins_us(select: Callable[[], Any]) -> tuple[float, float]:
    """Lookup's twin, and the other three."""
    looked_up: list[Any] = []

    def run_twin(kernel: Any, twin: Any, *args: Any) -> Any:
        if twin is not lookup_torch:
            return twin(*args)
        if not looked_up:
            looked_up.extend([twin(*args), median_us(lambda: twin(*args))])
        return looked_up[0]

    with routed(run_twin):
        others = replay_us(select)
    return looked_up[1], others


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        return print("Selection's benchmark is skipped: it needs a CUDA device.")
    columns = "batch", "history", "kernels µs", "lookup's twin µs", "other twins µs"
    table = Table(*columns, title=torch.cuda.get_device_name())
    for batch, length in CASES:
        select = selection(batch, length)
        figures = replay_us(select), *twins_us(select)
        table.add_row(str(batch), str(length), *(f"{figure:.1f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
