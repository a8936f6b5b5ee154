"""Each module starts its own server, so that only one runs at a time."""

import pytest

from support.live import Reference


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny / "target")


@pytest.fixture(scope="session")
def prompts(reference):
    """For the tiny model: chats, and edits, which hold text that the model goes on to repeat."""
    chats = ["Hi", "Why is the sky blue?", "Name three rivers, and say where each one ends. " * 3]
    texts = [reference.generate(tuple(reference.encode(chat)), 200) for chat in chats]
    return chats + [f"Tidy this up:\n{reference.tokenizer.decode(text)}" for text in texts]
