"""The one reader of request files, which `record`, `calibrate` and `bench` share."""

import gzip
import json

import pytest

from sglang_hspark.errors import InputError
from sglang_hspark.replay.requests import Request, read_requests, read_texts

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Où?")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SPOKEN = [
    {"from": speaker, "value": value}
    for speaker, value in [("human", "Hi"), ("GPT", "Hello"), ("User ", "Où?"), ("gpt", "Ici")]
]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
FORMS = {
    "chat": {"id": "x", "messages": MESSAGES, "reference": "Ici", "model": "m"},
    "batch": {"custom_id": "x", "url": "/v1", "body": {"messages": MESSAGES, "reference": "Ici"}},
    "sharegpt": {"id": "x", "conversations": [{"from": "system", "value": "Be brief."}, *SPOKEN]},
    "sharegpt with a system field": {"id": "x", "system": "Be brief.", "conversations": SPOKEN},
}
LAYOUTS = {
    "lines": lambda objects: "\n\n".join(map(json.dumps, objects)),
    "array": lambda objects: json.dumps(objects, indent=2, ensure_ascii=False),
}


def read(tmp_path, *objects):
    (tmp_path / "a").write_text(LAYOUTS["lines"](objects))
    return list(read_requests(tmp_path / "a").values())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_request(tmp_path, form, layout, pack):
    text = "\ufeff\n" + LAYOUTS[layout]([FORMS[form]] * 2)
    (tmp_path / "a").write_bytes(pack(text.replace("\n", "\r\n").encode()))
    wanted = Request(id="x", messages=MESSAGES, reference="Ici")
    assert list(read_requests(tmp_path / "a").values()) == [wanted] * 2


@pytest.mark.parametrize(
    "prediction", ["ab", {"type": "content", "content": "ab"}, {"content": PARTS}]
)
def test_parts_are_joined_and_the_newer_limit_wins(tmp_path, prediction):
    ask = {"messages": [{"role": "user", "content": PARTS}], "prediction": prediction}
    (request,) = read(tmp_path, ask | {"max_tokens": 9.0, "max_completion_tokens": "7"})
    assert (request.messages[0]["content"], request.prediction) == ("ab", "ab")
    assert request.sampling(1024)["max_new_tokens"] == 7


def test_a_conversation_without_a_user_is_left_out(tmp_path):
    chats = [{"conversations": turns} for turns in ([], SPOKEN[1:2], SPOKEN[:1])]
    assert read(tmp_path, *chats) == [Request(messages=MESSAGES[1:2])]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"input": "Hi"}, "needs either"),
        ({"conversations": [{"from": "human"}]}, "`value`"),
        ({"conversations": [{"from": "humain", "value": "Hi"}]}, "from 'humain'"),
        ({"prompt": "Hi", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "Hi", "prediction": {"type": "content"}}, "`content`"),
        ({"messages": [{"role": "user", "content": 5}]}, "neither text nor"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("Hi", "Expected `object`"),
    ],
)
def test_a_bad_request_is_named_with_its_cause(tmp_path, layout, bad, cause):
    (tmp_path / "a").write_text(LAYOUTS[layout]([FORMS["chat"], bad]))
    place = {"lines": "line 3", "array": "item 2"}[layout]
    with pytest.raises(InputError, match=f"a, {place}: .*{cause}"):
        read_requests(tmp_path / "a")


def test_calibrate_reads_sharegpts_answers_and_other_json_as_text(tmp_path, reference):
    def answers(objects):
        (tmp_path / "a.json").write_text(json.dumps(objects))
        texts = read_texts(tmp_path / "a.json", lambda: reference.tokenizer)
        return [reference.tokenizer.decode(text.output_ids) for text in texts]

    assert answers([FORMS["sharegpt"], {"conversations": SPOKEN[:1]}]) == ["Ici"]
    assert answers([{"a": 1}]) == ['[{"a": 1}]']
