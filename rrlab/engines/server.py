"""The lifecycle of a mode's server: launch or attach, readiness, monitoring, sleep and stop."""

import asyncio
import logging
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import aiohttp
import psutil

from rrlab.config.experiment import Experiment
from rrlab.engines.base import Engine, SleepApi
from rrlab.engines.client import Endpoint, GenerationResult, generate_completion, request_completion
from rrlab.engines.kv_pool import complete_kv_pool
from rrlab.engines.launch import (
    build_command,
    build_endpoint,
    build_environment,
    expand_variables,
    find_executable,
    make_mode_error,
    supports_teacher_forcing,
)
from rrlab.engines.plugin_environment import add_plugin_environment
from rrlab.engines.process import (
    build_listen_args,
    find_free_port,
    get_log_path,
    measure_resident_bytes,
    read_exit_cause,
    spawn_supervised,
)
from rrlab.engines.registry import ENGINES, detect_engine, get_engine
from rrlab.engines.teacher_forcing import ForcedOutput, TokenComparison, is_forceable
from rrlab.errors import EngineError, InputError
from rrlab.hardware import gpu
from rrlab.storage.readers import wrap_os_errors
from rrlab.traces.kv_pool import KvPool

logger = logging.getLogger(__name__)

PROBE_BODY = {"messages": [{"role": "user", "content": "Ping"}], "max_tokens": 1, "temperature": 0}
MEMORY_PRESSURE_INTERVAL_S = 0.25
READINESS_INTERVAL_S = 0.1
STATUS_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass(frozen=True)
class ProbeResult:
    """The outcome of a one-token generation. `status_code` is None if there was no HTTP response."""

    status_code: int | None
    error: str | None

    @property
    def is_ok(self) -> bool:
        return self.error is None

    @property
    def is_client_error(self) -> bool:
        """Whether the server is running but rejects the probe, as a model without a chat template does."""
        return self.status_code is not None and 400 <= self.status_code < 500


@dataclass(frozen=True)
class ServerCapabilities:
    """What a running server supports. `cache_salt_field` is the request field that isolates its prefix cache."""

    reports_memory_pressure: bool
    caches_prefixes: bool
    cache_salt_field: str | None

    @property
    def accepts_cache_salt(self) -> bool:
        return self.cache_salt_field is not None

    def build_salt_fields(self, salt: str) -> dict[str, str]:
        """Return the request fields that restrict cache hits to requests with the same `salt`, if there are any."""
        return {self.cache_salt_field: salt} if self.cache_salt_field else {}


class Server:
    """A mode's server. Create one with `attach_server`, `start_server`, `run_server` or `share_with_mode`.

    Attributes:
        mode_name: The mode that it serves.
        endpoint: Where to send requests.
        process: The engine's supervisor, or None if the mode has a `url`.
        log_path: The engine's log, or None if the mode has a `url`.
    """

    def __init__(
        self, experiment: Experiment, mode_name: str, session: aiohttp.ClientSession, endpoint: Endpoint
    ) -> None:
        self.mode_name = mode_name
        self.endpoint = endpoint
        self.process: subprocess.Popen | None = None
        self.log_path: Path | None = None
        self._experiment = experiment
        self._mode = experiment.modes[mode_name]
        self._session = session
        self._launched_engine = get_engine(self._mode.engine) if self._mode.engine else None
        self._process_stack = ExitStack()
        self._stop_task: asyncio.Task[None] | None = None

    @property
    def is_launched(self) -> bool:
        return self.process is not None

    @property
    def has_exited(self) -> bool:
        """Whether rrlab launched the server and its process has ended."""
        return self.process is not None and self.process.poll() is not None

    def share_with_mode(self, mode_name: str) -> Server:
        """Return this server with the request fields of another of its modes. Only the original can stop it."""
        endpoint = replace(build_endpoint(self._experiment, mode_name), url=self.endpoint.url)
        server = Server(self._experiment, mode_name, self._session, endpoint)
        server.process = self.process
        server.log_path = self.log_path
        return server

    async def generate_completion(self, body: dict[str, Any], timeout_s: float | None = None) -> GenerationResult:
        """Stream and time the chat completion `body`. `timeout_s` defaults to `collect.timeout_s`."""
        timeout_s = timeout_s or self._experiment.collect.timeout_s
        return await generate_completion(self._session, self.endpoint, body, timeout_s)

    async def compare_forced_output(
        self, body: dict[str, Any], output: str, output_tokens: int | None, finish_reason: str | None
    ) -> TokenComparison | None:
        """Count the positions of the baseline's greedy `output` at which this mode's top token differs.

        Args:
            body: The chat request.
            output: The baseline's text.
            output_tokens: The number of tokens that the baseline generated.
            finish_reason: The baseline's finish reason.

        Returns:
            None if the engine cannot force outputs, the request or the output cannot be forced, or a call fails.
        """
        body = self.endpoint.apply_request_fields({"model": self.endpoint.model, **body})
        if not supports_teacher_forcing(self._experiment, self.mode_name) or not is_forceable(body):
            return None
        if not output or not output_tokens or finish_reason not in ("stop", "length"):
            return None
        ends_with_eos = finish_reason == "stop" and not body.get("stop") and not body.get("stop_token_ids")
        forced_output = ForcedOutput(output, output_tokens, ends_with_eos)
        try:
            return await get_engine(self._mode.engine).force_output(self._post_json, body, forced_output)
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            logger.debug("mode %r: teacher forcing failed: %s", self.mode_name, self.endpoint.redact(str(error)))
            return None

    async def probe(self, timeout_s: float | None = None) -> ProbeResult:
        """Test whether the server generates. /health is not used, because it passes on a sleeping or broken server."""
        timeout_s = timeout_s or self._experiment.collect.timeout_s
        result, status_code = await request_completion(self._session, self.endpoint, PROBE_BODY, timeout_s)
        return ProbeResult(status_code, result.error)

    async def wait_until_ready(self) -> None:
        """Wait until the server generates with the mode's request fields, or raise an EngineError."""
        deadline_s = monotonic() + self._experiment.collect.start_timeout_s
        while True:
            probe = await self.probe()
            if probe.is_ok:
                return
            if self.log_path is None:
                raise self._make_error(f"the server at {self.endpoint.url} does not generate: {probe.error}")
            if self.has_exited:
                cause = read_exit_cause(self.log_path, self._launched_engine, self.endpoint.secret_values)
                raise self._make_error(f"{self._mode.engine} exited while starting ({cause}); see {self.log_path}")
            if probe.is_client_error or monotonic() > deadline_s:
                raise self._make_error(f"{self._mode.engine} did not become ready ({probe.error}); see {self.log_path}")
            await asyncio.sleep(READINESS_INTERVAL_S)

    async def is_reachable(self) -> bool:
        """Return whether the server accepts a connection, regardless of its response."""
        url = self.endpoint.build_root_url("/health")
        try:
            async with self._session.get(url, timeout=STATUS_TIMEOUT, allow_redirects=False):
                return True
        except (aiohttp.ClientError, TimeoutError) as error:
            return not isinstance(error, aiohttp.ClientConnectorError)

    async def fetch_metrics(self) -> bytes:
        """Return the server's Prometheus page, which is empty if the request fails."""
        url = self.endpoint.build_root_url("/metrics")
        try:
            async with self._session.get(url, timeout=STATUS_TIMEOUT, allow_redirects=False) as response:
                return await response.read()
        except aiohttp.ClientError, TimeoutError:
            return b""

    async def read_memory_pressure(self) -> float | None:
        """Return the share of the KV cache in use, from 0 to 1, or None if the server does not report it."""
        if self._launched_engine and not self._launched_engine.reports_memory_pressure:
            return None
        metrics_page = await self.fetch_metrics()
        engine = self._identify_engine(metrics_page)
        pressure = engine.parse_memory_pressure(metrics_page) if engine else None
        return None if pressure is None else round(min(pressure, 1), 4)

    async def detect_capabilities(self) -> ServerCapabilities:
        """Determine what the server supports, from the mode's settings and the server's metrics."""
        metrics_page = await self.fetch_metrics()
        engine = self._identify_engine(metrics_page)
        reports_memory_pressure = False
        cache_salt_field = None
        if engine:
            reports_memory_pressure = engine.parse_memory_pressure(metrics_page) is not None
            # The server behind a `url` may be an old version, so it is salted only if it has the current metrics.
            if self._launched_engine or reports_memory_pressure:
                cache_salt_field = engine.cache_salt_field
        caches_prefixes = self._detect_prefix_caching(engine, metrics_page)
        return ServerCapabilities(reports_memory_pressure, caches_prefixes, cache_salt_field)

    async def detect_kv_pool(self) -> KvPool:
        """Determine the server's KV pool. For a server at a `url`, only the capacity can be known."""
        metrics_page = await self.fetch_metrics()
        engine = self._identify_engine(metrics_page)
        if engine is None:
            return KvPool()
        if self.log_path is None:
            return engine.parse_kv_pool("", metrics_page)
        with wrap_os_errors(self.log_path):
            reported = engine.parse_kv_pool(self.log_path.read_text(errors="replace"), metrics_page)
        return await asyncio.to_thread(complete_kv_pool, self._experiment, self.mode_name, reported)

    def measure_resident_mb(self) -> float | None:
        """Return a launched engine's resident memory, or None on a machine with a GPU, where it would mislead."""
        if self.process is None or gpu.list_gpus():
            return None
        try:
            return round(measure_resident_bytes(self.process.pid) / gpu.MB)
        except psutil.Error:
            return None

    async def sleep(self) -> None:
        """Make the server release its device memory. Raises an EngineError if the request fails."""
        sleep_api = await self._find_sleep_api()
        await self._call_sleep_api(sleep_api, sleep_api.sleep_path)

    async def wake(self) -> None:
        """Make a sleeping server reload its weights. Raises an EngineError if the request fails."""
        sleep_api = await self._find_sleep_api()
        await self._call_sleep_api(sleep_api, sleep_api.wake_path)

    async def stop(self) -> None:
        """Stop a launched server, and wait until it has exited. Cancelling the wait does not cancel the stop."""
        if self._stop_task is None:
            # An engine takes seconds to exit, during which the event loop must serve other modes.
            self._stop_task = asyncio.create_task(asyncio.to_thread(self._process_stack.close))
        await asyncio.shield(self._stop_task)

    async def _post_json(self, path: str, body: dict[str, Any]) -> Any:
        async with self._session.post(
            self.endpoint.build_root_url(path),
            json=body,
            headers=self.endpoint.headers,
            timeout=aiohttp.ClientTimeout(total=self._experiment.collect.timeout_s),
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            return await response.json()

    def _launch(self, port: int, log_directory: Path) -> None:
        _, *arguments = build_command(self._experiment, self.mode_name)
        executable_path = find_executable(self._experiment, self.mode_name)
        command = [
            executable_path,
            *(expand_variables(argument, self._mode) for argument in arguments),
            *build_listen_args(port),
        ]
        self.log_path = get_log_path(self.mode_name, log_directory)
        env = add_plugin_environment(self._mode.args, build_environment(executable_path, os.environ | self._mode.env))
        with wrap_os_errors(self.log_path):
            supervised_process = spawn_supervised(command, self.log_path, cwd=self._experiment.directory, env=env)
            self.process = self._process_stack.enter_context(supervised_process)

    def _identify_engine(self, metrics_page: bytes) -> Engine | None:
        return self._launched_engine or detect_engine(metrics_page)

    def _detect_prefix_caching(self, engine: Engine | None, metrics_page: bytes) -> bool:
        if self._launched_engine:
            return self._launched_engine.uses_prefix_cache(self._mode.args, self._mode.request)
        if self._mode.prefix_cache is not None:
            return self._mode.prefix_cache
        # Most servers cache prefixes by default, so one that does not report it is assumed to.
        return engine is None or engine.parse_prefix_caching(metrics_page) is not False

    async def _find_sleep_api(self) -> SleepApi:
        """Return the sleep API of the server's engine or, if that is unidentified, of the first engine that has one."""
        identified_engine = self._launched_engine or detect_engine(await self.fetch_metrics())
        for engine in [identified_engine] if identified_engine else ENGINES.values():
            if engine.sleep_api:
                return engine.sleep_api
        raise self._make_error(f"the server at {self.endpoint.url} cannot sleep; remove the mode's `switch`")

    async def _call_sleep_api(self, sleep_api: SleepApi, path: str) -> None:
        try:
            async with self._session.post(
                self.endpoint.build_root_url(path),
                headers=self.endpoint.headers,
                timeout=aiohttp.ClientTimeout(total=self._experiment.collect.start_timeout_s),
                allow_redirects=False,
                raise_for_status=True,
            ):
                pass
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._make_error(f"{path} failed ({error}); it needs {sleep_api.requirement}") from error

    def _make_error(self, cause: str) -> InputError:
        return make_mode_error(self._experiment, self.mode_name, self.endpoint.redact(cause), EngineError)


def attach_server(experiment: Experiment, mode_name: str, session: aiohttp.ClientSession) -> Server:
    """Return the server of a mode that has a `url`, without contacting it.

    Raises:
        InputError: An environment variable that the mode needs is not set.
    """
    return Server(experiment, mode_name, session, build_endpoint(experiment, mode_name))


async def start_server(
    experiment: Experiment, mode_name: str, session: aiohttp.ClientSession, log_directory: Path
) -> Server:
    """Launch a mode's engine or attach to its `url`, and wait until it generates. The caller must stop it.

    Raises:
        InputError: The mode's executable, or an environment variable that it needs, is missing.
        EngineError: The server exited, or did not generate within `collect.start_timeout_s`.
    """
    port = find_free_port()
    server = Server(experiment, mode_name, session, build_endpoint(experiment, mode_name, port))
    try:
        if experiment.modes[mode_name].engine:
            server._launch(port, log_directory)
        await server.wait_until_ready()
    except BaseException:
        await server.stop()
        raise
    return server


@asynccontextmanager
async def run_server(
    experiment: Experiment, mode_name: str, session: aiohttp.ClientSession, log_directory: Path
) -> AsyncIterator[Server]:
    """Yield the result of `start_server`, and stop the server when the block exits."""
    server = await start_server(experiment, mode_name, session, log_directory)
    try:
        yield server
    finally:
        await server.stop()
