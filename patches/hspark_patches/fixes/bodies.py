"""Gives a 400 for a field of the wrong type, where SGLang's request models fail on it.

Their validators read fields such as `response_format` before the types are checked, and the client
gets a bare 500. This goes when they check first.
"""

import traceback
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from sglang.srt.entrypoints.http_server import app, validation_exception_handler

from sglang_hspark.hooks import Hook


@app.exception_handler(AttributeError)
@app.exception_handler(TypeError)
async def _refuse(request: Request, error: Exception) -> Any:
    frames = traceback.extract_tb(error.__traceback__)
    if not any(frame.name == "validate_python" for frame in frames):  # pydantic's way in
        raise error
    cause = f"a field has the wrong type: {error}, in `{frames[-1].line}`"
    errors = [{"type": "type_error", "loc": ("body",), "msg": cause}]
    return await validation_exception_handler(request, RequestValidationError(errors))


HOOKS: list[Hook] = []
