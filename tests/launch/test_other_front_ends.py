"""Requests that come by gRPC, or to another algorithm's server in a process that has our hooks."""

import asyncio
from types import SimpleNamespace

import pytest
from fastapi import Request

from hspark_patches.integration.prediction import _serve
from hspark_patches.integration.requests import _check_in_scheduler


@pytest.mark.parametrize(
    ("algorithm", "raw"),
    [("HYBRID_SPARK", SimpleNamespace(headers={})), ("DSPARK", Request({"type": "http"}))],
)
def test_an_openai_call_passes_through(algorithm, raw):
    async def original(*args):
        return "served"

    manager = SimpleNamespace(server_args=SimpleNamespace(speculative_algorithm=algorithm))
    endpoint, request = (
        SimpleNamespace(tokenizer_manager=manager),
        SimpleNamespace(custom_params={}),
    )
    assert asyncio.run(_serve(original, endpoint, request, raw)) == "served"


@pytest.mark.parametrize(
    "custom", [{"prediction": "text"}, {"prediction": [2**70]}, {"hspark_copy": 3}]
)
def test_the_scheduler_turns_away_options_that_nobody_checked(custom):
    req = SimpleNamespace(sampling_params=SimpleNamespace(custom_params=custom))
    assert next(iter(custom)) in _check_in_scheduler(None, None, req)
    req.sampling_params.custom_params = None
    assert _check_in_scheduler(None, None, req) is None
