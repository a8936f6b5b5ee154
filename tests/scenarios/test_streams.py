"""Tool calls, reasoning and multi-byte text that reach a stream in one chain."""

import json

import pytest

from scenarios.pair import assert_long_chains, spans
from scenarios.traffic import TOOLS, tool_call, torn_characters
from support.answers import chat
from support.copier import letters, prompt_for

pytestmark = pytest.mark.slow
LEAD = letters(60, seed=1)
CALLS = f"{tool_call('get', 'Zürich')}\n{tool_call('put', 'b')}"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def calls_of(choice):
    return [(choice[f"name {i}"], json.loads(choice[f"arguments {i}"])) for i in range(2)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("before", "mode"),
    [(f"{LEAD}\n", UNTHINKING), (f"<think>{LEAD}</think>So\n", THINKING)],
    ids=["text", "reasoning"],
)
def test_two_tool_calls_in_one_chain(pair, before, mode, stream):
    request = chat(prompt_for(f"{before}{CALLS}<end>"), 400, tools=TOOLS, stream=stream, **mode)
    (answer,) = pair.same_across(len(before), len(before + CALLS), request)
    (choice,) = answer.exact["choices"]
    assert calls_of(choice) == [("get", {"key": "Zürich"}), ("put", {"key": "b"})]


def test_tool_calls_with_logprobs_for_several_choices(pair):
    request = chat(prompt_for(f"{LEAD}\n{CALLS}<end>"), 250, tools=TOOLS, n=2)
    (answer,), _ = pair.same(request.having(stream=True, logprobs=True, **UNTHINKING))
    assert [calls_of(choice)[1] for choice in answer.exact["choices"]] == [
        ("put", {"key": "b"})
    ] * 2


@pytest.mark.parametrize("mode", [THINKING, UNTHINKING, {"stream_reasoning": False}])
@pytest.mark.parametrize(
    "text",
    [f"<think>{LEAD}</think>An answer", f"{LEAD}<think>Late</think>An answer"],
    ids=["first", "late"],
)
def test_reasoning_and_then_an_answer_in_one_chain(pair, text, mode):
    request = chat(prompt_for(f"{text}<end>"), 200, stream=True, **mode)
    (choice,) = pair.same_across(55, len(text), request)[0].exact["choices"]
    assert choice["text"].endswith("An answer")


def response_items(events):
    items = events[-1]["response"]["output"]
    fields = "type", "name", "arguments", "content"
    return [[item.get(field) for field in fields] for item in items]


def message_blocks(events):
    blocks = {}
    for event in events:
        if start := event.get("content_block"):
            blocks[event["index"]] = [start["type"], start.get("name"), ""]
        elif event["type"] == "content_block_delta":
            parts = map(event["delta"].get, ("text", "thinking", "partial_json"))
            blocks[event["index"]][2] += "".join(filter(None, parts))
    return list(blocks.values())


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_other_apis_assemble_the_same_calls(pair, path):
    prompt = prompt_for(f"<think>{LEAD}</think>So\n{CALLS}<end>")
    functions = [tool["function"] for tool in TOOLS]
    if path == "/v1/responses":
        tools = [{"type": "function", **function} for function in functions]
        body, assemble = {"input": prompt, "max_output_tokens": 300}, response_items
    else:
        tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
        messages = [{"role": "user", "content": prompt}]
        body, assemble = {"messages": messages, "max_tokens": 300}, message_blocks
    body |= {"model": "default", "temperature": 0, "tools": tools}
    with pair.hybrid.steps() as steps:
        wanted, got = (assemble(list(live.server.stream(path, **body))) for live in pair)
    assert got == wanted
    assert [item[1] for item in got if item[1]] == ["get", "put"]
    assert_long_chains(steps)
    assert max(max(step["accept_lengths"]) for step in steps) > len(CALLS)


@pytest.mark.parametrize("stream", [False, True])
def test_chains_that_end_inside_characters(pair, stream):
    request, text, cuts = torn_characters()
    (answer,), steps = pair.same(request.having(stream=stream))
    assert answer.exact["text"].startswith(text)
    assert cuts in spans(steps, answer.info["id"])
