"""Request files in OpenAI's and ShareGPT's forms, and the texts that a calibration is fitted on."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from sglang_hspark.errors import InputError
from sglang_hspark.replay.files import Text, Trace, read_lines, text_lines

PIECE = 2048  # tokens; plain text is read as answers of this length
SPEAKERS = {  # ShareGPT's names for each role
    "system": ["system"],
    "user": ["human", "user"],
    "assistant": ["gpt", "assistant", "chatgpt", "bing", "bard", "function_call"],
    "tool": ["tool", "observation"],
}

Limit = Annotated[int, msgspec.Meta(ge=1)]
Entry = TypeVar("Entry")


class Place(NamedTuple):
    path: Path
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class Part(msgspec.Struct):
    type: str
    text: str = ""


class Prediction(msgspec.Struct):
    content: str | list[Part]


class Turn(msgspec.Struct, rename={"speaker": "from"}):
    speaker: str
    value: str

    @property
    def role(self) -> str:
        for role, names in SPEAKERS.items():
            if self.speaker.strip().lower() in names:
                return role
        raise ValueError(f"a turn is from {self.speaker!r}, not from human, gpt, system or tool")


class Conversation(msgspec.Struct):
    conversations: list[Turn]
    system: str | None = None


class Request(msgspec.Struct, kw_only=True):
    """A conversation for the model's chat template, or a `prompt` to be continued as it is."""

    id: Any = None
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: str | list[str] | None = None
    prediction: str | Prediction | None = None
    reference: str | None = None  # an answer, which only `calibrate` reads

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("a request needs either `messages`, `prompt` or `conversations`")
        for message in self.messages or []:
            if "role" not in message or not {"content", "tool_calls"} & set(message):
                raise ValueError("a message needs `role` and `content`")
            message["role"] = str(message["role"]).strip().lower()
            content = message.get("content")
            message["content"] = _text_of("" if content is None else content)
        if isinstance(self.prediction, Prediction):
            self.prediction = _text_of(self.prediction.content)

    def prompt_ids(self, tokenizer: Any, place: Place) -> list[int]:
        if self.messages is None:
            return tokenizer.encode(self.prompt)
        options = self.chat_template_kwargs or {}
        try:
            chat = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"{place}: the chat template failed ({error})") from error
        return chat["input_ids"]

    def sampling(self, usual_limit: int) -> dict[str, Any]:
        """As /generate takes it, for a greedy answer."""
        limit = self.max_completion_tokens or self.max_tokens or usual_limit
        return {"temperature": 0, "max_new_tokens": limit, "stop": self.stop}


def _text_of(content: Any) -> str:
    try:
        parts = msgspec.convert(content, str | list[Part])
    except ValueError as error:
        raise ValueError(f"a `content` is neither text nor a list of parts ({error})") from error
    if isinstance(parts, str):
        return parts
    if others := [part.type for part in parts if part.type != "text"]:
        raise ValueError(f"a `content` has a part of type {others[0]}; only text is read")
    return "".join(part.text for part in parts)


def _request_of(fields: dict[str, Any]) -> Request | None:
    """None for a conversation in which no user speaks, as in some of ShareGPT's own."""
    if isinstance(body := fields.get("body"), dict):  # a line for the batch API
        fields = {"id": fields.get("custom_id"), **body}
    if "conversations" in fields and not {"messages", "prompt"} & set(fields):
        chat = msgspec.convert(fields, Conversation)
        turns = [("system", chat.system)] if chat.system else []
        turns += [(turn.role, turn.value) for turn in chat.conversations]
        if "user" not in dict(turns):
            return None
        answer = turns.pop()[1] if turns[-1][0] == "assistant" else None
        messages = [{"role": role, "content": content} for role, content in turns]
        fields = {"reference": answer, **fields, "messages": messages}
    return msgspec.convert(fields, Request, strict=False)  # 20.0 and "20" are limits too


def _read(path: Path, parse: Callable[[dict[str, Any]], Entry | None]) -> dict[Place, Entry]:
    """The objects of a JSON array, or of the lines of a file."""
    if next((line for line in text_lines(path) if line.strip()), "").lstrip().startswith("["):
        unit, parsed = "item", _read_array(path, parse)
    else:
        decode = msgspec.json.Decoder(dict).decode
        unit, parsed = "line", read_lines(path, lambda line: parse(decode(line)))
    kept = {Place(path, unit, at): one for at, one in parsed.items() if one is not None}
    if not kept:
        raise InputError(f"{path} holds no request")
    return kept


def _read_array(path: Path, parse: Callable[[dict[str, Any]], Entry]) -> dict[int, Entry]:
    text, parsed = "".join(text_lines(path)), {}
    where = str(path)
    try:
        for number, item in enumerate(msgspec.json.decode(text, type=list), start=1):
            where = str(Place(path, "item", number))
            parsed[number] = parse(msgspec.convert(item, dict))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from error
    return parsed


def read_requests(path: Path) -> dict[Place, Request]:
    return _read(path, _request_of)


def _answered(fields: dict[str, Any]) -> Trace | Request | None:
    if "output_ids" in fields:
        return msgspec.convert(fields, Trace)
    request = _request_of(fields)
    if request and request.reference:
        return request
    if "conversations" in fields:  # one may end on a question
        return None
    raise ValueError("it is neither a trace nor a request with a `reference`")


def _holds_answers(path: Path) -> bool:
    """Other JSON is as good a plain text as any."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if ".json" in suffixes:
        keys = '"conversations"', '"reference"'
        return any(key in line for line in text_lines(path) for key in keys)
    return bool({".jsonl", ".ndjson"} & suffixes)


def read_texts(path: Path, tokenizer: Callable[[], Any]) -> list[Text]:
    """Traces or answered requests, else plain text."""

    def encode(text: str | None) -> list[int]:
        return tokenizer().encode(text, add_special_tokens=False)

    if _holds_answers(path):
        return [
            Text(one.prompt_ids(tokenizer(), place), encode(one.reference))
            if isinstance(one, Request)
            else Text(one.prompt_ids, one.output_ids)
            for place, one in _read(path, _answered).items()
        ]
    if not (text := "".join(text_lines(path))).strip():
        raise InputError(f"{path} is empty")
    ids = encode(text)
    return [Text([], ids[at : at + PIECE]) for at in range(0, len(ids), PIECE)]
