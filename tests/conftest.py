import os

import pytest
import torch
from hypothesis import settings

# Triton chooses between compiling and interpreting when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with `target` and `drafter`."""
    from support.tiny import build

    folder = tmp_path_factory.mktemp("tiny")
    build(folder)
    return folder
