"""The things that are compared: each is a name, and the flags of a server or its address."""

import re
import shlex
from typing import NamedTuple
from urllib.parse import urlsplit

from sglang_hspark.errors import InputError
from sglang_hspark.options import ALGORITHM, PEER, POLICY

CHOOSES = "--speculative-algorithm"
PLAIN, STOCK, DSPARK = "plain", "stock", "dspark"
BASES = {
    PLAIN: [],
    "ngram": [CHOOSES, "NGRAM"],
    STOCK: [CHOOSES, PEER],
    DSPARK: [CHOOSES, "DSPARK"],
    "paper": [CHOOSES, ALGORITHM, POLICY.option, "paper"],
    "hspark": [CHOOSES, ALGORITHM],
}
# Who takes a shared flag, by its first prefix here. Any other flag goes to all.
TAKERS = {
    "--speculative-hspark-": ("paper", "hspark"),
    "--speculative-ngram-": ("ngram",),
    "--speculative-": (STOCK, DSPARK, "paper", "hspark"),
}
# The first is for NGRAM, unless it comes with the second, as in a command line for EAGLE.
DRAFT_TOKENS, STEPS = "--speculative-num-draft-tokens", "--speculative-num-steps"


class Column(NamedTuple):
    name: str
    flags: list[str] | None = None
    url: str | None = None
    by_default: bool = False  # rather than by --columns


def launched(text: str, shared: list[str]) -> Column:
    """From `[NAME=]BASE [FLAGS]`. Its own flags come last, and so win."""
    match = re.fullmatch(rf"(?:(.+?)=)??\s*({'|'.join(BASES)})(\s.*)?", text.strip(), re.I | re.S)
    if not match:
        raise InputError(
            f"the column {text!r} is not [NAME=]BASE [FLAGS]; BASE is {', '.join(BASES)}"
        )
    name, base, own = match[1] or text, match[2].lower(), match[3] or ""
    try:
        flags = shlex.split(own)
    except ValueError as error:
        raise InputError(f"cannot read the flags of the column {text!r} ({error})") from error
    return Column(name.strip(), [*_taken(shared, base), *BASES[base], *flags])


def _taken(shared: list[str], base: str) -> list[str]:
    taken, takes = [], True
    has_steps = any(word.startswith(STEPS) for word in shared)
    takers = TAKERS if has_steps else {DRAFT_TOKENS: ("ngram",), **TAKERS}
    for word in shared:
        if (flag := word.partition("=")[0]) in (CHOOSES, POLICY.option):
            raise InputError(f"{flag} would make columns alike; choose them with --columns")
        if flag.startswith("--"):  # else a value, which follows its flag
            takes = base in next((takers[key] for key in takers if flag.startswith(key)), BASES)
        taken += [word] * takes
    return taken


def running(text: str) -> Column:
    """From `[NAME=]URL`. An OpenAI client's URL ends in /v1, and is as good."""
    name, _, url = text.rpartition("=")
    if not re.match(r"https?://[^/\[\]]|https?://\[[\da-fA-F:]+\]", url):
        raise InputError(f"{url!r} is not a server's address, such as http://127.0.0.1:30000")
    return Column(name or urlsplit(url).netloc, url=url.rstrip("/").removesuffix("/v1"))
