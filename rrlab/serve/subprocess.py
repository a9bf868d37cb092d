"""Run the gateway in a child process, so that a load generator does not share its event loop."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import aiohttp

from rrlab.config.experiment import Experiment
from rrlab.engines.client import Endpoint
from rrlab.engines.process import LOOPBACK_HOST, build_listen_args, find_free_port, read_exit_cause, spawn_supervised
from rrlab.errors import EngineError
from rrlab.serve.auth import read_api_key

STARTUP_POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class GatewayProcess:
    """A running `rrlab serve`. `process` is its supervisor."""

    endpoint: Endpoint
    process: Popen

    async def fetch_worker_states(self, session: aiohttp.ClientSession) -> dict[str, str] | None:
        """Return each worker's status by mode name, or None if the gateway is not listening."""
        try:
            async with session.get(self.endpoint.build_root_url("/health"), headers=self.endpoint.headers) as response:
                health = await response.json()
        except aiohttp.ClientConnectionError:
            return None
        return health["workers"]


@asynccontextmanager
async def start_gateway(
    experiment: Experiment,
    router_path: Path,
    log_path: Path,
    session: aiohttp.ClientSession,
    *,
    lazy: bool = False,
    use_fallbacks: bool = True,
) -> AsyncIterator[GatewayProcess]:
    """Yield a gateway that listens on a free loopback port, and stop it afterwards.

    Args:
        experiment: The experiment, whose file the child process reads again.
        router_path: The router to serve. It need not be certified.
        log_path: The request log. The gateway's messages go to the same path with the suffix .txt.
        session: Used to poll the gateway until it listens.
        lazy: Whether to launch no mode until a request needs it.
        use_fallbacks: Whether the modes' fallbacks apply.

    Raises:
        EngineError: The gateway exited during startup.
    """
    port = find_free_port()
    endpoint = Endpoint(f"http://{LOOPBACK_HOST}:{port}/v1", experiment.model, api_key=read_api_key(experiment))
    messages_path = log_path.with_suffix(".txt")
    command = [sys.executable, "-m", "rrlab", "serve", str(experiment.path)]
    command += ["--router", str(router_path), "--log", str(log_path), *build_listen_args(port), "--allow-unproven"]
    if not use_fallbacks:
        command.append("--no-fallbacks")
    if lazy:
        command.append("--lazy")

    stack = ExitStack()
    try:
        gateway = GatewayProcess(endpoint, stack.enter_context(spawn_supervised(command, messages_path)))
        while await gateway.fetch_worker_states(session) is None:
            if gateway.process.poll() is not None:
                raise EngineError(read_exit_cause(messages_path).removeprefix("rrlab: "))
            await asyncio.sleep(STARTUP_POLL_INTERVAL_S)
        yield gateway
    finally:
        await asyncio.to_thread(stack.close)  # blocks until the gateway has stopped its engines
