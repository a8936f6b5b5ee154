"""`hspark calibrate`: fits a copied token's prior, reports how well it holds, and saves it."""

import json
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.table import Table

from sglang_hspark.cli.common import check_output, console, progress_bar, tokenizer_of
from sglang_hspark.policy.calibration import VERSION, Calibration
from sglang_hspark.replay.reliability import BINS
from sglang_hspark.replay.requests import read_texts

if TYPE_CHECKING:
    from sglang_hspark.replay.fit import Report


def run(args: Namespace) -> None:
    check_output(args.output, *args.files, *args.check)
    tokenizer = partial(tokenizer_of, args.tokenizer, "check --tokenizer")
    fitted = [text for path in args.files for text in read_texts(path, tokenizer)]
    checked = {path: read_texts(path, tokenizer) for path in args.check}

    import torch  # only once the input is known to be good

    from sglang_hspark.replay.fit import fit, report_on

    torch.set_num_threads(1)  # the operators are too small to share
    tokens = sum(len(text.output_ids) for text in fitted)
    fitted_on = f"{tokens} tokens of {', '.join(path.name for path in args.files)}"
    with progress_bar() as bar, torch.inference_mode():
        ours, paper = (
            fit(fitted, name) for name in bar.track(["hspark", "paper"], description="Fitting")
        )
        calibration = Calibration(VERSION, ours, paper, fitted_on)
        own, *others = (
            report_on(texts, calibration)
            for texts in bar.track([fitted, *checked.values()], description="Checking")
        )
    calibration.save(args.output)

    reports = dict(zip(map(str, checked), others, strict=True))
    if args.json:
        errors = {name: _errors(report) for name, report in reports.items()}
        print(json.dumps(_errors(own) | {"checked": errors}))
    else:
        _print_report(own, reports)
        console.print(f"Wrote {args.output}, fitted on {fitted_on}")


def _errors(report: "Report") -> dict[str, Any]:
    return {"prior_error": report.prior.error, "calibration_error": report.served.error}


def _print_report(own: "Report", checked: dict[str, "Report"]) -> None:
    bins, prior = (
        Table("Estimate", "Copied tokens", "Mean estimate", "Accepted", box=None),
        own.prior,
    )
    for at, tokens in enumerate(prior.tokens):
        if tokens:
            shares = (f"{sums[at] / tokens:.3f}" for sums in (prior.expected, prior.accepted))
            bins.add_row(f"{at / BINS:.1f} to {(at + 1) / BINS:.1f}", f"{tokens:,.0f}", *shares)
    errors = Table("Calibration error on", "Copied tokens", "Prior alone", "As served", box=None)
    errors.columns[0].overflow = "fold"
    for name, report in [("the fitted text", own), *checked.items()]:
        figures = ("no copy" if one.error is None else f"{one.error:.3f}" for one in report)
        errors.add_row(name, f"{report.prior.tokens.sum():,.0f}", *figures)
    console.print(bins, "", errors, "")
