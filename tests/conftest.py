import os

import pytest
from hypothesis import Phase, settings

# Side by side, each test process and its servers keep to one core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

# Triton chooses between compiling and interpreting when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The examples are seeds, which shrinking would take minutes over and not simplify.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No server that a test starts reads or writes the user's learned curves."""
    os.environ["HSPARK_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with `target` and `drafter`."""
    from support.tiny import build

    folder = tmp_path_factory.mktemp("tiny")
    build(folder, head_size=128 if torch.cuda.is_available() else 16)  # FlashInfer has no 16
    return folder


@pytest.fixture(scope="session")
def reference(tiny):
    from support.live import Reference

    return Reference(tiny / "target")


@pytest.fixture(scope="session")
def prompts(reference):
    """For the tiny model: chats, and edits, which hold text that the model goes on to repeat."""
    chats = ["Hi", "Why is the sky blue?", "Name three rivers, and say where each one ends. " * 3]
    texts = [reference.generate(tuple(reference.encode(chat)), 200) for chat in chats]
    return chats + [f"Tidy this up:\n{reference.tokenizer.decode(text)}" for text in texts]
