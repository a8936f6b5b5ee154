"""Seeded, mixed requests for the copier."""

import json
import random
import string

from support.answers import chat, generate
from support.copier import BLANK, PERIOD, letters, prompt_for

KEY = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": KEY}} for n in ("get", "put")]
GRAMMARS = [
    {"regex": "[a-z ]{20,90}[A-Z]{2}[a-z ]{0,40}"},
    {"regex": "([a-y]+ )+z"},
    {"ebnf": 'root ::= [a-z ]+ "!"'},
    {"json_schema": json.dumps(KEY)},
]


def tool_call(name, key):
    call = json.dumps({"name": name, "arguments": {"key": key}}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def torn_characters():
    """A request, the start of its answer, and where two chains in a row end inside an emoji:
    lookup copies from two earlier passages, which part from the answer there."""
    first = f"{letters(60, seed=1)}中😀"
    second = f"{first}{letters(40, seed=2)}é😀"
    text = second + "文🙂ß" * 9
    request = generate(f"{first[:-1]}🐀{second[:-1]}🐀{prompt_for(text)}", 250)
    return request, text, (len(first.encode()) - 1, len(second.encode()) - 1)


def _words(rng, size, edits=0.0):
    """`size` bytes, where a share `edits` of the words are the model's to choose."""
    text = b""
    while len(text) < size:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 8)))
        if rng.random() < edits:
            word = rng.choice([BLANK * len(word), str(rng.randrange(1000))])
        elif rng.random() < 0.04:
            word = "".join(rng.choices("é中文🙂ß", k=3))
        text += f"{word} ".encode()
    text = text[:size].decode(errors="ignore")
    return text + " " * (size - len(text.encode()))


def _options(rng, text):
    """Those that both APIs take."""
    options = {}
    if rng.random() < 0.2:
        options["temperature"] = rng.choice([0.3, 0.8, 1.2])
        options |= rng.choice([{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1, "top_k": 20}])
    for name, values in [
        ("frequency_penalty", [0.1, 0.7, -0.1]),
        ("presence_penalty", [0.5, 2.0]),
        ("repetition_penalty", [1.1, 1.5]),
        ("logit_bias", [{"40": 8.0}, {"68": -30.0}]),
        ("stop_token_ids", [[rng.randrange(64, 90)]]),
        ("stop", [_passages(rng, text, 2)]),
        ("stop_regex", ["[xyz] [a-f]", r"\d\d$"]),
        ("ignore_eos", [True]),
    ]:
        if rng.random() < 0.08:
            options[name] = rng.choice(values)
    return options


def _passages(rng, text, count):
    return [text[at : at + rng.randint(2, 9)] for at in rng.sample(range(len(text) - 9), count)]


def _agent(rng):
    calls = [tool_call(name, _words(rng, rng.randint(1, 12))) for name in ("get", "put")]
    text = f"<think>{_words(rng, rng.randint(5, 50))}</think>" + "\n".join(calls)
    prompt = text + "<end>" + _words(rng, PERIOD - len(text.encode()) - 1)
    return chat(prompt, rng.randint(150, 300), tools=TOOLS, stream=rng.random() < 0.8)


def request_for(seed):
    """An edit, a chat with nothing to copy, or an agent's turn, with options at random."""
    rng = random.Random(seed)
    if rng.random() < 0.05:
        return _agent(rng)
    if rng.random() < 0.3:
        prompt, tokens = _words(rng, rng.randint(5, 60)) + BLANK * PERIOD, rng.randint(1, 50)
    else:
        prompt = _words(rng, PERIOD, edits=rng.choice([0, 0.03, 0.1, 0.3]))
        tokens = rng.randint(200, 500) if rng.random() < 0.05 else rng.randint(1, 150)
    options, stream, top = _options(rng, prompt), rng.random() < 0.4, rng.randint(0, 2)
    if rng.random() < 0.15:
        at = rng.randrange(len(prompt))
        prompt = f"{prompt[:at]}<end>{prompt[at + 1 :]}" + "    "
    scored = rng.random() < 0.15
    if rng.random() < 0.25:
        scores = {"logprobs": True, "top_logprobs": top} if scored else {}
        return chat(prompt, tokens, stream=stream, **options, **scores)
    if rng.random() < 0.1:
        options["min_new_tokens"] = rng.randint(0, tokens)
    elif rng.random() < 0.12:
        # Masked tokens tie. Under ignore_eos, plain decoding writes a token past the grammar's end.
        options, top = options | rng.choice(GRAMMARS) | {"ignore_eos": False}, 0
    scores = {"return_logprob": True, "top_logprobs_num": top} if scored else {}
    return generate(prompt, tokens, **options).having(stream=stream, **scores)


def is_greedy(request):
    return request.body.get("sampling_params", request.body)["temperature"] == 0


def greedy_requests(count):
    return [r for r in map(request_for, range(count * 2)) if is_greedy(r)][:count]
