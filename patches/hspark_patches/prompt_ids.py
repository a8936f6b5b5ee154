"""Turns away, with a 400, a prompt with an id that the model cannot embed.

SGLang passes it on, and the embedding's error ends the server. This goes when it checks prompts
as it does `token_ids_logprob`.
"""

from typing import Any

from hspark_patches.hooks import Hook
from sglang_hspark.options import asks_for_hybrid


def _validate(manager: Any, request: Any, input_ids: Any) -> None:
    # Images and given embeddings stand behind placeholders, which may be any number.
    stand_ins = "input_embeds", "positional_embed_overrides"
    if request.contains_mm_input() or any(getattr(request, f, None) is not None for f in stand_ins):
        return
    if not (request.input_ids and asks_for_hybrid(manager.server_args)):
        return
    vocab = manager.model_config.vocab_size
    for token in (min(request.input_ids), max(request.input_ids)):
        if not 0 <= token < vocab:
            raise ValueError(f"input_ids holds {token}, outside the vocabulary of {vocab} tokens.")


HOOKS = [
    Hook(
        "srt.managers.tokenizer_manager.TokenizerManager._validate_one_request", "before", _validate
    )
]
