"""Every parser that SGLang registers gives for chains what it gives for one token at a time.

SGLang's own stream code runs here, without a server, on text in each parser's format.
"""

import json
import random
import re
from functools import partial, partialmethod
from inspect import unwrap  # an earlier test may have installed our hooks
from itertools import accumulate, groupby, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import PydanticSerializationError
from sglang.srt.entrypoints.openai import serving_chat, serving_responses
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.beam import BEAM_RESPONSE_TEMPLATE
from sglang.srt.parser.reasoning_parser import ReasoningParser
from transformers import AutoTokenizer

from hspark_patches.fixes.parsers import splitting, streams
from hspark_patches.fixes.token_texts import split_by_token
from sglang_hspark.drafters.known import SMALL_MODEL
from support.formats import CALLS, FUNCTIONS, REQUIRED, THINK, THOUGHTS

PROSE = ["It is", " so", ".", "\n", "\n\n", "  ", " Zürich", " 中文", "🙂", " one, two; three"]
CODE = [*PROSE, "x = f(a)", '"q"', "\\", "\\n", "\t", " if a > b:", "{k: [1, 2]}", " to=1"]
AWKWARD = [*CODE, " <", "<b>", "</", "[", "]", "{", "}", "'k':", "```", "</tool", " analysis", "◁"]
MARKER = re.compile(r"\]<\]minimax\[>\[|<[^<>\s]+>|\[/?[A-Z_]+\]|◁/?think▷")


class Vocabulary:
    """SmolLM2's tokens, and one for each marker if `special`, as the parser's own model has."""

    response_template = BEAM_RESPONSE_TEMPLATE

    def __init__(self):
        self._own, self._markers = AutoTokenizer.from_pretrained(SMALL_MODEL).backend_tokenizer, []

    def tokenise(self, text, special):
        ids, end = [], 0
        for marker in MARKER.finditer(text) if special else ():
            self._markers += [marker[0]] * (marker[0] not in self._markers)
            ids += [*self._own.encode(text[end : marker.start()]).ids]
            ids.append(-1 - self._markers.index(marker[0]))
            end = marker.end()
        return ids + self._own.encode(text[end:]).ids

    def decode(self, ids):
        runs = ((marked, list(run)) for marked, run in groupby(ids, lambda token: token < 0))
        return "".join(
            "".join(self._markers[~token] for token in run) if marked else self._own.decode(run)
            for marked, run in runs
        )

    def added(self, ids):
        """The text that each token adds to a stream. The detokenizer sends whole characters."""
        texts, first, sent = [], 0, 0
        for count in range(1, len(ids) + 1):
            whole = (text := self.decode(ids[first:count])).rstrip("\N{REPLACEMENT CHARACTER}")
            texts.append(whole[sent:])
            first, sent = (count, 0) if whole == text else (first, len(whole))
        return texts


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


def run(events):
    """Nothing here waits, so it needs no event loop."""
    while True:
        try:
            anext(events).send(None)
        except StopIteration as event:
            yield json.loads(event.value.partition("data: ")[2])
        except StopAsyncIteration:
            return


class Endpoints(serving_responses.OpenAIServingResponses):
    """Both streams, with as much of a server as they read."""

    _encoding_adapter, enable_prompt_tokens_details, enable_response_store = None, False, False
    template_manager = SimpleNamespace(force_reasoning=False)

    def __init__(self, tokenizer, reasoning, tools):
        self.reasoning_parser, self.tool_call_parser = reasoning, tools
        self.tokenizer_manager = SimpleNamespace(tokenizer=tokenizer)

    def _get_reasoning_from_request(self, request):
        return self.reasoning_parser in ("k2_horizon", "cohere_command4")

    def chat(self, chunks, patched, choice="auto", **fields):
        """The deltas in their order, with neighbours of one kind joined, as /v1/messages does."""
        tools = [{"type": "function", "function": function} for function in FUNCTIONS]
        messages = [{"role": "user", "content": "Hi"}]
        request = ChatCompletionRequest(
            messages=messages, tools=tools, tool_choice=choice, **fields
        )
        tables = "stream_offsets reasoning_parser_dict parser_dict has_tool_calls prompt_tokens"
        state = {name: {} for name in [*tables.split(), "reasoning_tokens", "completion_tokens"]}
        state |= {"index": 0, "request": request, "created": 0, "continuous_usage_stats": False}
        original = unwrap(serving_chat.OpenAIServingChat._generate_stream_content)
        said, scored = [], []
        for chunk in chunks:
            reason = chunk["meta_info"]["finish_reason"]
            state |= {"finish_reason_type": reason and reason["type"], "content": chunk}
            state |= {"choice_logprobs": {"content": chunk["new"]} if request.logprobs else None}
            events = (
                streams._chat_events(original, self, **state)
                if patched
                else original(self, **state)
            )
            for event in run(events):
                (part,) = event["choices"]
                scored += (part.get("logprobs") or {"content": []})["content"]
                said += [
                    (kind, part["delta"].get(kind)) for kind in ("reasoning_content", "content")
                ]
                for call in part["delta"].get("tool_calls") or []:
                    name, number = call["function"]["name"], call["index"]
                    said.append(
                        (
                            "name",
                            name
                            and f"{number} {name} {call['id'].startswith('call_') or call['id']}\n",
                        )
                    )
                    said.append((number, call["function"]["arguments"]))
        self.events = len(said := [part for part in said if part[1]])
        joined = [
            (kind, "".join(text for _, text in own))
            for kind, own in groupby(said, lambda part: part[0])
        ]
        return joined, scored, state["has_tool_calls"]

    def responses(self, chunks, patched, choice="auto", **_):
        async def generate():
            for chunk in chunks:
                yield chunk

        tools = [{"type": "function", **function} for function in FUNCTIONS]
        request = ResponsesRequest(input="Hi", tools=tools, tool_choice=choice)
        original = unwrap(self._responses_stream_generator_non_harmony.__func__)
        given = self, request, {}, generate(), "default", None, SimpleNamespace()
        forced = {"require_reasoning": self._get_reasoning_from_request(request)}
        events = (
            streams._response_events(original, *given, **forced)
            if patched
            else original(*given, **forced)
        )
        response = list(run(events))[-1]["response"]
        fields = "type", "name", "arguments", "content", "status", "phase"
        return response["status"], [[*map(item.get, fields)] for item in response["output"]]


def chunks_of(ids, texts, cuts, incremental, reason):
    for first, end in pairwise(cuts):
        info = {"id": "a", "completion_tokens": end, "finish_reason": None}
        info |= {"finish_reason": {"type": reason}} if end == len(ids) else {}
        start = first if incremental else 0
        text = "".join(texts[start:end])
        yield {"text": text, "output_ids": ids[start:end], "meta_info": info, "new": ids[first:end]}


GLM_STOCK = {
    kind: unwrap(kind._process_xml_to_json_streaming)
    for kind in map(FunctionCallParser.ToolCallParserEnum.get, ("glm", "glm47"))
}


def set_up(patch, incremental, patched):
    serving = SimpleNamespace(incremental_streaming_output=incremental)
    for module in (streams, serving_chat, serving_responses):
        patch.setattr(module, "get_serving", lambda: serving)
    for kind, stock in GLM_STOCK.items():
        wrapped = partialmethod(partial(streams._glm_value, stock))
        patch.setattr(kind, "_process_xml_to_json_streaming", wrapped if patched else stock)


def sample(rng, reasoning, write):
    """A turn: a thought, text, calls and more text."""
    words, most_calls = rng.choice([PROSE, CODE, CODE, AWKWARD]), 3
    if write is CALLS["pythonic"]:  # SGLang's regex takes exponential time in commas
        words, most_calls = [*PROSE[:-1], "[1]"], 2

    def text(most):
        return "".join(rng.choices(words, k=rng.randint(0, most)))

    calls = []
    for _ in range(rng.randint(1, most_calls) if write else 0):
        arguments = {"path": text(2), "content": text(25), "line": 12, "flags": {"a": [1, text(3)]}}
        chosen = rng.sample(list(arguments.items()), rng.randint(0, 4))
        calls.append((rng.choice(FUNCTIONS)["name"], dict(chosen)))
    called = write(calls, rng.random() < 0.3) if write else ""
    before, after = ("", "") if write is REQUIRED else (text(8), text(8))
    if reasoning:
        before = THOUGHTS.get(reasoning, THINK).format(text(20), before)
    return before + called + after


def check(vocabulary, seed, reasoning, tools, choice="auto"):
    rng = random.Random(seed)
    write = REQUIRED if choice == "required" else CALLS.get(tools)
    ids = vocabulary.tokenise(sample(rng, reasoning, write), special=rng.random() < 0.7)
    reason = rng.choice(["stop", "stop", "length", "abort"])
    ids = [*ids, 2] if reason == "stop" else ids[: rng.randint(1, len(ids) + 1)]  # 2 adds no text
    texts, incremental, longest = (
        vocabulary.added(ids),
        rng.random() < 0.5,
        rng.choice([4, 30, 256]),
    )
    steps = accumulate(rng.randint(1, longest) for _ in ids)
    cuts = [0, *(cut for cut in steps if cut < len(ids)), len(ids)]
    endpoints = Endpoints(vocabulary, reasoning, tools)
    assemble = rng.choice([endpoints.chat, endpoints.chat, endpoints.responses])
    fields = {"stream_reasoning": rng.random() < 0.8, "logprobs": rng.random() < 0.3}
    replies = []
    for patched, own in enumerate([range(len(ids) + 1), cuts]):
        with pytest.MonkeyPatch.context() as patch:
            set_up(patch, incremental, patched)
            patch.setattr(splitting, "SILENCE", 20)  # so that short samples reach it
            chunks = chunks_of(ids, texts, own, incremental, reason)
            try:
                replies.append(assemble(chunks, patched, choice, **fields))
            except PydanticSerializationError:  # SGLang's, if a call is cut in a surrogate pair
                replies.append(["failed"])
    assert replies[1] == replies[0], texts


SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize("tools", FunctionCallParser.ToolCallParserEnum)
@settings(max_examples=25)
@given(seed=SEEDS)
def test_tool_calls(vocabulary, tools, seed):
    own = tools if tools in ReasoningParser.DetectorMap else "qwen3"
    check(vocabulary, seed, own if seed % 2 else None, tools)


@pytest.mark.parametrize("tools", ["pythonic", "iquest_q1"])
@given(seed=SEEDS)
def test_required_calls_as_a_json_array(vocabulary, tools, seed):
    check(vocabulary, seed, "qwen3" if seed % 2 else None, tools, "required")


@pytest.mark.parametrize("reasoning", ReasoningParser.DetectorMap)
@settings(max_examples=15)
@given(seed=SEEDS)
def test_reasoning(vocabulary, reasoning, seed):
    check(vocabulary, seed, reasoning, None)


def in_one_chain(vocabulary, patch, text, reasoning, tools):
    ids = [*vocabulary.tokenise(text, special=True), 2]
    set_up(patch, incremental=True, patched=True)
    endpoints = Endpoints(vocabulary, reasoning, tools)
    chunks = chunks_of(ids, vocabulary.added(ids), [0, len(ids)], True, "stop")
    return dict(endpoints.chat(chunks, patched=True)[0]), endpoints.events


FILE = 'if a < b:\n    print("Zürich", [a])\n' * 20


@pytest.mark.parametrize("tools", FunctionCallParser.ToolCallParserEnum)
def test_the_samples_are_calls_to_their_parsers(vocabulary, monkeypatch, tools):
    text = CALLS[tools]([("write", {"content": "one two"})], False)
    said, _ = in_one_chain(vocabulary, monkeypatch, text, None, tools)
    assert said["name"].startswith("0 write")
    assert json.loads(said[0])["content"].strip() == "one two"


@pytest.mark.parametrize(
    "reasoning", [name for name in ReasoningParser.DetectorMap if "append" not in name]
)
def test_the_samples_are_thoughts_to_their_parsers(vocabulary, monkeypatch, reasoning):
    text = THOUGHTS.get(reasoning, THINK).format("Hm, well", "")
    said, _ = in_one_chain(vocabulary, monkeypatch, text, reasoning, None)
    assert said["reasoning_content"] == "Hm, well"


@pytest.mark.parametrize("tools", ["qwen25", "hermes", "qwen3_coder", "glm", "glm47", "kimi_k2"])
def test_a_long_chain_gives_few_events(vocabulary, monkeypatch, tools):
    text = THINK.format(FILE, FILE) + CALLS[tools]([("write", {"content": FILE})], False)
    said, events = in_one_chain(vocabulary, monkeypatch, text, "qwen3", tools)
    assert said["reasoning_content"] == said["content"] == json.loads(said[0])["content"] == FILE
    assert events < 30


@given(st.text('ab {"}\n中🙂\N{REPLACEMENT CHARACTER}', max_size=40), st.integers(0, 9))
def test_the_parts_of_the_tokens_make_up_the_text(vocabulary, text, trimmed):
    ids = vocabulary.tokenise(text, special=False)
    assert "".join(split_by_token(vocabulary, ids, text[trimmed:])) == text[trimmed:]
