import pytest


@pytest.fixture(autouse=True)
def twins(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
