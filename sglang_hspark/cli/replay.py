"""`hspark replay`: the speed of policies on traces, as JSON, a table or a picture."""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from sglang_hspark.cli.common import check_picture, console, load, progress_bar, tokenizer_of
from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import InputError
from sglang_hspark.policy.calibration import SHIPPED, Calibration
from sglang_hspark.policy.config import CONFIGS, HSPARK, PolicyConfig
from sglang_hspark.replay.files import Trace, read_traces


class Cell(NamedTuple):
    traces: tuple[Path, ...]  # several, if they are mixed
    cost_curve: Path
    batch_size: int
    policy: str
    max_chain: int | None
    without: str | None
    max_step_ms: float | None
    verification: str | None

    @property
    def config(self) -> PolicyConfig:
        config = CONFIGS.get(self.policy, HSPARK)  # the oracle has our candidates
        return config._replace(
            chain=self.max_chain or config.chain,
            ideas=config.ideas - {self.without},
            max_step_ms=self.max_step_ms or config.max_step_ms,
        )

    @property
    def variant(self) -> str:
        chain = f", chains of {self.max_chain}" if self.max_chain else ""
        bound = f", steps of {self.max_step_ms:g} ms" if self.max_step_ms else ""
        without = f", without {self.without}" if self.without else ""
        return self.policy + chain + bound + without + ", even" * (self.verification == "even")

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity."""
        return self._asdict() | {
            "traces": self.traces if len(self.traces) > 1 else self.traces[0],
            "max_step_ms": "inf" if self.max_step_ms == math.inf else self.max_step_ms,
        }


Results = dict[Cell, dict[str, Any]]


def run(args: Namespace) -> None:
    if args.plot:
        check_picture(args.plot)
    curves = {path: load(CostCurve.load, path, "cost curve") for path in args.cost_curve}
    calibration = load(Calibration.load, args.calibration or SHIPPED, "calibration")
    files = {path: _read(path, args.max_chain) for path in args.traces}
    if args.mix:
        _check_alike(files)
    groups = [tuple(files)] if args.mix else [(path,) for path in files]
    traces = {paths: [files[path] for path in paths] for paths in groups}
    axes = [args.batch_size or [4], args.policy or ["hspark"]]
    options = args.max_chain, args.without, args.max_step_ms, args.verification
    axes += [axis or [None] for axis in options]
    # To do without an idea that a policy does not have is no further cell.
    cells = dict.fromkeys(
        cell if cell.config != cell._replace(without=None).config else cell._replace(without=None)
        for cell in map(Cell._make, product(traces, curves, *axes))
    )
    tokenizers = {
        cell.traces: _tokenizer(args.tokenizer or files[cell.traces[0]][0].tokenizer or SMALL_MODEL)
        for cell in cells
        if "respelling" in cell.config.ideas
    }

    results: Results = {}
    with progress_bar() as bar:
        task = bar.add_task("Replaying", total=len(cells))
        for cell in cells:
            inputs = traces[cell.traces], curves[cell.cost_curve], tokenizers.get(cell.traces)
            results[cell] = _replay(
                cell, *inputs, calibration, lambda part: bar.advance(task, part)
            )
    if args.json:
        objects = [cell.as_json() | figures for cell, figures in results.items()]
        print(json.dumps(objects if len(objects) > 1 else objects[0], default=str))
    else:
        _print_tables(results)
    if args.plot:
        _plot(results, args.plot)


def _read(path: Path, chains: list[int] | None) -> list[Trace]:
    traces = read_traces(path)
    if all(len(trace.output_ids) == 1 for trace in traces):
        raise InputError(f"{path} has no step to replay: every output is one token long")
    if chains and min(chains) < traces[0].gamma:
        raise InputError(
            f"--max-chain is {min(chains)}, but {path} has blocks of {traces[0].gamma}"
        )
    return traces


def _check_alike(files: dict[Path, list[Trace]]) -> None:
    (first, (usual, *_)), *others = files.items()
    for path, (own, *_) in others:
        if (own.gamma, own.tokenizer) != (usual.gamma, usual.tokenizer):
            raise InputError(f"cannot mix {path} with {first}: block sizes or tokenizers differ")


def _tokenizer(model: str) -> Any:
    if model == "none":
        return None
    tokenizer = tokenizer_of(model, "name the traces' with --tokenizer, or pass --tokenizer none")
    return getattr(tokenizer, "backend_tokenizer", None)


def _replay(
    cell: Cell,
    files: list[list[Trace]],
    curve: CostCurve,
    tokenizer: Any,
    calibration: Calibration,
    advance: Callable[[float], None],
) -> dict[str, Any]:
    import torch  # only once the input is known to be good

    from sglang_hspark.policy.policy import Policy
    from sglang_hspark.replay.replay import (
        Oracle,
        Totals,
        evenly,
        mixed,
        queue_of,
        shape_for,
        steps,
    )

    torch.set_num_threads(1)  # the operators are too small to share
    traces = mixed(files)
    shape = shape_for(traces, cell.batch_size, cell.config.chain)
    if cell.verification == "even":
        shape = evenly(shape, cell.config)
    kind = Oracle if cell.policy == "oracle" else Policy
    believed = curve.in_rows_alone(shape.gamma + 1) if cell.without == "experts" else curve
    policy = kind(shape, believed, torch.device("cpu"), cell.config, calibration, tokenizer)
    queue, totals = queue_of(traces, cell.batch_size), Totals()
    tokens = sum(len(trace.output_ids) for trace in queue)
    with torch.inference_mode():
        for step in steps(policy, queue, curve):
            totals.add(step)
            advance(step.emitted / tokens)
    return {
        "max_chain": shape.chain,
        "tokens_per_second": totals.tokens_per_second,
        "accept_length": totals.accept_length,
        "calibration_error": totals.copies.error,
        "drafted_share": totals.drafted_steps / len(totals.gaps),
        "p99_gap_ms": [totals.p99_gap_ms(kind, len(files)) for kind in range(len(files))],
    }


def _groups(results: Results) -> dict[str, Results]:
    """By the traces and curve, under a title that names them."""
    groups: dict[str, Results] = {}
    for cell, figures in results.items():
        names = " with ".join(map(str, cell.traces))
        groups.setdefault(f"{names}\nreplayed under {cell.cost_curve}", {})[cell] = figures
    return groups


def _print_tables(results: Results) -> None:
    for title, group in _groups(results).items():
        table = Table(box=None)
        table.add_column("Batch", justify="right")
        table.add_column("Policy")
        for heading in ("Tokens/s", "Over the first", "Accept length", "Calibration error"):
            table.add_column(heading, justify="right")
        table.add_column("p99 gap, ms", justify="right")
        first: dict[int, float] = {}
        for cell, figures in group.items():
            speed, error = figures["tokens_per_second"], figures["calibration_error"]
            table.add_row(
                str(cell.batch_size),
                cell.variant,
                f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}",
                f"{speed / first.setdefault(cell.batch_size, speed):.3f}",
                f"{figures['accept_length']:.2f}",
                "" if error is None else f"{error:.3f}",
                " | ".join("-" if ms is None else f"{ms:,.1f}" for ms in figures["p99_gap_ms"]),
            )
        console.print(title, style="bold")
        console.print(table, "")


def _plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _groups(results)
    figure = Figure(figsize=(9, 3.5 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False)[:, 0]
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        speeds: dict[str, list[float]] = {}
        for cell, figures in group.items():
            speeds.setdefault(cell.variant, []).append(figures["tokens_per_second"])
        sizes = [str(size) for size in dict.fromkeys(cell.batch_size for cell in group)]
        width = 1 / (len(speeds) + 1)
        for at, (variant, heights) in enumerate(speeds.items()):
            panel.bar(
                [size + at * width for size in range(len(sizes))], heights, width, label=variant
            )
        panel.set_xticks([size + 0.5 - width for size in range(len(sizes))], sizes)
        panel.set_title(title, parse_math=False, fontsize="medium")
        panel.set(xlabel="Batch size", ylabel="Tokens per second")
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)
