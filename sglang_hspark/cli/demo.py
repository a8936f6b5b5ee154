"""`hspark demo`: answers from a live server, coloured by each token's source, with their speed."""

import io
import re
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.table import Table
from rich.text import Text
from tokenizers.decoders import DecodeStream

from sglang_hspark.cli.common import check_output, console, hardware, model_flags, served_tokenizer
from sglang_hspark.cli.demo_tasks import Task, own_task, read_source, usual_tasks
from sglang_hspark.errors import InputError, ServerError
from sglang_hspark.options import ALGORITHM, LABELS_KEY, PEER, SOURCES_KEY
from sglang_hspark.server import Server, cause_of, serve

PLAIN = "plain"
# By label. Blue and orange stay apart for colour-blind readers, and show on light and on dark.
STYLES = {"c": "deep_sky_blue2", "d": "dark_orange", "t": "bold"}
LEGEND = Text("   ").join(
    Text(f"■ {meaning}", STYLES[label])
    for label, meaning in zip("cdt", ("copied", "from the drafter", "from the target"), strict=True)
)
PICTURE_WIDTH = 162  # characters


class Answer(NamedTuple):
    ids: list[int]
    text: Text
    seconds: float  # from the request to its last token, so with prefill
    info: dict[str, Any]


Answers = dict[str, dict[str, Answer]]  # by task and algorithm


def run(args: Namespace) -> None:
    _check(args)
    source = args.file and read_source(args.file)
    tokenizer = served_tokenizer(args.model_path, args.server_flags)
    tasks = {"edit": own_task(source, args, tokenizer)} if source else usual_tasks(tokenizer)
    answers: Answers = {name: {} for name in tasks}
    for algorithm in [ALGORITHM, *([PEER, PLAIN] if args.compare else [])]:
        flags = [*model_flags(args.model_path), *args.server_flags]
        flags += [] if algorithm == PLAIN else ["--speculative-algorithm", algorithm]
        console.print(f"Starting a server for {algorithm} decoding, in about a minute...")
        with TemporaryDirectory() as folder, ExitStack() as stack:
            try:
                server = stack.enter_context(serve(flags, Path(folder, "server.log")))
            except ServerError as error:
                if algorithm == ALGORITHM:
                    raise
                console.print(f"Skipped {algorithm}: {cause_of(error)}")
                continue
            if algorithm == PEER:
                algorithm = server.get("/server_info")["speculative_algorithm"]
            for name, task in tasks.items():
                console.rule(f"{algorithm}: {name}")
                console.print(task.title, style="bold")
                console.print(*[LEGEND] * (algorithm == ALGORITHM), end="\n\n")
                answers[name][algorithm] = _stream(server, task, tokenizer)
    console.print(_table(answers))
    if args.picture:
        args.picture.write_text(_picture(tasks, answers, args.model_path), encoding="utf-8")
        console.print(f"Wrote {args.picture}")


def _check(args: Namespace) -> None:
    if bool(args.file) != bool((args.instruction or "").strip()):
        raise InputError("give --file and --instruction together")
    if args.picture:
        check_output(args.picture, *filter(None, [args.file]))
        if args.picture.suffix.lower() != ".svg":
            raise InputError(f"cannot draw {args.picture}: end its name in .svg")


def _stream(server: Server, task: Task, tokenizer: Any) -> Answer:
    sampling = {"temperature": 0, "custom_params": {LABELS_KEY: True}, **task.limits}
    start, ids, text = time.perf_counter(), list[int](), Text()
    decoder = DecodeStream(skip_special_tokens=True)
    for event in server.stream("/generate", input_ids=task.prompt_ids, sampling_params=sampling):
        info, new = event["meta_info"], event["output_ids"]
        new = new[len(new) - (info["completion_tokens"] - len(ids)) :]
        pieces = (decoder.step(tokenizer.backend_tokenizer, token) for token in new)
        shown = Text.assemble(*_styled(pieces, info.get(LABELS_KEY, "")[len(ids) :]))
        console.print(shown, end="", soft_wrap=True)
        ids += new
        text.append(shown)
    seconds = time.perf_counter() - start
    console.line(2)
    return Answer(ids, text, seconds, info)


def _styled(pieces: Iterable[str | None], labels: str) -> Iterator[tuple[str, str]]:
    """A character of several tokens comes with the last. An escape would steer the terminal."""
    for at, piece in enumerate(pieces):
        yield re.sub(r"[\0-\x08\x0b-\x1f]", "", piece or ""), STYLES.get(labels[at : at + 1], "")


def _table(answers: Answers) -> Table:
    table = Table("Task", "Decoding", box=None)
    for heading in ("Tokens/s", "Tokens/step", "Drafter", "Copied", "Target", "Output"):
        table.add_column(heading, justify="right")
    for task, by_algorithm in answers.items():
        for algorithm, (ids, _, seconds, info) in by_algorithm.items():
            sources = info.get(SOURCES_KEY, {}).values() or [""] * len(STYLES)
            agreement = "same" if ids == by_algorithm[ALGORITHM].ids else "differs"
            table.add_row(
                task,
                algorithm,
                f"{len(ids) / seconds:.1f}",
                f"{info.get('spec_accept_length', 1):.2f}",
                *map(str, sources),
                str(len(ids)) if algorithm == ALGORITHM else agreement,
            )
    return table


def _picture(tasks: dict[str, Task], answers: Answers, model: str) -> str:
    """The answers side by side, over the table."""
    sides = Table(box=None, expand=True, padding=(0, 2, 1, 1))
    for task, share in zip(tasks.values(), (2, 1), strict=False):
        sides.add_column(Text(task.title), ratio=share, overflow="fold")
    sides.add_row(*(answers[name][ALGORITHM].text for name in tasks))
    page = Console(record=True, file=io.StringIO(), width=PICTURE_WIDTH)
    caption = Text(f" {model}, measured on {hardware()}", "dim")
    for part in (Text(" ") + LEGEND, "", sides, _table(answers), "", caption):
        page.print(part)
    offline = re.sub(r"@font-face \{\{.*?\}\}\s*", "", CONSOLE_SVG_FORMAT, flags=re.S)
    return page.export_svg(title="hspark demo", code_format=offline, unique_id="demo")
