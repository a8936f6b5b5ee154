"""Results as tables and as a picture."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from sglang_hspark.bench.results import Cell, Results

FIGURES = ("Tokens/s", "Spread", "Speed-up", "TTFT ms", "TPOT ms", "Accept length")
FAULTS_SHOWN = 5


def markdown(results: Results) -> str:
    """As easily read in a terminal as pasted."""
    groups = results.by_workload().items()
    tables = [part for name, cells in groups for part in (f"{name}:", _table(cells))]
    return plain_text(_title(results), "", *tables, *_notes(results))


def plain_text(*parts: str | Table) -> str:
    """Each starts on a new line. Nothing is cut to fit a width."""
    console = Console(width=10_000, markup=False, emoji=False, color_system=None)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return "\n".join(line.rstrip() for line in capture.get().splitlines()).rstrip()


def _title(results: Results) -> str:
    sampling = f"at temperature {results.temperature:g}" if results.temperature else "greedy"
    how = "measured side by side" if results.side_by_side else "measured"
    return f"{results.model}, {sampling}, {how} on {results.hardware}"


def _table(cells: list[Cell]) -> Table:
    table = Table("At once", "Requests", "Decoding", *FIGURES, "Outputs", box=box.MARKDOWN)
    for column in table.columns:
        column.justify = "left" if column.header in ("Decoding", "Outputs") else "right"
    first: dict[int, float] = {}
    for cell in cells:
        speed = cell.tokens_per_second
        table.add_row(
            str(cell.concurrency),
            str(cell.requests),
            cell.column.replace("|", r"\|"),
            _number(speed),
            f"{_number(cell.slowest)} to {_number(cell.fastest)}" if len(cell.runs) > 1 else "",
            f"{speed / first.setdefault(cell.concurrency, speed):.2f}",
            _number(cell.ttft_ms),
            _number(cell.tpot_ms),
            f"{cell.accept_length:.2f}",
            _outputs(cell),
        )
    return table


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _outputs(cell: Cell) -> str:
    found = [one for run in cell.runs for one in run.differences]
    if not found:
        return cell.outputs
    gaps = [one.logprob_gap for one in found if one.logprob_gap is not None]
    widest = f", gap up to {max(gaps):.3g}" if gaps else ""
    return f"{cell.outputs}: {len(found)} of {cell.requests * len(cell.runs)}{widest}"


def _notes(results: Results) -> Iterator[str]:
    for verb, reasons in (("Skipped", results.skipped), ("Stopped", results.failed)):
        yield from (f"- {verb} {column}: {reason}" for column, reason in reasons.items())
    faults = {
        f"- {cell.column} differs on {one.request}, at output token {one.position}: "
        + (
            "one answer ends there"
            if one.logprob_gap is None
            else f"id {one.got} for {one.expected}, a logprob gap of {one.logprob_gap:.3g}"
        ): None
        for cell in results.cells
        for run in cell.runs
        for one in run.differences
        if not one.near_tie
    }
    yield from list(faults)[:FAULTS_SHOWN]
    for name, cells in results.by_workload().items():
        if max(cell.requests for cell in cells) > results.workloads[name]:
            yield (
                f"- {name} is repeated to fill a run, as it has {results.workloads[name]}. "
                "That favours NGRAM, which copies from one request to another."
            )
    if not results.complete:
        yield "- The benchmark ended early. These are the runs that had finished."


def plot(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = results.by_workload()
    columns = [name for name in results.servers if any(one.column == name for one in results.cells)]
    width = 1 / (len(columns) + 1)
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, 0.5 + 3 * len(groups)), layout="constrained")
        figure.suptitle(_title(results), fontsize="medium", wrap=True)
        panels = figure.subplots(len(groups), squeeze=False)[:, 0]
        for panel, (name, cells) in zip(panels, groups.items(), strict=True):
            levels, drawn = sorted({cell.concurrency for cell in cells}), {}
            for cell in cells:
                at, speed = columns.index(cell.column), cell.tokens_per_second
                place = levels.index(cell.concurrency) + (at + 1) * width - 0.5
                spread = [[speed - cell.slowest], [cell.fastest - speed]]
                drawn[cell.column] = panel.bar(place, speed, width, yerr=spread, color=f"C{at}")
            panel.set_xticks(range(len(levels)), list(map(str, levels)))
            panel.set(title=name, xlabel="Requests at once", ylabel="Output tokens per second")
            panel.legend(drawn.values(), drawn, loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(path, dpi=150)
