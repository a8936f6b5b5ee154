"""Weight updates, memory release, flushes and pauses: as in plain decoding, and the drafter still
drafts afterwards."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file
from sglang.srt.utils import init_custom_process_group

from support.live import CHEAP_ROWS, FEW_GRAPHS, GRAPHS_A_STEP, Reference, live_tiny
from support.updates import from_disk, send_tensors, updating

pytestmark = pytest.mark.slow
TOKENS = 60
CHANGED = "model.layers.0.mlp.down_proj.weight"  # the drafter has a tensor of this name too


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with live_tiny(folder, tiny, *FEW_GRAPHS, curve=CHEAP_ROWS, graphs=True) as server:
        yield server


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """The folder of the target after some training."""
    shutil.copytree(tiny / "target", folder := tmp_path_factory.mktemp("trained") / "target")
    weights = load_file(folder / "model.safetensors")
    weights[CHANGED] = weights[CHANGED].flip(0) * 3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def post(server, path, **body):
    return server.server.post(path, **body)


def drafted(server, reference, prompts):
    """Checks the output, and returns what came of the drafter's blocks for a chat."""
    with server.steps() as steps:
        server.assert_exact(reference, prompts, TOKENS)
    assert {step["graphs"] for step in steps} == {GRAPHS_A_STEP}
    sampling = {"custom_params": {"hspark_copy": False}}
    reply = server.generate(reference.encode(prompts[1]), 200, **sampling)
    return reply["meta_info"]["hspark_sources"]["dspark"]


def drafters_weights(server):
    reply = post(server, "/weights_checker", action="checksum", selector="draft").json()
    return reply["ranks"][0]["checksums"]


def with_new_graphs(server, folder):
    from_disk(server, folder, recapture_cuda_graph=True)


def from_tensors(server, folder):
    send_tensors(server, load_file(folder / "model.safetensors"))


def from_a_trainer(server, folder):
    weight = load_file(folder / "model.safetensors")[CHANGED]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    group = {"world_size": 2, "group_name": f"trainer{port}", "backend": "gloo"}
    where = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
    what = {"names": [CHANGED], "dtypes": ["float32"], "shapes": [list(weight.shape)]}
    with ThreadPoolExecutor(1) as thread:
        joined = thread.submit(post, server, "/init_weights_update_group", **group, **where)
        ranks = init_custom_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=0, **group)
        joined.result()
        sent = thread.submit(lambda: ranks.broadcast(weight, 0).wait())
        with updating(server):
            post(server, "/update_weights_from_distributed", group_name=group["group_name"], **what)
        sent.result()
    post(server, "/destroy_weights_update_group", group_name=group["group_name"])


@pytest.mark.parametrize("update", [from_disk, from_tensors, from_a_trainer, with_new_graphs])
def test_an_update_reaches_the_target_alone(server, tiny, trained, reference, prompts, update):
    before, new = drafters_weights(server), Reference(trained)
    ids = tuple(reference.encode(prompts[1]))
    assert new.generate(ids, TOKENS) != reference.generate(ids, TOKENS)
    update(server, trained)
    assert drafted(server, new, prompts) > 20
    from_disk(server, tiny / "target")
    assert drafted(server, reference, prompts) > 50
    assert drafters_weights(server) == before


def test_the_drafter_can_be_updated_a_tensor_at_a_time(server, tiny, reference, prompts):
    weights = load_file(tiny / "drafter" / "model.safetensors")
    name, usual = "markov_head.markov_w1.weight", drafted(server, reference, prompts)
    send_tensors(server, {name: weights[name].roll(1, 0)}, selector="draft")
    assert drafted(server, reference, prompts) < usual / 2
    send_tensors(server, {name: weights[name]}, selector="draft")
    assert drafted(server, reference, prompts) == usual


def test_memory_is_released_and_resumed(server, tiny, reference, prompts):
    post(server, "/release_memory_occupation", tags=None)
    post(server, "/resume_memory_occupation", tags=None)
    from_disk(server, tiny / "target")
    assert drafted(server, reference, prompts) > 50


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_running_requests_outlast_a_pause_and_an_update(server, tiny, reference, prompts, mode):
    ids = [reference.encode(prompt) for prompt in prompts[:3]]
    post(server, "/slow_down", forward_sleep_time=0.05)
    with ThreadPoolExecutor(1) as thread, server.steps():
        replies = thread.submit(server.generate, ids, 200)
        while not (server.folder / "steps.jsonl").read_text():
            assert not replies.done(), replies.result()
            time.sleep(0.01)
        post(server, "/pause_generation", mode=mode)
        assert not replies.done()
        from_disk(server, tiny / "target", flush_cache=mode == "retract", recapture_cuda_graph=True)
        post(server, "/slow_down", forward_sleep_time=None)
        post(server, "/continue_generation", torch_empty_cache=False)
        outputs = [reply["output_ids"] for reply in replies.result()]
    assert outputs == [reference.generate(tuple(own), 200) for own in ids]
    post(server, "/flush_cache")
    assert drafted(server, reference, prompts) > 50
