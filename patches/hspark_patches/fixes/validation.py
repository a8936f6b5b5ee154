"""Gives a 400 that names the field for a value that would end the server, or get a 500.

SGLang checks few types on the way from `Engine`, Ollama's options and Vertex's parameters, and few
ranges anywhere. Its scheduler then fails on the value, and takes every other request with it. A
value that SGLang answers for a request alone, but that would end the server in some batch, is
replaced by a safe one of the same meaning. This goes when SGLang checks these fields itself.
"""

import math
import re
from typing import Annotated, Any

import msgspec
from pydantic import AfterValidator, Field, FiniteFloat, InstanceOf, TypeAdapter, ValidationError
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.io_struct import GenerateReqInput, SamplingLogprobsMode, SessionParams
from sglang.srt.sampling.sampling_params import MAX_STOP_REGEX_LEN, SamplingParams

from sglang_hspark.hooks import Hook
from sglang_hspark.options import asks_for_hybrid

# The HTTP process builds every choice of a request before it serves anybody else.
MOST_CHOICES, MOST_CHOICES_IN_ALL = 2**14, 2**18
LARGEST_TOP_K = 2**31 - 1  # it is held in an int32

# Logits are float32, and are divided by a temperature as low as 1e-6. Within these bounds they stay
# finite, where an infinity would make every probability NaN. A value past one is lowered or
# raised to it, which changes no token in practice.
LARGEST_BIAS, HIGHEST_TEMPERATURE, SMALLEST_FACTOR = 1e30, 1e20, 1e-20


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer or hash accepts."""
    text.encode()
    return text


def _compilable(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(error) from error
    return pattern


Text = Annotated[str, AfterValidator(_encodable)]
Pattern = Annotated[str, Field(max_length=MAX_STOP_REGEX_LEN), AfterValidator(_compilable)]
Positions = list[Annotated[int, Field(ge=0, lt=2**31)]]
Types = dict[str, TypeAdapter[Any]]


def _types(struct: type[msgspec.Struct] | None = None, /, **own: Any) -> Types:
    """The types that a struct of SGLang's declares for its fields, except where we give our own."""
    declared = (
        {field.name: field.type for field in msgspec.structs.fields(struct)} if struct else {}
    )
    return {name: TypeAdapter(kind) for name, kind in (declared | own).items()}


SESSION = _types(SessionParams)
SAMPLING = _types(
    SamplingParams,
    n=Annotated[int, Field(le=MOST_CHOICES)],
    stop=Text | list[Text],
    stop_regex=Pattern | list[Pattern],
    stop_token_ids=list[int | None],
    logit_bias=dict[Annotated[int, AfterValidator(str)], float],
    **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), Text),
    is_normalized=None,  # it would turn SGLang's own preparation off
    custom_params=Any,  # these two have checks of their own
    watermark=Any,
)
# In a batch, each of these holds either one value for all prompts or a list with one for each.
PER_PROMPT = _types(
    text=Text,
    rid=Text,
    sampling_params=dict[str, Any],
    return_logprob=bool,
    logprob_start_len=int,
    top_logprobs_num=int,
    return_sampling_mask=bool,
    sampling_logprobs_mode=SamplingLogprobsMode | None,
    extra_key=Text,
    cache_salt=Text,
    lora_id=Text | None,
    positional_embed_overrides=Annotated[PositionalEmbeds, InstanceOf()] | None,
)
FOR_ALL_PROMPTS = _types(
    session_id=Text,
    session_params=dict[str, Any],
    priority=int,
    routing_key=Text,
    routed_dp_rank=int,
    routed_experts_start_len=int,
    max_thinking_tokens=int,
    received_time=FiniteFloat,
    custom_labels=dict[Text, Text],
)
# These are lists for one prompt already, so a batch has a list of lists.
LIST_PER_PROMPT = _types(
    token_ids_logprob=list[int] | None,
    token_indices_to_pool=Positions | None,
    multi_item_delimiter_indices=Positions | None,
)


def _convert(name: str, value: Any, types: Types) -> Any:
    """As leniently as Python would take it: 5.0 is an integer, and so is NumPy's 5."""
    try:
        return types[name].validate_python(value)
    except ValidationError as error:
        # Of a union's errors, the deepest comes from the member that the value was meant as.
        cause = max(error.errors(), key=lambda own: len(own["loc"]))["msg"]
        raise ValueError(f"Invalid {name}: {cause}.") from error


def _check_keys(name: str, given: dict[str, Any], known: dict[str, Any]) -> None:
    if unknown := given.keys() - known.keys():
        raise ValueError(f"Invalid {name}: {min(unknown)!r} is unknown.")


def _convert_keys(name: str, given: dict[str, Any], types: Types) -> dict[str, Any]:
    _check_keys(name, given, types)
    return {
        key: value if value is None else _convert(key, value, types) for key, value in given.items()
    }


def _convert_each(name: str, values: list[Any], types: Types, prompts: int) -> list[Any]:
    if len(values) < prompts:
        raise ValueError(f"Invalid {name}: a list needs an entry for each prompt.")
    return [_convert(name, value, types) for value in values]


def _convert_sampling(request: Any) -> int:
    """Returns `n`, which SGLang requires to be the same for all prompts."""
    given = request.sampling_params
    each = given if isinstance(given, list) else [given or {}]
    each = _convert_each("sampling_params", each, PER_PROMPT, prompts=1)
    each = [_convert_keys("sampling_params", own, SAMPLING) for own in each]
    for own in each:
        if own.get("n") is None:
            own.pop("n", None)
    request.sampling_params = each if isinstance(given, list) else each[0]
    return each[0].get("n", 1)


def _convert_request(request: Any) -> None:
    request._validate_inputs()
    try:
        request._determine_batch_size()
    except (TypeError, LookupError) as error:
        raise ValueError("text, input_ids or input_embeds must hold a prompt.") from error
    choices, prompts = _convert_sampling(request), request.batch_size
    is_batch = choices > 1 or not request.is_single
    if is_batch and choices < 1:
        raise ValueError(f"Invalid n: it must be at least 1, not {choices}.")
    if choices > 1 and choices * prompts > MOST_CHOICES_IN_ALL:
        raise ValueError(f"Invalid n: a request may have {MOST_CHOICES_IN_ALL} choices in all.")

    for types in (PER_PROMPT, LIST_PER_PROMPT, FOR_ALL_PROMPTS):
        for name in types:
            if (value := getattr(request, name)) is None:
                continue
            has_each = is_batch and isinstance(value, list) and types is not FOR_ALL_PROMPTS
            if has_each and name == "token_ids_logprob":  # a flat list serves all prompts
                has_each = bool(value) and isinstance(value[0], list)
            if has_each:
                setattr(request, name, _convert_each(name, value, types, prompts))
            else:
                setattr(request, name, _convert(name, value, types))
    if request.session_params:
        request.session_params = _convert_keys("session_params", request.session_params, SESSION)


def _check_types(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    """Runs before SGLang splits a batch into its prompts."""
    if not (isinstance(obj, GenerateReqInput) and asks_for_hybrid(manager.server_args)):
        return
    try:
        _convert_request(obj)
        if obj.custom_labels and manager.enable_metrics and obj.log_metrics:
            # Prometheus raises on any other label, in the loop that delivers everybody's replies.
            _check_keys("custom_labels", obj.custom_labels, manager.metrics_collector.labels)
    except ValueError:
        # Once a stream has ended, SGLang reads these two to abort whatever is left of it.
        obj.is_single, obj.rid = True, None
        raise


def _check_ranges(tokenized: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    """Runs on each prompt, after SGLang's own checks and with the server's defaults filled in."""
    if isinstance(obj, GenerateReqInput) and asks_for_hybrid(manager.server_args):
        _check_logprobs(tokenized, manager.model_config.vocab_size)
        _check_sampling(tokenized.sampling_params, manager.model_config.vocab_size)


def _check_logprobs(request: Any, vocab: int) -> None:
    request.token_ids_logprob = request.token_ids_logprob or None
    # A batch takes the highest count of all its requests, whether or not they want logprobs.
    request.top_logprobs_num = max(request.top_logprobs_num, 0) if request.return_logprob else 0
    if request.top_logprobs_num > vocab:
        raise ValueError(
            "top_logprobs_num (OpenAI's top_logprobs or logprobs) must be at most the vocabulary's "
            f"{vocab} tokens, got {request.top_logprobs_num}."
        )
    if request.return_logprob and request.logprob_start_len < -1:
        raise ValueError(f"logprob_start_len must be at least -1, got {request.logprob_start_len}.")


def _check_sampling(sampling: SamplingParams, vocab: int) -> None:
    if sampling.top_k > LARGEST_TOP_K:
        raise ValueError(f"top_k must be at most {LARGEST_TOP_K}, got {sampling.top_k}.")

    # One request's min_new_tokens makes SGLang index by the stop ids of its whole batch.
    if outside := {token for token in sampling.stop_token_ids or () if not 0 <= token < vocab}:
        if sampling.min_new_tokens:
            raise ValueError(
                f"stop_token_ids holds {min(outside)}, outside the vocabulary of {vocab} tokens."
            )
        sampling.stop_token_ids -= outside

    if biases := sampling.logit_bias:
        if any(map(math.isnan, biases.values())):
            raise ValueError("logit_bias cannot hold NaN.")
        sampling.logit_bias = {
            token: max(-LARGEST_BIAS, min(bias, LARGEST_BIAS)) for token, bias in biases.items()
        }
    sampling.temperature = min(sampling.temperature, HIGHEST_TEMPERATURE)
    sampling.repetition_penalty = max(sampling.repetition_penalty, SMALLEST_FACTOR)
    sampling.top_p = max(sampling.top_p, SMALLEST_FACTOR)


_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
HOOKS = [
    Hook(f"{_MANAGER}.generate_request", "before", _check_types),
    Hook(f"{_MANAGER}._create_tokenized_object", "after", _check_ranges),
]
