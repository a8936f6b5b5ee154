"""What a request may ask of its drafting, in `custom_params`. None of it changes the output."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

PREDICTION = "prediction"
LONGEST_PREDICTION = 32768  # tokens
LEAD_IN = 8  # of the prompt's last tokens, which are put before a prediction

Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class RequestOptions(msgspec.Struct, frozen=True):
    copy: bool = msgspec.field(default=True, name="hspark_copy")
    speculation: bool = msgspec.field(default=True, name="hspark_speculation")
    labels: bool = msgspec.field(default=False, name="hspark_labels")
    prediction: list[Token] = []  # text has been tokenised by now

    @classmethod
    def of(cls, custom_params: Mapping[str, Any] | None) -> "RequestOptions":
        """Raises a ValueError that names the field at fault. A key that does not start with
        `hspark` is somebody else's, such as a logit processor's."""
        try:
            given = msgspec.convert(custom_params or {}, dict[str, Any])
            for key in given:
                if key.lower().startswith("hspark") and key not in cls.__struct_encode_fields__:
                    valid = ", ".join(cls.__struct_encode_fields__)
                    raise ValueError(f"Invalid custom_params: {key!r} is none of {valid}.")
            return msgspec.convert({k: v for k, v in given.items() if v is not None}, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"Invalid custom_params: {error}.") from error


DEFAULT_OPTIONS = RequestOptions()


def prediction_room(context: int) -> int:
    """Of a history. No output is longer than the context, and a separator follows."""
    return LEAD_IN + min(context, LONGEST_PREDICTION) + 1
