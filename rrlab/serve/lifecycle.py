"""Start the gateway, and shut it down gracefully on a signal."""

import asyncio
import gc
import signal
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from time import perf_counter

import aiohttp
import uvloop
from aiohttp import web

from rrlab.config.experiment import Experiment
from rrlab.engines.client import open_session
from rrlab.errors import InputError
from rrlab.serve.app import GatewayApp
from rrlab.serve.auth import API_KEY_VARIABLE, Authenticator, is_loopback, read_api_key
from rrlab.serve.metrics import GatewayMetrics
from rrlab.serve.model_names import ModelResolver
from rrlab.serve.proxy import WorkerSessions
from rrlab.serve.request_handler import RequestHandler
from rrlab.serve.request_log import get_engine_log_directory, open_request_log
from rrlab.serve.routing import RouterManager
from rrlab.serve.worker_pool import WorkerPool
from rrlab.storage.readers import wrap_os_errors

CONNECT_TIMEOUT_S = 10
DRAIN_POLL_INTERVAL_S = 0.02
HANDLER_SHUTDOWN_TIMEOUT_S = 0.5
LISTEN_BACKLOG = 4096


@dataclass(frozen=True)
class GatewayOptions:
    """The settings of one gateway process that the experiment file does not hold."""

    router_path: Path
    host: str
    port: int  # 0 selects a free port
    log_path: Path | None
    allow_unproven: bool
    lazy: bool  # launch no mode until a request needs it


def run_gateway(
    experiment: Experiment, options: GatewayOptions, on_listening: Callable[[str], None] | None = None
) -> None:
    """Serve until SIGINT or SIGTERM. SIGHUP reloads the router.

    Args:
        experiment: The modes and the `[serve]` settings.
        options: The router, address and log.
        on_listening: Called with the API's base URL once requests are accepted.

    Raises:
        InputError: The gateway cannot start with these settings, or a preloaded mode fails to launch.
    """
    api_key = read_api_key(experiment)
    if not api_key and not is_loopback(options.host):
        raise InputError(f"--host {options.host}: is not loopback, so it needs an API key; set {API_KEY_VARIABLE}")
    with suppress(asyncio.CancelledError):
        uvloop.run(_serve_requests(experiment, options, Authenticator(api_key), on_listening))


async def _serve_requests(
    experiment: Experiment,
    options: GatewayOptions,
    authenticator: Authenticator,
    on_listening: Callable[[str], None] | None,
) -> None:
    reload_requested = asyncio.Event()
    _install_signal_handlers(reload_requested)
    async with AsyncExitStack() as stack:
        request_log = None
        engine_log_directory = Path(tempfile.gettempdir(), f"rrlab-{token_hex(8)}")
        if options.log_path:
            inputs = [options.router_path, *experiment.input_paths]
            request_log = stack.enter_context(open_request_log(options.log_path, inputs))
            engine_log_directory = get_engine_log_directory(options.log_path)

        control_session = await stack.enter_async_context(open_session())
        proxy_timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=experiment.serve.timeout_s)
        worker_sessions = WorkerSessions(
            pooled=open_session(timeout=proxy_timeout),
            unpooled=open_session(reuse_connections=False, timeout=proxy_timeout),
        )
        stack.push_async_callback(worker_sessions.close)
        pool = WorkerPool(experiment, control_session, engine_log_directory)
        stack.push_async_callback(pool.close)
        router_manager = RouterManager(pool, options.router_path, options.allow_unproven)
        await router_manager.load_router(preload=not options.lazy)

        resolver = ModelResolver(pool, control_session)
        await resolver.refresh_adapters()

        metrics = GatewayMetrics(pool.admission, lambda: router_manager.failed_reload_count)
        handler = RequestHandler(router_manager, resolver, pool, worker_sessions, metrics, request_log)
        application = GatewayApp(pool, resolver, handler, metrics, authenticator).build_application()
        site, base_url = await _start_site(application, options, stack)
        watchers = [
            asyncio.create_task(pool.watch_workers()),
            asyncio.create_task(router_manager.watch_router_file(reload_requested)),
            asyncio.create_task(router_manager.watch_memory_pressure()),
            asyncio.create_task(resolver.watch_adapters()),
        ]
        gc.freeze()  # otherwise each full collection scans the startup objects, and stalls every open stream
        if on_listening:
            on_listening(base_url)
        try:
            # A watcher ends only by raising. `gather` would cancel them on a signal, but draining needs them.
            failed_watchers, _ = await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
            for watcher in failed_watchers:
                watcher.result()
        finally:
            await site.stop()
            await _drain_requests(handler, experiment.serve.drain_s)
            pool.admission.reject_queued_requests()
            handler.abort_responses()
            await worker_sessions.close()
            for watcher in watchers:
                watcher.cancel()


def _install_signal_handlers(reload_requested: asyncio.Event) -> None:
    """Make SIGINT and SIGTERM cancel the current task, and SIGHUP set `reload_requested`."""
    main_task = asyncio.current_task()
    assert main_task is not None

    def request_shutdown() -> None:
        if not main_task.cancelling():  # a second signal must not interrupt the shutdown
            main_task.cancel()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, request_shutdown)
    loop.add_signal_handler(signal.SIGTERM, request_shutdown)
    loop.add_signal_handler(signal.SIGHUP, reload_requested.set)


async def _start_site(
    application: web.Application, options: GatewayOptions, stack: AsyncExitStack
) -> tuple[web.TCPSite, str]:
    """Start listening, and return the site and the API's base URL. `stack` receives the cleanup."""
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, shutdown_timeout=HANDLER_SHUTDOWN_TIMEOUT_S
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    site = web.TCPSite(runner, options.host, options.port, backlog=LISTEN_BACKLOG)
    with wrap_os_errors(f"{options.host}:{options.port}"):
        await site.start()
    url_host = f"[{options.host}]" if ":" in options.host else options.host
    bound_port = runner.addresses[0][1]
    return site, f"http://{url_host}:{bound_port}/v1"


async def _drain_requests(handler: RequestHandler, timeout_s: float) -> None:
    """Reject new requests, and wait at most `timeout_s` for those in flight to finish."""
    handler.is_stopping = True
    deadline_s = perf_counter() + timeout_s
    while handler.in_flight_count and perf_counter() < deadline_s:
        await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
