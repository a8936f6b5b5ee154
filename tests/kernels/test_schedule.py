import ctypes
import random
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hspark_kernels.schedule import Tiling, WorkList, schedule_torch, schedule_triton
from support.kernels import both


def random_batch(rng):
    """Tokens before, and rows now. Some requests have none, as a graph's spare slots do."""
    batch, longest = rng.choice([1, 2, 5, 40, 130]), rng.choice([1, 300, 9000, 200_000])
    count = [rng.choice([0, 1, 8, rng.randint(1, 1 + 200 // batch)]) for _ in range(batch)]
    count[0] += 1
    return torch.tensor([rng.randrange(longest) for _ in count]), torch.tensor(count).int()


@given(st.integers(0, 2**32), st.sampled_from([-1, 100]), st.sampled_from([0, 9]))
@settings(max_examples=15)
def test_items_cover_each_tile_and_chunk_once(seed, window, spare):
    before, count = random_batch(random.Random(seed))
    tiling, max_batch, tier = (
        Tiling(4, 64, 33, window),
        len(count) + spare,
        int(count.sum()) + spare,
    )
    work = WorkList.empty(max_batch, tier, items=33 + max_batch + tier // 16)
    both(schedule_triton, schedule_torch, work, before, count, tiling)
    reach = (before + count).clamp(max=window + 64 if window >= 0 else 10**9).tolist()
    assert torch.stack(work[3:6], dim=1)[work.valid > 0].tolist() == [
        [request, tile, chunk]
        for request, rows in enumerate(count.tolist())
        for tile in range(-(-rows // 16))
        for chunk in range(-(-reach[request] // int(work.chunk)))
    ]
    assert (work.row_parts[-spare - 1 :] == work.request_parts[-1]).all()


@pytest.fixture(scope="module")
def host_planner(tmp_path_factory):
    if not (shutil.which("nvcc") and find_spec("flashinfer")):
        pytest.skip("FlashInfer's planner needs its headers, and nvcc")
    data = Path(find_spec("flashinfer").origin).with_name("data")
    includes = ["include", "cccl/libcudacxx/include", "cccl/cub", "cccl/thrust"]
    library = tmp_path_factory.mktemp("planner") / "plan.so"
    command = ["nvcc", "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-o", library]
    command += [f"-I{data / folder}" for folder in includes]
    subprocess.run([*command, Path(__file__).with_name("flashinfer_plan.cu")], check=True)
    plan = ctypes.CDLL(str(library)).plan
    plan.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_size_t, ctypes.c_void_p]
    plan.restype = ctypes.c_size_t
    return plan


@pytest.mark.slow
def test_the_list_is_flashinfers_own(host_planner, monkeypatch):
    from sglang_hspark.attention import wrapper

    rng, card = random.Random(0), SimpleNamespace()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    for _ in range(500):
        before, count = random_batch(rng)
        tier, max_batch = int(count.sum()), len(count)
        kv, group = rng.choice([1, 2, 8, 32]), rng.choice([1, 3, 4, 8])
        size, window = rng.choice([64, 128, 256]), rng.choice([-1, -1, 511])
        heads = wrapper.Heads(kv * group, kv, size, torch.half, torch.half, window)
        card.multi_processor_count = rng.choice([58, 108, 132, 148])
        sizes = card.multi_processor_count, tier + max_batch - 1, max_batch, *heads[:3], window
        sizes, info = torch.tensor(sizes).int(), torch.zeros(15, dtype=torch.int64)
        kv_length = (before + count) * (count > 0)
        starts = F.pad(torch.stack([count, kv_length, count]).cumsum(1), (1, 0)).int()
        integers = torch.zeros(wrapper.list_bytes(heads, tier, max_batch, None), dtype=torch.uint8)
        pointers = (tensor.data_ptr() for tensor in (sizes, starts[0], starts[1], integers))
        floats = host_planner(*pointers, len(integers), info.data_ptr())
        assert floats <= wrapper.workspace_bytes(heads, tier, max_batch, None)

        info = wrapper.PlanInfo(*info.tolist())
        ours = wrapper.work_list(info, torch.ones_like(integers), torch.ones_like(starts), tier)
        tiling = Tiling(group, info.tile, wrapper.items_at_once(heads, None), window)
        schedule_torch(ours, before, count, tiling)
        wrapper.assert_same_work(ours, wrapper.work_list(info, integers, starts, tier))
