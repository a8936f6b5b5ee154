"""Request files, and the texts that a calibration is fitted on."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sglang_hspark.errors import InputError
from sglang_hspark.replay.files import Text, Trace, read_lines, text_lines

PIECE = 2048  # tokens; plain text is read as answers of this length


class Request(msgspec.Struct, kw_only=True):
    """A conversation for the model's chat template, or a `prompt` to be continued as it is."""

    id: Any = None
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reference: str | None = None  # an answer, which only `calibrate` reads

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("a request needs either `messages` or `prompt`")
        for message in self.messages or []:
            if "role" not in message or not {"content", "tool_calls"} & set(message):
                raise ValueError("a message needs `role` and `content`")

    def prompt_ids(self, tokenizer: Any) -> list[int]:
        if self.messages is None:
            return tokenizer.encode(self.prompt)
        try:
            chat = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template failed ({error})") from error
        return chat["input_ids"]


def read_texts(path: Path, tokenizer: Callable[[], Any]) -> list[Text]:
    """Traces or answered requests from a .jsonl file, else plain text."""

    def encode(text: str) -> list[int]:
        return tokenizer().encode(text, add_special_tokens=False)

    def parse(line: str) -> Text:
        fields = msgspec.json.decode(line, type=dict)
        if "output_ids" in fields:
            trace = msgspec.convert(fields, Trace)
            return Text(trace.prompt_ids, trace.output_ids)
        request = msgspec.convert(fields, Request)
        if not request.reference:
            raise ValueError("it is neither a trace nor a request with a `reference`")
        return Text(request.prompt_ids(tokenizer()), encode(request.reference))

    if {".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}:
        return list(read_lines(path, parse).values())
    if not (text := "".join(text_lines(path))).strip():
        raise InputError(f"{path} is empty")
    ids = encode(text)
    return [Text([], ids[at : at + PIECE]) for at in range(0, len(ids), PIECE)]
