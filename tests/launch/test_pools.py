"""The pools that SGLang would size by our verify width."""

import random
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.distributed.device_communicators.pcie_ipc_ar import PcieIpcCommunicator
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor import pool_configurator
from sglang.srt.runtime_context import get_context
from sglang.srt.utils.common import ceil_align

from hspark_patches.install import install
from sglang_hspark.policy.policy import Shape
from sglang_hspark.worker import reserve

install("integration.pools")
WINDOW, INTERVAL = 128, envs.SGLANG_SWA_EVICTION_INTERVAL.get()


def launched(width, overlap=True, page=1):
    return get_context().override_server_args(
        speculative_algorithm="DSPARK",
        speculative_num_draft_tokens=width,
        disable_overlap_schedule=not overlap,
        chunked_prefill_size=2048,
        page_size=page,
    )


def window_slots_a_request(page=1):
    given = {"page_size": page, "window": WINDOW, "attn_dp_size": 1}
    one, two = (
        pool_configurator.compute_swa_request_cap(max_running_requests=n, **given) for n in (1, 2)
    )
    return two - one


def request(**kv):
    params = SimpleNamespace(max_new_tokens=10**6)
    return SimpleNamespace(origin_input_ids=[0], sampling_params=params, kv=SimpleNamespace(**kv))


def test_the_window_pool_is_small_and_still_lets_chains_be_wide():
    with launched(256):
        slots = window_slots_a_request()
        req = request(kv_allocated_len=0, kv_committed_len=0)
        reserve.set_widths([req], slots - WINDOW - INTERVAL, False, Shape(2, 9, 9, 7, 255, 256))
    assert slots < 1500  # SGLang's own sum is 33,409
    assert req.hspark_width == 256


@pytest.mark.parametrize("overlap", [True, False])
@given(st.sampled_from([8, 16, 100, 256]), st.sampled_from([1, 16, 128]), st.integers(0, 2**32))
def test_no_request_outgrows_its_share_of_the_window_pool(overlap, width, page, seed):
    """The scheduler looks for room before it evicts, by SGLang's own trigger, in whole pages."""
    rng, evicted = random.Random(seed), 0
    req = request(kv_committed_len=1, get_evicted_seqlen=lambda _: evicted)
    req.hspark_width = req.hspark_width_in_flight = width
    req.hspark_furthest = 10**6
    is_due = ScheduleBatch._swa_eviction_trigger(None, WINDOW, INTERVAL)
    with launched(width, overlap, page):
        share = window_slots_a_request(page)
        for _ in range(200):
            assert ceil_align(reserve.reach(req), page) - evicted <= share
            req.seqlen = req.kv.kv_committed_len + 1
            if is_due(req):
                evicted = (req.seqlen - 1 - WINDOW) // page * page
            req.kv.kv_committed_len += rng.choice([width, rng.randint(1, width)])


@pytest.mark.parametrize(("asked", "built"), [(48 * 256, 512), (None, 512), (64, 64)])
def test_the_pcie_workspace_is_not_built_for_every_request_at_full_width(asked, built):
    communicator = MagicMock(disabled=False, _workspace=None, _device="cpu")
    PcieIpcCommunicator.prepare(communicator, hidden=8, max_rows=asked)
    assert communicator._max_rows == built
