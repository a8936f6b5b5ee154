"""Checks a request before it leaves the HTTP process, so that a bad one gets a 400 which names the
field. Goes when a plugin can declare request fields."""

from typing import Any

from sglang.srt.managers.io_struct import GenerateReqInput

from hspark_patches.hooks import Hook
from sglang_hspark.options import ALGORITHM, asks_for_hybrid
from sglang_hspark.prediction import prediction_ids
from sglang_hspark.wishes import PREDICTION, Wishes


def _check(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    if not (isinstance(obj, GenerateReqInput) and asks_for_hybrid(manager.server_args)):
        return
    sampling = (manager.preferred_sampling_params or {}) | obj.sampling_params
    # Stock DSPARK has neither.
    if obj.return_hidden_states:
        raise ValueError(f"{ALGORITHM} does not support return_hidden_states.")
    if (sampling.get("beam_width") or 1) != 1:
        raise ValueError(f"{ALGORITHM} does not support beam_width.")

    if (custom := sampling.get("custom_params")) is None:
        return
    if isinstance(custom, dict) and custom.get(PREDICTION) is not None:
        ids = prediction_ids(custom[PREDICTION], manager.tokenizer, manager.model_config.vocab_size)
        custom = custom | {PREDICTION: ids}
    Wishes.of(custom)
    obj.sampling_params = obj.sampling_params | {"custom_params": custom}


def _check_in_scheduler(refusal: str | None, req: Any, enable_overlap: bool) -> str | None:
    """A gRPC front end may hand it requests that no tokenizer manager has seen."""
    try:
        Wishes.of(req.sampling_params.custom_params)
    except ValueError as error:
        req.sampling_params.custom_params = None  # it is still prefilled, for one token
        return str(error)
    return refusal


_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
HOOKS = [
    Hook(f"{_MANAGER}._create_tokenized_object", "before", _check),
    Hook("srt.speculative.dflash_utils.validate_dflash_request", "after", _check_in_scheduler),
]
