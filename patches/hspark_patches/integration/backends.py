"""Chooses the attention backends of the target and of the drafter, or refuses with a remedy.

SGLang picks a backend for steps of one length, and several of its picks cannot verify packed
chains. So we name one that can, if there is one, before it does. `attention.choice` says which
backends are right for the model on this card. SGLang has rules of its own for each model, so each
candidate, and each remedy that we suggest, is first tried on a copy of the arguments. This goes
when every backend verifies chains of uneven length. `resolve` calls it.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from sglang.srt.arg_groups import attention_hook, model_hook
from sglang.srt.arg_groups.overrides import (
    attention_backends_of,
    declare_resolution,
    model_config_of,
    resolving_view,
)
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_platform

from sglang_hspark.attention import choice
from sglang_hspark.attention.choice import ANOTHER_ALGORITHM, Attention
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import ALGORITHM, options_of
from sglang_hspark.policy.tiers import EVEN_WIDTH

logger = logging.getLogger(__name__)

Changes = dict[str, Any]  # values for fields of ServerArgs
Adjust = Callable[[Any], None]  # SGLang's `handle_model_specific_adjustments`
Question = Callable[[str, Attention], str | None]  # one of `choice`'s

_REJECTED = "is one that SGLang does not use for this model with these flags"


def choose_for_target(server_args: Any, adjust: Adjust) -> None:
    """Keeps the backend that was named, or declares the best. Notes the others that would do."""
    cfg, trial = resolving_view(server_args), _Trial(server_args, adjust)
    named = getattr(cfg, trial.field)
    working, options = trial.working({}), options_of(server_args)
    if not working or (named and named not in working):
        raise trial.refusal(named)
    backend = named or working[0]
    if obstacle := trial.obstacle(backend, {}, choice.ragged_obstacle):
        options = options._replace(why_even=options.why_even or f"{backend} {obstacle}")
    declare_resolution(server_args, ALGORITHM, **trial.naming(backend))
    others = tuple(other for other in working if other != backend)
    server_args._hspark_options = options._replace(other_backends=others)
    if (chunk := _chunk(model := model_config_of(server_args))) and model.context_len <= chunk:
        # The pool of the chunked layers would save nothing, and verify graphs cannot address it.
        declare_resolution(server_args, ALGORITHM, disable_hybrid_swa_memory=True)


def choose_for_tiers(server_args: Any, model: Any) -> None:
    """For a drafter that runs over the target's rows. `model` is its ModelConfig. A backend that
    was named for stock EAGLE may not take uneven ones, and then gives way."""
    cfg = resolving_view(server_args)
    attention = _of_model(server_args, model)._replace(
        page_size=cfg.page_size, kv_dtype=_draft_kv_dtype(cfg)
    )
    working = [b for b in choice.RAGGED_BACKENDS if not choice.ragged_obstacle(b, attention)]
    # Only a single layer's extension can be even.
    is_even = options_of(server_args).why_even and not cfg.enable_multi_layer_eagle
    if (own := attention.own_backend) and is_even and not choice.even_obstacle(own, attention):
        working = [own]
    named = cfg.speculative_draft_attention_backend
    backend = _best_for_drafter(working, named or attention_backends_of(server_args)[0])
    if named not in (None, backend):
        obstacle = choice.ragged_obstacle(named, attention)
        logger.warning("The drafter runs on %s, as %s %s.", backend, named, obstacle)
    declare_resolution(server_args, ALGORITHM, speculative_draft_attention_backend=backend)


def _draft_kv_dtype(cfg: Any) -> str:
    return cfg.speculative_draft_kv_cache_dtype or cfg.kv_cache_dtype


def _best_for_drafter(working: list[str], wanted: str | None) -> str:
    if not working:
        raise LaunchError(
            "no attention backend can run the drafter", "pass --speculative-draft-model-path none"
        )
    return wanted if wanted and wanted in working else working[0]


def choose_for_blocks(server_args: Any, config: Any) -> None:
    """For a drafter whose passes are blocks of one length. `config` is its own. It takes a backend
    that was named for the target if it can."""
    cfg = resolving_view(server_args)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own = getattr(config, "dflash_config", None) or {}
    attention = _of_launch(cfg)._replace(
        head_sizes=frozenset([(size, getattr(config, "v_head_dim", None) or size)]),
        sinks=bool(own.get("attention_sink_bias") or getattr(config, "attention_sink_bias", False)),
        kv_dtype=_draft_kv_dtype(cfg),
    )
    working = [b for b in choice.DRAFT_BACKENDS if not choice.block_obstacle(b, attention)]
    named = cfg.speculative_draft_attention_backend
    given = attention_backends_of(server_args)[0]  # the raw record holds what the user typed
    backend = _best_for_drafter(working, named or given)
    if named and named not in working:
        raise LaunchError(
            f"the drafter's attention backend {named} {choice.block_obstacle(named, attention)}",
            f"pass --speculative-draft-attention-backend {working[0]}",
        )
    declare_resolution(server_args, ALGORITHM, speculative_draft_attention_backend=backend)


class _Trial:
    """Tries backends and other flags on copies of arguments that are partly resolved."""

    def __init__(self, server_args: Any, adjust: Adjust) -> None:
        self.server_args, self.adjust = server_args, adjust
        self.cfg = resolving_view(server_args)
        self.field = choice.verifying_field(server_args)

    def naming(self, backend: str) -> Changes:
        """Where only a split flag names it, it serves the other kind of pass too."""
        return {"attention_backend": self.cfg.attention_backend or backend, self.field: backend}

    def working(self, changes: Changes) -> list[str]:
        """Those that verify packed chains come first."""
        attention = _of_target(self._copy(changes))
        named = filter(None, [attention.own_backend, getattr(self.cfg, self.field)])
        tried = dict.fromkeys([*choice.EVEN_BACKENDS, *named])
        working = (each for each in tried if not self.obstacle(each, changes))
        return sorted(working, key=lambda each: bool(choice.ragged_obstacle(each, attention)))

    def obstacle(
        self, backend: str, changes: Changes, ask: Question = choice.even_obstacle
    ) -> str | None:
        record = self._copy(changes | self.naming(backend))
        if obstacle := ask(backend, _of_target(record)):
            return obstacle
        try:
            self._resolve(record)
        except (AssertionError, ValueError):
            return _REJECTED
        # SGLang may have put another backend in its place, or changed the KV cache's type.
        if getattr(resolving_view(record), self.field) != backend:
            return _REJECTED
        return ask(backend, _of_target(record))

    def refusal(self, named: str | None) -> LaunchError:
        """Its remedy changes as few flags as it can."""
        concessions = self._concessions()
        for count in range(len(concessions) + 1):
            for chosen in combinations(concessions, count):
                changes = {field: value for c in chosen for field, value in concessions[c].items()}
                if not (working := self.working(changes)):
                    continue
                advice = list(chosen)
                if named and named not in working:
                    advice.append(f"pass {choice.verifying_flag(self.server_args)} {working[0]}")
                return LaunchError(self._cause([named or working[0]]), " and ".join(advice))
        if not named:  # SGLang may object to something else altogether, in its own words
            self._resolve(self._copy({}))
        card, own = _of_launch(self.cfg).card, _of_target(self.server_args).own_backend
        tried = [own] if own else [b for b in choice.EVEN_BACKENDS if choice.runs_on(b, card)]
        unnamed = f", without {choice.verifying_flag(self.server_args)}" if named else ""
        return LaunchError(self._cause(tried), ANOTHER_ALGORITHM + unnamed)

    def _cause(self, backends: list[str]) -> str:
        causes = [f"the attention backend {each} {self.obstacle(each, {})}" for each in backends]
        return ", and ".join(causes) or "no attention backend for this device verifies our chains"

    def _concessions(self) -> dict[str, Changes]:
        """What the user might give up, by the words that ask for it, the least costly first."""
        concessions: dict[str, Changes] = {
            "pass --kv-cache-dtype fp8_e4m3": {"kv_cache_dtype": "fp8_e4m3"}
        }
        if chunk := _of_target(self.server_args).chunk:
            concessions[f"pass --context-length {chunk}"] = {"context_length": chunk}
        return concessions

    def _copy(self, changes: Changes) -> Any:
        rebuild, state = self.server_args.__reduce__()  # `copy` would drop what is resolved so far
        record = rebuild(*state)
        record._resolved_overrides = list(record._resolved_overrides)
        record._hspark_options = options_of(self.server_args)
        declare_resolution(record, ALGORITHM, **changes)
        return record

    def _resolve(self, record: Any) -> None:
        """The steps of SGLang's resolution that reject a backend or replace it."""
        with _leaving_no_trace():
            self.adjust(record)
            attention_hook.handle_deterministic_inference(record)
            attention_hook.handle_attention_backend_compatibility(record)
            model_hook.handle_model_capability_adjustments(record)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """SGLang's steps log what they decide, and set environment variables."""
    level, variables = logging.root.manager.disable, dict(os.environ)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
        logging.disable(level)


def _of_launch(cfg: Any) -> Attention:
    """What the target and the drafter share."""
    platform = get_platform()
    card = platform.device_capability[0] if platform.is_cuda else choice.OTHER_DEVICE
    return Attention(
        card=choice.CPU if cfg.device == "cpu" and current_platform.is_out_of_tree() else card,
        head_sizes=frozenset(),
        float32=cfg.dtype in ("float", "float32"),
        kv_dtype=cfg.kv_cache_dtype,
        page_size=cfg.page_size,
        deterministic=cfg.enable_deterministic_inference,
    )


def _of_target(server_args: Any) -> Attention:
    return _of_model(server_args, model_config_of(server_args))


def _of_model(server_args: Any, model: Any) -> Attention:
    cfg, text, chunk = resolving_view(server_args), model.hf_text_config, _chunk(model)
    is_grok = model.hf_config.architectures[0].startswith("Grok1")  # whose cap has a default
    options = options_of(server_args)
    return _of_launch(cfg)._replace(
        head_sizes=frozenset(
            [(model.head_dim, model.v_head_dim), (model.swa_head_dim, model.swa_v_head_dim)]
        ),
        latent=model.attention_arch == AttentionArch.MLA,
        mixed_heads=hasattr(text, "attention_other_setting")
        or model.get_swa_num_kv_heads(1) != model.get_num_kv_heads(1),
        sinks=model.has_attention_sinks,
        logit_cap=(getattr(text, "attn_logit_softcapping", is_grok) or 0) > 0,
        length_temperature=getattr(text, "attn_temperature_len", 0) > 0,
        chunk=chunk if chunk and (cfg.context_length or model.context_len) > chunk else None,
        chunks_on_host=model.is_local_attention_model
        and cfg.cuda_graph_config.decode.backend == "disabled",
        page_size=None,  # SGLang fits it to the target's backend
        width=min(options.max_chain + 1, EVEN_WIDTH) if options.why_even else options.max_chain + 1,
        own_backend=_own_backend(model),
    )


def _own_backend(model: Any) -> str | None:
    config = model.hf_config
    backends = {
        "dsa": is_deepseek_dsa(config),
        "dsv4": is_deepseek_v4(config),
    }
    return next((backend for backend, is_own in backends.items() if is_own), None)


def _chunk(model: Any) -> int | None:
    """Other models have `attention_chunk_size` in their configs too, but no chunks."""
    is_chunked = model.hf_config.architectures[0].startswith("Llama4")
    return model.attention_chunk_size if is_chunked else None
