"""Run jobs in this process, on this machine's cores, or on a running Ray cluster."""

import logging
import signal
import socket
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

from rrlab.errors import ExecutorError, InputError
from rrlab.process_pool import run_job, run_jobs_in_parallel

MAX_RETRIES = 3  # of a job whose worker process died
CONNECT_TIMEOUT_S = 5


class Executor(Protocol):
    """Runs independent jobs, each a picklable function without arguments."""

    def run_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> Generator[Result]:
        """Yield the result of each of `jobs`, in order. Close the generator if it is not exhausted."""
        ...


class LocalExecutor:
    """Runs jobs one at a time in this process."""

    def run_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> Generator[Result]:
        """Yield the result of each of `jobs`, running it when the result is requested."""
        return (run_job(job) for job in jobs)


class ProcessExecutor:
    """Runs jobs in parallel on this machine's cores."""

    def run_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> Generator[Result]:
        """Yield the result of each of `jobs`, as `run_jobs_in_parallel` does."""
        return run_jobs_in_parallel(jobs)


class RayExecutor:
    """Runs jobs in parallel on the Ray cluster that `connect_ray_cluster` connected to.

    Attributes:
        node_resources: The resources of each live node, such as {"CPU": 8.0, "GPU": 1.0}.
    """

    def __init__(self, address: str) -> None:
        import ray

        self._address = address
        self.node_resources: list[dict[str, float]] = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def can_add_gpu_nodes(self) -> bool:
        """Return whether the cluster's autoscaler is configured to start nodes that have GPUs."""
        [max_gpu_count] = self.run_jobs([_read_max_gpu_count], num_cpus=0)
        return max_gpu_count > 0

    def run_jobs[Result](self, jobs: Sequence[Callable[[], Result]], **ray_options: Any) -> Generator[Result]:
        """Yield the result of each of `jobs`, in order. After a failure, the other jobs still run to completion.

        Args:
            jobs: The functions to call.
            **ray_options: Ray's task options for each job, such as `num_gpus`.

        Raises:
            InputError: If a job raised it.
            ExecutorError: If a job's worker died on every attempt, or cannot import a module.
        """
        import ray

        remote_function = ray.remote(run_job).options(max_retries=MAX_RETRIES, **ray_options)
        futures = [remote_function.remote(job) for job in jobs]
        try:
            for future in futures:
                yield ray.get(future)
        except ray.exceptions.RayError as error:
            ray.wait(futures, num_returns=len(futures))
            cause = getattr(error, "cause", error)
            if isinstance(cause, InputError):
                raise cause from None
            if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(cause, ImportError):
                raise  # a bug in the job, which needs its traceback
            reason = str(cause).strip().rpartition("\n")[2]
            raise ExecutorError(f"Ray cluster {self._address}: a worker could not finish its job ({reason})") from error


def _read_max_gpu_count() -> int:
    """Return the GPU limit that the autoscaler has published, or 0. A ray:// client can read it only in a job."""
    from ray._private.state import state  # Ray has no public call for this.

    return (state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


def _parse_address(address: str) -> tuple[str, int] | None:
    """Return the host and port in `address`, or None for "auto"."""
    if address == "auto":
        return None
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal():
        raise ExecutorError(
            f"Ray address {address!r} is neither HOST:PORT nor auto; start a cluster with `ray start --head`"
        )
    return host.strip("[]"), int(port)


def _initialize_ray(address: str, endpoint: tuple[str, int] | None) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if endpoint:  # Ray itself retries an unreachable address for minutes
            socket.create_connection(endpoint, timeout=CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ExecutorError(f"Ray address {address}: cannot join a cluster ({reason})") from error
    # Ray's own handler dumps a stack trace. Only the main thread may set a handler.
    if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)


@contextmanager
def connect_ray_cluster(address: str) -> Iterator[RayExecutor]:
    """Connect to the Ray cluster at `address`, which is HOST:PORT or "auto". An open connection is reused and kept.

    Raises:
        ExecutorError: If Ray is not installed, or `address` is malformed or unreachable.
    """
    if not find_spec("ray"):
        raise ExecutorError(f"Ray address {address}: Ray is not installed; install rrlab[ray] here and on every node")
    import ray

    endpoint = _parse_address(address)
    was_connected = ray.is_initialized()
    if not was_connected:
        _initialize_ray(address, endpoint)
    try:
        yield RayExecutor(address)
    finally:
        if not was_connected:
            ray.shutdown()


def create_local_executor(runs_user_code: bool) -> Executor:
    """Return an executor for this machine. A user's code stays in this process, since it may not survive a fork."""
    return LocalExecutor() if runs_user_code else ProcessExecutor()


@contextmanager
def open_executor(address: str | None, runs_user_code: bool) -> Iterator[Executor]:
    """Yield the executor of `create_local_executor` if `address` is None, and else that of `connect_ray_cluster`."""
    if address is None:
        yield create_local_executor(runs_user_code)
    else:
        with connect_ray_cluster(address) as executor:
            yield executor
