"""The pre-call hook of the LiteLLM export.

rrlab never imports this module. `rrlab.export.litellm` copies it into each export, without this docstring and with the
sources of its rrlab imports instead of those imports. It must therefore be valid Python 3.10.
"""

import asyncio
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import litellm
from litellm.integrations.custom_logger import CustomLogger

from rrlab.features.extraction import Encoder, parse_task_header
from rrlab.features.request_routing import create_request_route
from rrlab.features.responses_api import convert_responses_request
from rrlab.features.token_encoder import make_token_encoder


class HookTokenizer(TypedDict):
    """The served model's tokenizer. `file` is in the directory of the hook."""

    file: str
    template: str
    tool_template: str | None
    special: dict[str, str]


class Hook(CustomLogger):  # type: ignore[misc]
    """Sends each request for `model` to the deployment of the mode that `route_request` chooses.

    A request with `previous_response_id` goes to the deployment that stores that response.
    """

    def __init__(
        self,
        route: Callable[..., str],
        route_early: Callable[..., str | None] | None,
        route_chat: Callable[..., str] | None,
        feature_names: Collection[str],
        model: str,
        deployments: dict[str, str],
        tokenizer: HookTokenizer | None,
    ) -> None:
        super().__init__()
        token_encoder: Any = _load_token_encoder(tokenizer) if tokenizer else None
        self._route_request = create_request_route(route, route_early, route_chat, feature_names, lambda: token_encoder)
        # Tokenizing would stall the proxy's open streams. One thread keeps the requests in arrival order.
        self._executor = ThreadPoolExecutor(1) if tokenizer else None
        self._model = model
        self._deployments = deployments
        # A request's task ends with its response, whether that succeeds or fails, so live tasks give the concurrency.
        self._request_tasks: weakref.WeakSet[Any] = weakref.WeakSet()

    async def async_pre_call_hook(
        self, user_api_key_dict: object, cache: object, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        if data.get("model") != self._model:
            return data
        self._request_tasks.add(asyncio.current_task())
        headers = data.get("proxy_server_request", {}).get("headers", {})
        body = convert_responses_request(data) if call_type in ("responses", "aresponses") else data
        route_body = partial(
            self._route_request,
            body,
            task=parse_task_header(headers.get("x-rrlab-task")),
            concurrency=sum(not task.done() for task in self._request_tasks),
        )
        if self._executor:
            mode = await asyncio.get_running_loop().run_in_executor(self._executor, route_body)
        else:
            mode = route_body()
        stored_deployment = _find_response_deployment(data.get("previous_response_id"), user_api_key_dict)
        is_pinned = stored_deployment in self._deployments.values()
        data["model"] = stored_deployment if is_pinned else self._deployments[mode]
        return data


def _find_response_deployment(response_id: object, credentials: object) -> str | None:
    """Return the name of the deployment that gave the response `response_id`, which the proxy encodes in that ID."""
    if not isinstance(response_id, str):
        return None
    # The proxy imports the hook before it has created its router.
    from fastapi import HTTPException
    from litellm.proxy.hooks.responses_id_security import ResponsesIDSecurity
    from litellm.proxy.proxy_server import llm_router
    from litellm.responses.utils import ResponsesAPIRequestUtils

    # This decrypts the ID, unless the proxy's own hook already has. That hook rejects the ID of another user.
    with suppress(HTTPException):
        response_id = ResponsesIDSecurity().authorize_response_id(response_id, credentials)
    model_id = ResponsesAPIRequestUtils.get_model_id_from_response_id(response_id)
    deployment = llm_router.get_deployment(model_id) if model_id else None
    return deployment.model_name if deployment else None


def _load_token_encoder(settings: HookTokenizer) -> Encoder:
    vocabulary = Path(__file__).with_name(settings["file"]).read_text(encoding="utf-8")
    tokenizer = litellm.create_tokenizer(vocabulary)["tokenizer"]
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return make_token_encoder(tokenizer, settings["template"], settings["special"], settings["tool_template"])
