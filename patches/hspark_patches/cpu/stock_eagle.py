"""Lets SGLang's own EAGLE workers run on the CPU platform, as the peers of ours: eagerly, and with
a chain in place of a tree. Each stand-in goes when its caller asks the platform."""

from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch
from torch import Tensor

from hspark_patches.cpu.attention import CpuAttention
from sglang_hspark.hooks import Hook


def _backend_for_each_step(factory: Any) -> Any:
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps - 1
    backends = [CpuAttention(runner) for _ in range(steps)]

    def init_forward_metadata(batch: Any) -> None:
        own = copy(batch)
        for step, backend in enumerate(backends, start=1):
            own.seq_lens = batch.seq_lens + step
            backend.init_forward_metadata(own)

    return SimpleNamespace(
        attn_backends=backends,
        init_forward_metadata=init_forward_metadata,
        needs_cpu_seq_lens=False,
    )


def _draft_slots(
    rows: Tensor, table: Tensor, start: Tensor, out: Tensor, _: int, count: int, **unused: Any
) -> None:
    out.copy_(table[rows[:, None], start[:, None] + torch.arange(count)].flatten())


def _build_chain(*args: Any) -> None:
    _, _, start, _, positions, rows, children, _, _, _, width, _ = args
    positions.copy_((start[:, None] + torch.arange(width)).flatten())
    rows.copy_(torch.arange(rows.numel()).view_as(rows))
    children[:, :-1] = torch.arange(1, width)


def _verify_chain(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    candidates: Tensor,
    target_predict: Tensor,
    **own: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    right = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    rows = own["retrieve_index"].where(torch.arange(candidates.shape[1]) <= right[:, None], -1)
    return predicts.copy_(target_predict.flatten()), accept_index.copy_(rows), right.int()


def _sample(
    original: Callable[..., Any], verify: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    """The greedy test is exact for a sampled request too, once the target's tokens are sampled."""
    accepted, info = original(verify, batch, output, *args, **kwargs), batch.sampling_info
    if info.is_all_greedy:
        return accepted
    fields = info.temperatures, info.top_ks, info.top_ps, info.min_ps
    heat, *filters = (field.repeat_interleave(verify.draft_token_num, 0) for field in fields)
    chances = (output.next_token_logits / heat).softmax(-1)
    tokens = top_k_top_p_min_p_sampling_from_probs_torch(chances, *filters, True, None, None)
    predicts, rows, right = _verify_chain(
        predicts=accepted[0],
        accept_index=accepted[2],
        candidates=verify.draft_token.view_as(accepted[2]),
        target_predict=tokens.view_as(accepted[2]),
        retrieve_index=verify.retrieve_index,
    )
    return predicts, right + 1, rows


def _bonus_tokens(tokens: Tensor, lengths: Tensor, out: Tensor, *sizes: int) -> None:
    out.copy_(tokens.gather(1, lengths[:, None].long() - 1)[:, 0])


def _gather(rows: Tensor, *buffers: Tensor | None) -> list[Tensor | None]:
    return [buffer if buffer is None else buffer[rows] for buffer in buffers]


def _rotate(
    tokens: Tensor, start: Tensor, count: Tensor, incoming: Tensor, last: Tensor | None = None
) -> None:
    tokens[:-1] = tokens[1:].clone()
    tokens[start + count - 1 if last is None else last] = incoming.flatten().to(tokens.dtype)


_FACTORY, _OPS = "srt.speculative.draft_utils.DraftBackendFactory", "kernels.ops.speculative"
HOOKS = [
    Hook(f"{_FACTORY}.create_decode_backend", "replace", _backend_for_each_step),
    Hook(f"{_FACTORY}.create_draft_extend_backend", "replace", lambda _: None),
    Hook("srt.speculative.eagle_utils._verify_uses_greedy", "replace", lambda **_: True),
    Hook("srt.speculative.eagle_utils.eagle_sample", "around", _sample),
    Hook(f"{_OPS}.cache_locs.assign_draft_cache_locs_contiguous_func", "replace", _draft_slots),
    Hook(f"{_OPS}.spec_tree.build_tree_kernel_efficient_func", "replace", _build_chain),
    Hook(f"{_OPS}.spec_tree.verify_tree_greedy_func", "replace", _verify_chain),
    Hook(f"{_OPS}.eagle.fill_bonus_tokens_func", "replace", _bonus_tokens),
    Hook(f"{_OPS}.gather_spec_extras.gather_spec_extras", "replace", _gather),
    Hook(f"{_OPS}.multi_layer_eagle.rotate_input_ids", "replace", _rotate),
]
