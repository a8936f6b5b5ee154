"""Three layers, each needing none of the next: torch and Triton; FlashInfer; SGLang."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: tests that run in the same process")
