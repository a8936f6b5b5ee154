"""The branches that only a GPU takes, run here against the real signatures of what they call."""

import ast
import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import create_autospec

import flashinfer
import pytest
import torch
from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv_index_translator import KVIndexTranslator
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_hspark.attention import wrapper
from sglang_hspark.attention.backend import RaggedFlashInferBackend
from sglang_hspark.errors import LaunchError
from sglang_hspark.stages import sampling
from sglang_hspark.target.runners import ChainRunner, TierRunner


@pytest.mark.parametrize("ours", [RaggedFlashInferBackend, ChainRunner, TierRunner])
def test_an_override_takes_what_sglang_passes(ours):
    own = {"__init__", "attentions", "check_plans", "_writes_in_window", "_use", "_schedule"}
    for name, method in inspect.getmembers(ours, inspect.isfunction):
        if name in vars(ours) and name not in own:
            stock = inspect.signature(getattr(ours.__base__, name)).parameters
            required = [p for p in stock.values() if p.default is p.empty]
            inspect.signature(method).bind(*required, **dict.fromkeys([*stock][len(required) :], 0))


def test_a_hook_takes_what_its_target_does():
    for target, _, hook in import_module("hspark_patches.integration.logits").HOOKS:
        stock = inspect.signature(inspect.unwrap(resolve_name(f"sglang.{target}"))).parameters
        required = [p for p in stock.values() if p.default is p.empty]
        inspect.signature(hook).bind(None, *required, **dict.fromkeys([*stock][len(required) :], 0))


@pytest.mark.parametrize(
    ("head", "pieces"), [(None, [1024, 476]), (SimpleNamespace(apply_lora=None), [1500])]
)
def test_a_head_with_an_adapter_is_given_all_the_rows_at_once(head, pieces):
    hidden, seen = torch.rand(1500, 2), []
    metadata = SimpleNamespace(
        forward_mode=ForwardMode.TARGET_VERIFY, next_token_logits_buffer=torch.zeros_like(hidden)
    )
    run = import_module("hspark_patches.integration.logits")._some_rows_at_a_time
    logits = run(
        lambda _, rows, *rest: seen.append(len(rows)) or rows, None, hidden, head, metadata
    )
    assert (seen, logits.equal(hidden)) == (pieces, True)


@pytest.fixture
def build(monkeypatch):
    stock = create_autospec(flashinfer.BatchPrefillWithPagedKVCacheWrapper)
    at = range(0, 9 * 256, 256)
    stock.return_value._plan_info = (33, 9, at[0], 64, *at[1:7], 0, 0, at[7], 1, 1)
    monkeypatch.setattr(flashinfer, "BatchPrefillWithPagedKVCacheWrapper", stock)
    card = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    spec = SimpleNamespace(speculative_num_draft_tokens=8)
    monkeypatch.setattr("sglang_hspark.attention.backend.get_spec", lambda: spec)

    def set_up(self, runner, **kwargs):
        self.prefills_window = runner.sliding_window_size
        sizes = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 64, "data_type": torch.half}
        self.indices_updater_prefill = SimpleNamespace(**sizes)
        self.req_to_token_pool = SimpleNamespace(req_to_token=torch.zeros(3, 99).int())
        self.workspace_buffer, self.use_sliding_window_kv_pool = torch.zeros(16).byte(), True
        self._swa_kv_pool = SimpleNamespace(full_to_swa_index_mapping=torch.arange(9))
        self.kv_index_translator = create_autospec(KVIndexTranslator, instance=True)
        self.kv_index_translator.write_ids.return_value = torch.arange(8)

    checked = create_autospec(FlashInferAttnBackend.__init__, side_effect=set_up)
    monkeypatch.setattr(FlashInferAttnBackend, "__init__", checked)

    def build(window=17, **second):
        """For a model of two layers, the first of which has a window."""
        runner = SimpleNamespace(init_new_workspace=False, dtype=torch.half, is_draft_worker=True)
        layer = {"num_heads": 8, "head_dim": 64, "scaling": 1.0, "num_kv_heads": 2, "layer_id": 0}
        layers = RadixAttention(**layer, sliding_window_size=16), RadixAttention(**layer | second)
        runner.model, runner.sliding_window_size = torch.nn.Sequential(*layers), window
        return RaggedFlashInferBackend(runner)

    return build


@pytest.mark.parametrize(
    ("trait", "words"),
    [
        ({"sliding_window_size": 32}, "several sizes"),
        ({"logit_cap": 30.0}, "soft-capped"),
        ({"num_heads": 16}, "shapes of heads"),
        ({"num_kv_heads": 1}, "shapes of heads"),
    ],
)
def test_a_layer_that_the_plan_would_not_fit_is_refused(build, trait, words):
    with pytest.raises(LaunchError, match=words):
        build(**trait)


@pytest.mark.parametrize("declared", [None, 16, 17])
def test_every_plan_has_the_layers_window_whatever_the_model_declares(build, declared):
    backend = build(window=declared)
    assert (backend.prefills_window, [heads.window for heads in backend.heads]) == (16, [16, -1])


def test_a_prefill_keeps_the_sliding_window(build):
    """SGLang gives the window to FlashInfer's plan only on the paged path."""
    assert build().use_paged
    assert "not self.use_paged" in inspect.getsource(FlashInferAttnBackend.init_forward_metadata)


@pytest.mark.parametrize("captured", [True, False])
@pytest.mark.parametrize("lengths", [None, [5, 2]])
def test_a_verify_pass_is_scheduled_for_each_kind_of_layer(build, captured, lengths):
    backend = build()
    layout = lengths and SimpleNamespace(verify_lens=torch.tensor(lengths).int())
    batch = SimpleNamespace(
        forward_mode=ForwardMode.TARGET_VERIFY,
        batch_size=2,
        input_ids=torch.zeros(8),
        seq_lens=torch.tensor([30, 40]),
        req_pool_indices=torch.tensor([1, 2]),
        spec_info=SimpleNamespace(ragged_verify_layout=layout),
        kv_loc_plan=None,
    )
    if captured:
        backend.init_cuda_graph_state(2, 16)
        backend.init_forward_metadata_out_graph(batch, in_capture=True)
        backend.init_forward_metadata_in_graph(batch)
    else:
        backend.init_forward_metadata(batch)
    windowed, whole = (c.kwargs for c in backend.kv_index_translator.pack_read_stream.mock_calls)
    assert whole["seq_lens"].tolist() == ([35, 42] if lengths else [34, 44])
    assert (windowed["token_mapping"] is None, whole["token_mapping"] is None) == (False, True)
    assert backend.forward_metadata.swa_out_cache_loc.tolist() == list(range(8))
    plans = backend.forward_metadata.prefill_wrappers[0].plan.mock_calls
    assert [plan.kwargs["window_left"] for plan in plans] == [16, 16, -1, -1]


def test_the_plans_fields_are_in_flashinfers_order():
    header = Path(flashinfer.__file__).with_name("data") / "include/flashinfer/attention"
    text = (header / "scheduler.cuh").read_text().partition("struct PrefillPlanInfo {")[2]
    fields = text.partition("return {")[2].partition("}")[0].replace(",", " ").split()
    assert dict(zip(wrapper.PlanInfo._fields, fields, strict=True)).items() >= {
        ("items", "padded_batch_size"),
        ("tier_at", "total_num_rows_offset"),
        ("tile", "cta_tile_q"),
        ("request_at", "request_indices_offset"),
        ("query_tile_at", "qo_tile_indices_offset"),
        ("kv_chunk_at", "kv_tile_indices_offset"),
        ("row_parts_at", "merge_indptr_offset"),
        ("request_parts_at", "o_indptr_offset"),
        ("chunk_at", "kv_chunk_size_ptr_offset"),
        ("valid_at", "block_valid_mask_offset"),
    }


@pytest.mark.parametrize("mode", [sampling.Mode.TOP_K_P, sampling.Mode.MIN_P])
def test_the_flashinfer_filters_get_what_they_take(monkeypatch, mode):
    """SGLang's kernel package does not import without a GPU, so its source gives the names."""
    source = Path(find_spec("sgl_kernel").origin).with_name("sampling.py").read_text()
    defined = {n.name: n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef)}
    probs, own = torch.tensor([[0.5, 0.4, 0.1]]), sampling.SamplingParams(*torch.rand(4, 1))
    for name, dropped in [("top_k", 0), ("top_p", 2)]:
        names = [arg.arg for arg in defined[f"{name}_renorm_probs"].args.args]

        def renormalise(*args, name=name, names=names, dropped=dropped):
            given = dict(zip(names, args, strict=True))
            assert given[name] is getattr(own, name)
            return given["probs"] * (torch.arange(3) != dropped)

        monkeypatch.setattr(sampling.sampler, f"{name}_renorm_prob", renormalise, raising=False)
    kernel = SimpleNamespace(sampling_backend="flashinfer")
    monkeypatch.setattr(sampling, "get_exec", lambda: SimpleNamespace(kernel=kernel))
    own.min_p.zero_()
    assert sampling.support(probs, own, mode).tolist() == [[False, True, False]]
