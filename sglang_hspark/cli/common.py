"""What the commands that read files share."""

import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from sglang_hspark.errors import InputError

Loaded = TypeVar("Loaded")

PICTURES = (".png", ".svg", ".pdf")

console = Console(highlight=False, markup=False, emoji=False)


def progress_bar() -> Progress:
    """On standard error, and only for a terminal."""
    stderr = Console(stderr=True)
    words = TextColumn("{task.description}", markup=False)  # it may hold a user's
    parts = words, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*parts, console=stderr, transient=True, disable=not stderr.is_terminal)


def load(loader: Callable[[Path], Loaded], path: Path, what: str) -> Loaded:
    try:
        return loader(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the {what} {path} ({error})") from error


def check_output(path: Path, *inputs: Path) -> None:
    """Before the work, not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: give a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")
    if path.resolve() in [given.resolve() for given in inputs]:
        raise InputError(f"cannot write {path}: it is an input")


def check_picture(path: Path, *inputs: Path) -> None:
    check_output(path, *inputs)
    if path.suffix.lower() not in PICTURES:
        raise InputError(f"cannot draw {path}: end its name in {', '.join(PICTURES)}")


@cache
def tokenizer_of(model: str, remedy: str, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            model, trust_remote_code=trust_remote_code, model_max_length=2**31
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the tokenizer of {model} ({cause}); {remedy}") from error


def served_tokenizer(model: str, server_flags: list[str]) -> Any:
    return tokenizer_of(model, "check --model-path", "--trust-remote-code" in server_flags)


def model_flags(model: str) -> list[str]:
    """A CPU serves in float32, where algorithms agree token for token. A later --dtype wins."""
    import torch

    return ["--model-path", model, *([] if torch.cuda.is_available() else ["--dtype", "float32"])]


def hardware() -> str:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    threads = torch.get_num_threads()  # as a server's, which has our environment
    return f"{threads} {platform.machine()} CPU thread{'s' * (threads > 1)}"
