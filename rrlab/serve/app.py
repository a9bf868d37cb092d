"""The gateway's HTTP routes."""

from collections.abc import Awaitable, Callable
from time import perf_counter

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rrlab.hardware.gpu import MB
from rrlab.serve.api_formats import API_FORMATS, RESPONSES_PATH
from rrlab.serve.auth import Authenticator
from rrlab.serve.json_codec import decode_json
from rrlab.serve.metrics import GatewayMetrics
from rrlab.serve.model_names import ModelResolver, list_model_names
from rrlab.serve.request_handler import RequestHandler
from rrlab.serve.responses import build_error_response
from rrlab.serve.worker_pool import WorkerPool

type RouteHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]

METHODS_BY_PATH = dict.fromkeys(API_FORMATS, "POST") | dict.fromkeys(["/v1/models", "/metrics", "/health"], "GET")


class GatewayApp:
    """The routes of the OpenAI API, /metrics and /health. All but /health require authorization."""

    def __init__(
        self,
        pool: WorkerPool,
        resolver: ModelResolver,
        request_handler: RequestHandler,
        metrics: GatewayMetrics,
        authenticator: Authenticator,
    ) -> None:
        self._model_names = list_model_names(pool.experiment)
        self._max_body_mb = pool.experiment.serve.max_body_mb
        self._admission = pool.admission
        self._resolver = resolver
        self._request_handler = request_handler
        self._metrics = metrics
        self._authenticator = authenticator

    def build_application(self) -> web.Application:
        """Return an aiohttp application that serves the routes."""
        application = web.Application(client_max_size=int(self._max_body_mb * MB))
        for path in API_FORMATS:
            application.router.add_post(path, self._require_auth(self._handle_completion))
        application.router.add_get("/v1/models", self._require_auth(self._handle_models))
        application.router.add_get("/metrics", self._require_auth(self._handle_metrics))
        application.router.add_get("/health", self._handle_health)
        application.router.add_route("*", "/{path:.*}", self._require_auth(self._handle_unknown_route))
        return application

    def _reject_invalid_request(self, status_code: int, message: str) -> web.Response:
        self._metrics.count_invalid_request(status_code)
        return build_error_response(status_code, message, "invalid_request_error")

    def _reject_oversized_body(self) -> web.Response:
        return self._reject_invalid_request(413, f"the body is over the limit of {self._max_body_mb:g} MB")

    def _require_auth(self, handler: RouteHandler) -> RouteHandler:
        async def handle_if_authorized(request: web.Request) -> web.StreamResponse:
            failure = self._authenticator.check_headers(request.headers)
            if failure:
                return self._reject_invalid_request(failure.status_code, failure.message)
            return await handler(request)

        return handle_if_authorized

    async def _handle_completion(self, request: web.Request) -> web.StreamResponse:
        arrival_s = perf_counter()
        if (request.content_length or 0) > request.client_max_size:
            return self._reject_oversized_body()
        try:
            body = decode_json(await request.read())
        except web.HTTPRequestEntityTooLarge:  # a chunked body has no Content-Length
            return self._reject_oversized_body()
        except ValueError, RecursionError, web.RequestPayloadError:
            body = None
        if not isinstance(body, dict):
            return self._reject_invalid_request(400, "the body is not a JSON object")
        messages = body.get("messages") or []
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            return self._reject_invalid_request(400, "`messages` must be a list of objects")
        if body.get("background") and request.path == RESPONSES_PATH:
            return self._reject_invalid_request(400, "`background` is not supported: responses cannot be retrieved")
        return await self._request_handler.handle_request(request, body, arrival_s)

    async def _handle_models(self, _request: web.Request) -> web.Response:
        fields = {"object": "model", "created": 0, "owned_by": "rrlab"}
        models = {name: {"id": name, **fields} for name in self._model_names}
        for name in self._resolver.list_adapters():
            models[name] = {"id": name, **fields, "parent": self._model_names[0]}
        return web.json_response({"object": "list", "data": list(models.values())})

    async def _handle_unknown_route(self, request: web.Request) -> web.Response:
        method = METHODS_BY_PATH.get(request.path)
        if method is None:
            message = f"unknown path {request.path!r}; the gateway serves {', '.join(METHODS_BY_PATH)}"
            return self._reject_invalid_request(404, message)
        response = self._reject_invalid_request(405, f"{request.path} accepts {method}, got {request.method}")
        response.headers["Allow"] = method
        return response

    async def _handle_metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render_metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _handle_health(self, request: web.Request) -> web.Response:
        """Respond with 503 if every worker is dead. Only an authorized client gets each worker's status."""
        statuses = {name: mode.worker.status for name, mode in self._admission.modes.items()}
        is_healthy = any(status != "dead" for status in statuses.values())
        body: dict[str, object] = {"status": "ok" if is_healthy else "down"}
        if self._authenticator.check_headers(request.headers) is None:
            body["workers"] = statuses
        return web.json_response(body, status=200 if is_healthy else 503)
