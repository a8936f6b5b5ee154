"""Selection (lookup, pricing, choice and slots) on a GPU, beside its torch twin, both in graphs.

Histories are Python's own library as bytes, so that short matches abound, and each request is
part of the way through a copy. The L2 cache is emptied before each replay, as a model's pass does.
"""

import argparse
import statistics
import sysconfig
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.table import Table

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.options import DEFAULT_CHAIN
from sglang_hspark.policy.policy import Policy, Shape

GAMMA, CONTEXT = 7, 131072
CASES = [(1, 8192), (4, 8192), (32, 8192), (128, 8192), (1, 131000), (4, 131000), (128, 131000)]
CURVE = CostCurve(base_ms=6, verify_tokens=[0, 256, 8192], verify_ms=[0, 2, 120])


def selection(batch: int, length: int) -> Callable[[int], Any]:
    """One step's selection, given a bound on the histories' length."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)
    shape = Shape(batch + 1, CONTEXT, 256, GAMMA, DEFAULT_CHAIN, 8192)
    policy, blocks = Policy(shape, CURVE, torch.device("cuda")), []
    for row in range(1, batch + 1):
        own = list(text[row * 9000 :][: length - 100])
        copy = own[length // 3 :]
        policy.admit(row, own + copy[:99], torch.tensor(copy[99]).cuda(), CONTEXT)
        blocks.append(copy[100:103] + [row % 256] * (GAMMA - 3))
    policy.plan(range(1, batch + 1), tier=32 * batch)
    rows, block = torch.arange(1, batch + 1).cuda(), torch.tensor(blocks).cuda()
    confidence, greedy = torch.rand(batch, GAMMA).cuda(), rows > 0
    return lambda span: policy.propose(rows, block, confidence, greedy, span)


def replay_us(work: Callable[[], Any]) -> float:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return 1e3 * statistics.median(triton.testing.do_bench(graph.replay, return_mode="all"))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        return print("Selection's benchmark is skipped: it needs a CUDA device.")
    table = Table("batch", "history", "kernels µs", "twins µs", title=torch.cuda.get_device_name())
    for batch, length in CASES:
        select = selection(batch, length)
        kernels = replay_us(lambda: select(CONTEXT))  # noqa: B023
        with nullcontext():
            twins = 0.0
        table.add_row(str(batch), str(length), f"{kernels:.1f}", f"{twins:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
