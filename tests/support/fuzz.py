"""Requests to every generating endpoint, each with a few fields at their edges or of a wrong type.

No field here names a file, a host or a program: media, adapters, disaggregation, built-in tools and
logit processors are left out.
"""

import json
from math import inf, nan

from hypothesis import strategies as st

from support.answers import CHAT, Request
from support.copier import prompt_for
from support.tiny import CONTEXT, VOCAB, WIDTH

PROMPT, TOKENS = prompt_for('{"a": 12} abc'), 12
PATIENCE = 60  # seconds
HALF_A_PAIR = "\ud800"

HUGE = [2**31 - 1, 2**31, 2**63 - 1, 2**63, 10**30, -(2**31) - 1, -(2**63) - 1]
INTEGERS = [0, 1, 2, 5, -1, -2, -7, VOCAB - 1, VOCAB, VOCAB + 1, CONTEXT, 50_000, *HUGE]
REALS = [0.0, 0.5, 1.0, 1.5, 2.0, -1.0, 1e-6, 1e-38, 1e-50, 3e38, -3e38, 1e308, inf, -inf, nan]
TEXTS = ["", " ", "a", "abc", "\0", "é", HALF_A_PAIR, "<end>", "x" * 2000]
WRONG_TYPES = [None, True, 3, 2.5, 4.0, "7", "a", [], [1], [None], [[]], [[1]], ["a"], {}, {"a": 1}]

one_of = st.sampled_from
integers, reals, texts, flags = one_of(INTEGERS), one_of(REALS), one_of(TEXTS), st.booleans()
counts = one_of([0, 1, 2, 3, -1, 50_000, *HUGE])


def lists(items):
    return st.lists(items, max_size=3)


def one_or_more(items):
    return items | lists(items)


def some_of(fields, most):
    """One value in five has a type that its field does not expect."""

    def value(name):
        return st.integers(0, 4).flatmap(lambda k: one_of(WRONG_TYPES) if k == 4 else fields[name])

    names = st.lists(one_of(sorted(fields)), min_size=1, max_size=most, unique=True)
    return names.flatmap(lambda own: st.fixed_dictionaries({name: value(name) for name in own}))


def named(names, values):
    return dict.fromkeys(names.split(), values)


ids = lists(integers)
patterns = texts | one_of(["(", "a*", "()", "[a-z]{3}", "a{99999999999}", "(?<=a+)b", r"[^\s\S]"])
schemas = one_of([{}, {"type": "object"}, {"type": "nothing"}, {"enum": []}, {"const": 1}])
custom_params = some_of(
    named("hspark_copy hspark_speculation hspark_labels hspark_cpy", flags)
    | {"prediction": texts | ids | st.just(PROMPT), "thinking_budget": integers},
    most=2,
)
COMMON = {
    **named("temperature top_p frequency_penalty presence_penalty", reals),
    "top_k": integers,
    "stop": one_or_more(texts),
}
SAMPLING = {
    **COMMON,
    **named("min_p repetition_penalty", reals),
    **named("ignore_eos no_stop_trim skip_special_tokens", flags),
    "n": counts,
    "stop_token_ids": ids | st.just([*range(VOCAB)]),
    "stop_regex": one_or_more(patterns),
    "regex": patterns,
    "ebnf": texts | one_of(['root ::= "a"', 'root ::= ""', "root ::= root"]),
    "logit_bias": st.dictionaries(integers.map(str) | texts, reals, max_size=2)
    | reals.map(lambda bias: dict.fromkeys(map(str, range(VOCAB)), bias)),
    "custom_params": custom_params,
}
NATIVE_SAMPLING = {
    **SAMPLING,
    **named("max_new_tokens min_new_tokens sampling_seed stream_interval beam_width", integers),
    **named("spaces_between_special_tokens is_normalized", flags),
    **named("json_schema structural_tag", texts | schemas.map(json.dumps)),
}
ROUTING = {
    **named("extra_key cache_salt", one_or_more(texts)),
    **named("priority routed_dp_rank", integers),
    "session_id": texts,
    "stream": flags,
}
EXTENSIONS = {
    **ROUTING,
    **named("return_routed_experts return_hidden_states", flags),
    "routed_experts_start_len": integers,
    "session_params": some_of(
        {"id": texts, "rid": texts, "offset": integers, "replace": flags, "other": flags}, most=2
    ),
}
NATIVE = {
    **EXTENSIONS,
    **named("return_logprob return_sampling_mask", one_or_more(flags)),
    **named("logprob_start_len top_logprobs_num", one_or_more(integers)),
    **named(
        "token_ids_logprob token_indices_to_pool multi_item_delimiter_indices", one_or_more(ids)
    ),
    **named("return_text_in_logprobs return_indexer_topk return_entropy return_bytes", flags),
    **named("return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs", flags),
    **named("require_reasoning return_prompt_token_ids log_metrics no_logs background", flags),
    **named("routing_key conversation_id", texts),
    "sampling_logprobs_mode": one_of(["selected", "support"]),
    "max_thinking_tokens": integers,
    "received_time": reals,
    "custom_labels": st.dictionaries(texts, texts, max_size=1),
    "positional_embed_overrides": st.just({"embeds": [[0.0]], "positions": [0]}),
}
OPENAI = {
    **SAMPLING,
    **EXTENSIONS,
    **named("max_tokens min_tokens seed", integers),
    **named("return_token_ids", flags),
    "prediction": texts.map(lambda text: {"type": "content", "content": text}),
    "response_format": schemas.map(
        lambda schema: {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    ),
}

messages = (texts | st.just(PROMPT)).map(lambda text: [{"role": "user", "content": text}])
MESSAGES = [{"role": "user", "content": PROMPT}]
prompts = st.one_of(
    one_of([{"text": PROMPT}, {"text": PROMPT}, {"text": [PROMPT, "abc"]}]),
    st.just({"text": PROMPT}),
    some_of(
        {
            "text": one_or_more(texts),
            "input_ids": one_or_more(ids),
            "input_embeds": lists(lists(reals) | reals.map(lambda value: [value] * 2 * WIDTH)),
        },
        most=1,
    ),
)
# Many faults need two fields to meet, so these are often there already.
sampling_starts = one_of([{"temperature": 0}, {}, {"top_k": 5}, {"min_new_tokens": 4}])
logprob_starts = one_of(
    [{}, {"return_logprob": True}, {"return_logprob": True, "logprob_start_len": 0}]
)


@st.composite
def native(draw):
    sampling = {"max_new_tokens": TOKENS} | draw(sampling_starts)
    body = draw(prompts) | draw(logprob_starts) | draw(st.just({}) | some_of(NATIVE, most=2))
    sampling |= draw(st.just({}) | some_of(NATIVE_SAMPLING, most=2))
    copies = draw(one_of([None] * 9 + [0, 1, 2]))
    body["sampling_params"] = sampling if copies is None else [sampling] * copies
    if "text" in body and draw(flags):  # Vertex's parameters pass by /generate's own checks
        instances = [{"text": body.pop("text") or "a"}]
        return Request("/vertex_generate", {"instances": instances, "parameters": body})
    return Request("/generate", body)


def endpoint(path, body, fields):
    return some_of(fields, most=3).map(lambda odd: Request(path, {"model": "default"} | body | odd))


def ollama(path, body, fields):
    options = some_of(COMMON | named("num_predict seed", integers), most=2)
    options = options.map(lambda own: {"num_predict": TOKENS} | own)
    odd = st.fixed_dictionaries({"options": options, "stream": flags}, optional=fields)
    return odd.map(lambda own: Request(path, {"model": "default"} | body | own))


ENDPOINTS = {
    "generate": native(),
    "completions": endpoint(
        "/v1/completions",
        {"prompt": PROMPT, "max_tokens": TOKENS},
        OPENAI
        | {"prompt": one_or_more(texts) | one_or_more(ids), "echo": flags, "json_schema": texts}
        | named("logprobs best_of", integers),
    ),
    "chat": endpoint(
        CHAT,
        {"messages": MESSAGES, "max_tokens": TOKENS, "logprobs": True},
        OPENAI
        | {"messages": messages, "input_ids": ids}
        | named("top_logprobs max_completion_tokens", integers)
        | named("logprobs return_sampling_mask continue_final_message return_meta_info", flags),
    ),
    "responses": endpoint(
        "/v1/responses",
        {"input": PROMPT, "max_output_tokens": TOKENS},
        COMMON
        | ROUTING
        | named("min_p repetition_penalty", reals)
        | named("max_output_tokens top_logprobs", integers)
        | named("input instructions", texts)
        | {"custom_params": custom_params, "include": st.just(["message.output_text.logprobs"])},
    ),
    "messages": endpoint(
        "/v1/messages",
        {"messages": MESSAGES, "max_tokens": TOKENS},
        named("temperature top_p", reals)
        | named("top_k max_tokens", integers)
        | {"messages": messages, "system": texts, "stop_sequences": lists(texts)}
        | {"custom_params": custom_params, "stream": flags},
    ),
    "ollama": ollama("/api/chat", {"messages": MESSAGES}, {"messages": messages})
    | ollama(
        "/api/generate", {"prompt": PROMPT}, {"prompt": texts, "custom_params": custom_params}
    ),
}


def send(live, request):
    """The whole reply, whatever its status. Unlike `requests`, this writes NaN and infinities."""
    return live.server.http.post(
        live.server.url + request.path,
        data=json.dumps(request.body),
        headers={"Content-Type": "application/json"},
        timeout=PATIENCE,
    )
