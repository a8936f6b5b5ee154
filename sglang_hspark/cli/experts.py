"""`hspark experts`: unique experts, measured and predicted, as JSON, tables or a picture."""

import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich.table import Column, Table

from sglang_hspark.cli.common import check_picture, console, progress_bar, tokenizer_of
from sglang_hspark.errors import InputError
from sglang_hspark.experts.overlaps import Overlaps
from sglang_hspark.experts.report import Speculation, report
from sglang_hspark.experts.sample import default_text, opening_of, passages_of, start_of
from sglang_hspark.experts.synthetic import draw_routing
from sglang_hspark.replay.files import text_lines

if TYPE_CHECKING:
    from sglang_hspark.experts.router import Router

PREDICTIONS = {"ipf": "IPF", "independent": "Independent", "uniform": "Uniform"}
Figures = dict[str, Any]


class Text(NamedTuple):
    name: str
    text: str


class Sample(NamedTuple):
    overlaps: Overlaps
    held_out: list[np.ndarray]
    fitted_on: str
    checked_on: str


def run(args: Namespace) -> None:
    _check_options(args)
    files = [] if args.overlaps else [args.text, *filter(None, [args.check])]
    texts = [_read(path, args.max_tokens) for path in files]

    from transformers.utils.logging import disable_progress_bar  # once the input is known good

    from sglang_hspark.experts.router import Router

    disable_progress_bar()
    router = Router(args.model)
    share = router.expert_share() if args.expert_share is None else args.expert_share
    try:
        sample = (
            _measure(router, texts, args.max_tokens) if texts else _rejection_sample(router, args)
        )
    except ValueError as error:
        raise InputError(str(error)) from error
    figures = {
        "model": args.model,
        "routing": "measured" if texts else "synthetic",
        "fitted_on": sample.fitted_on,
        "checked_on": sample.checked_on,
    } | report(sample.overlaps, sample.held_out, Speculation(args.chain, args.acceptance, share))
    if args.json:
        print(json.dumps(figures))
    else:
        _print_tables(figures)
    if args.plot:
        _plot(figures, args.plot)


def _check_options(args: Namespace) -> None:
    if args.overlaps and args.check:
        raise InputError("--check needs the model's weights, which --overlaps does without")
    if args.apart is not None and not args.overlaps:
        raise InputError("--apart goes with --overlaps")
    if args.plot:
        check_picture(args.plot, *filter(None, [args.text, args.check]))


def _read(path: Path | None, tokens: int) -> Text:
    if path is None:
        return Text("the default text", default_text())
    if not (text := start_of(text_lines(path), tokens)):
        raise InputError(f"{path} is empty")
    return Text(str(path), text)


def _measure(router: "Router", texts: list[Text], tokens: int) -> Sample:
    """Fits on the first text and holds out the second, or every other passage of a lone one."""
    router.check_measurable()
    tokenizer, alone = tokenizer_of(router.name, "measuring needs it"), len(texts) == 1
    cut = [passages_of(text, name, tokenizer, tokens, 2 if alone else 1) for name, text in texts]
    first, second = (cut[0][::2], cut[0][1::2]) if alone else cut
    with progress_bar() as bar:
        routed = router.route(first + second, opening_of(tokenizer))
        routing = list(bar.track(routed, len(first + second), description="Routing"))
    return Sample(
        Overlaps.measure(routing[: len(first)], router.experts),
        routing[len(first) :],
        f"{sum(map(len, first)):,} tokens of {texts[0].name}",
        f"{sum(map(len, second)):,} {'other ' * alone}tokens of {texts[-1].name}",
    )


def _rejection_sample(router: "Router", args: Namespace) -> Sample:
    overlaps = Overlaps.given(router.experts, router.top_k, args.overlaps, args.apart)
    routing = draw_routing(overlaps, args.max_tokens, np.random.default_rng(0))
    drawn = f"{args.max_tokens:,} tokens of synthetic routing drawn from them"
    return Sample(overlaps, [routing], "the given overlaps", drawn)


def _title(figures: Figures) -> str:
    return (
        "{model}: {experts} experts, top-{top_k}\nFitted on {fitted_on}\nChecked on {checked_on}"
    ).format_map(figures)


def _speedup_title(figures: Figures) -> str:
    return (
        "Predicted speed-up over plain decoding, if only reading weights takes time\n"
        "{chain} draft tokens, accept length {accept_length:.2f}, "
        "{expert_share:.0%} of a one-token step in experts"
    ).format_map(figures)


def _columns(figures: Figures) -> dict[str, str]:
    return {"measured": figures["routing"].capitalize()} | PREDICTIONS


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, justify="right") for heading in headings), box=None)


def _cells(row: Figures, keys: dict[str, str], form: Callable[[float], str]) -> list[str]:
    return [form(row[key]) if key in row else "" for key in keys]


def _print_tables(figures: Figures) -> None:
    lags = range(1, len(figures["overlaps"]) + 1)
    overlaps = _table("Overlap at lag", *map(str, lags), "Apart")
    for name, prefix in (("Fitted", ""), ("Checked", "held_out_")):
        shares = [*figures[prefix + "overlaps"], figures[prefix + "apart"]]
        overlaps.add_row(name, *(f"{share:.3f}" for share in shares))

    columns = _columns(figures)
    unique = _table("Tokens", *columns.values())
    for row in figures["rows"]:
        unique.add_row(str(row["tokens"]), *_cells(row, columns, "{:.2f}".format))
    for row in figures["mean_errors"]:
        unique.add_row(f"Mean error, 2 to {row['up_to']}", *_cells(row, columns, "{:.1%}".format))

    speedups = _table("Batch size", *PREDICTIONS.values())
    for row in figures["speedups"]:
        speedups.add_row(str(row["batch_size"]), *_cells(row, PREDICTIONS, "{:.2f}".format))

    for title, table in (
        (_title(figures), overlaps),
        ("Unique experts a layer", unique),
        (_speedup_title(figures), speedups),
    ):
        console.print(title, style="bold", soft_wrap=True)
        console.print(table, "")


def _plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle(_title(figures), parse_math=False, fontsize="medium")
    unique, speedup = figure.subplots(1, 2)
    styles = {"measured": "ko", "ipf": "C0-", "independent": "C1--", "uniform": "C2:"}
    for panel, rows, across, lines in (
        (unique, figures["rows"], "tokens", _columns(figures)),
        (speedup, figures["speedups"], "batch_size", PREDICTIONS),
    ):
        places = [row[across] for row in rows]
        for key, label in lines.items():
            panel.plot(places, [row[key] for row in rows], styles[key], label=label)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_ylim(bottom=0)
        panel.legend()
    unique.set(xlabel="Tokens in one chain", ylabel="Unique experts a layer")
    speedup.set(xlabel="Batch size", ylabel="Speed-up")
    speedup.set_title(_speedup_title(figures), fontsize="small")
    figure.savefig(path)
