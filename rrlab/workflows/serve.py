"""The `serve` command: run the gateway in front of an experiment's modes."""

from collections.abc import Callable
from pathlib import Path

from rrlab.serve.lifecycle import GatewayOptions, run_gateway
from rrlab.storage.readers import PathLike
from rrlab.workflows.experiment import load_experiment


def serve_experiment(
    experiment_path: PathLike,
    router_path: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    log_path: PathLike | None = None,
    allow_unproven: bool = False,
    lazy: bool = False,
    use_fallbacks: bool = True,
    on_listening: Callable[[str], None] | None = None,
) -> None:
    """Serve the OpenAI API until SIGINT or SIGTERM.

    Args:
        experiment_path: The experiment file that defines the modes.
        router_path: The router file. It is reloaded when it changes.
        host: The address to listen on. Any but loopback requires an API key.
        port: The port to listen on; 0 selects a free one.
        log_path: A .jsonl file to which a row is appended for each request.
        allow_unproven: Whether to accept a trained router whose quality is not certified for these modes.
        lazy: Whether to launch no mode until a request needs it.
        use_fallbacks: Whether the modes' fallbacks apply.
        on_listening: Called with the API's base URL once requests are accepted.

    Raises:
        InputError: The experiment, router or address is unusable.
        StorageError: `log_path` is an input, or holds anything but a gateway's log.
        EngineError: A preloaded mode fails to launch.
    """
    experiment = load_experiment(experiment_path)
    if not use_fallbacks:
        modes = {name: mode.model_copy(update={"fallback": None}) for name, mode in experiment.modes.items()}
        experiment = experiment.replace_modes(modes)
    options = GatewayOptions(
        router_path=Path(router_path),
        host=host,
        port=port,
        log_path=None if log_path is None else Path(log_path),
        allow_unproven=allow_unproven,
        lazy=lazy,
    )
    run_gateway(experiment, options, on_listening)
