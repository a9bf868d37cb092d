"""Error responses in the format of the OpenAI API."""

import json

from aiohttp import web


def build_error_response(
    status_code: int, message: str, error_type: str, headers: dict[str, str] | None = None
) -> web.Response:
    """Return a JSON response that reports an error."""
    return web.json_response(
        text=json.dumps(build_error_body(message, error_type)), status=status_code, headers=headers
    )


def build_error_body(message: str, error_type: str) -> dict[str, object]:
    """Return the JSON object that reports an error, in a response or in a stream."""
    return {"error": {"message": message, "type": error_type, "param": None, "code": error_type}}
