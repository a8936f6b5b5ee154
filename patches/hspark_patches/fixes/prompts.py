"""Turns away, with a 400, a prompt that the model cannot read: an empty one, an id outside the
vocabulary, or embeddings of the wrong shape.

SGLang passes these on, and the model's error ends the server. This goes when it checks prompts as
it does `token_ids_logprob`.
"""

from typing import Any

import torch

from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid


def _check(manager: Any, request: Any, input_ids: list[int] | None) -> None:
    """`input_ids` may come from text, since a tokenizer can know more tokens than its model."""
    if not asks_for_hybrid(manager.server_args):
        return
    # Images stand behind placeholders, which may be any number. A text model ignores the images.
    if manager.mm_processor is not None and request.contains_mm_input():
        return
    session = getattr(request, "session_params", None) or {}
    continues_session = session.get("id") is not None
    vocab = manager.model_config.vocab_size
    if request.input_embeds is not None:
        if continues_session:
            raise ValueError("input_embeds cannot be used with session_params.")
        _check_embeddings(request.input_embeds, manager.model_config)
    elif input_ids is not None and len(input_ids) > 0:
        for token in (min(input_ids), max(input_ids)):
            if not 0 <= token < vocab:
                raise ValueError(
                    f"input_ids holds {token}, outside the vocabulary of {vocab} tokens."
                )
    elif not continues_session:
        field = "text" if request.input_ids is None else "input_ids"
        raise ValueError(f"{field} cannot be empty: a prompt needs at least one token.")


def _check_embeddings(rows: list[list[float]], config: Any) -> None:
    if not (
        {len(row) for row in rows} == {config.hidden_size}
        and torch.tensor(rows, dtype=config.dtype).isfinite().all()
    ):
        raise ValueError(f"input_embeds must hold {config.hidden_size} finite numbers a token.")


HOOKS = [
    Hook("srt.managers.tokenizer_manager.TokenizerManager._validate_one_request", "before", _check)
]
