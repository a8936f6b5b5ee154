"""The text that routing is measured on, and its passages."""

from collections.abc import Iterable
from importlib import import_module
from inspect import getsource
from pydoc_data.topics import topics
from typing import Any

from sglang_hspark.errors import InputError
from sglang_hspark.experts.overlaps import MOST_TOKENS

PASSAGE = 512  # tokens
LONGEST_TOKEN = 32  # characters, on average; bounds what is read of a large file
EXTRACT = 2000  # characters: about a passage
MODULES = "argparse calendar configparser difflib fractions gzip inspect pickle shutil tarfile"


def default_text() -> str:
    """Prose from Python's reference manual and code from its library, two extracts by turns."""
    manual = sorted(set(topics.values()), key=lambda topic: (-len(topic), topic))
    extracts = []
    for topic, module in zip(manual, MODULES.split(), strict=False):
        for whole in (topic, getsource(import_module(module))):
            extracts += [whole[len(whole) * third // 3 :][:EXTRACT] for third in (1, 2)]
    return "\n\n".join(extracts)


def start_of(lines: Iterable[str], tokens: int) -> str:
    """Enough of a text to give so many tokens."""
    kept, room = [], tokens * LONGEST_TOKEN
    for line in lines:
        kept.append(line[:room])
        if (room := room - len(line)) <= 0:
            break
    return "".join(kept).strip()


def passages_of(text: str, name: str, tokenizer: Any, tokens: int, least: int) -> list[list[int]]:
    """The text's first `tokens` in even passages, `least` or more, that each hold any chain."""
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)[:tokens]
    if not ids:  # what Transformers makes of a folder that has no tokenizer
        raise InputError(f"the tokenizer of {tokenizer.name_or_path} is missing or empty")
    if len(ids) < least * MOST_TOKENS:
        raise InputError(
            f"{name} is too short: it has {len(ids)} tokens, and {least * MOST_TOKENS} are needed"
        )
    count = max(least, -(-len(ids) // PASSAGE))
    return [ids[len(ids) * at // count : len(ids) * (at + 1) // count] for at in range(count)]


def opening_of(tokenizer: Any) -> list[int]:
    """The token that starts every sequence, if the model has one."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
