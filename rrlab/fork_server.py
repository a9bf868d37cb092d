"""Import a slow library in another process while this one imports the rest, and call its functions there.

The server forks one child for each call, so calls run in parallel, and forked workers of this process can make them
too. Without a server, a call runs in the calling process. Unlike the fork server of `multiprocessing`, this one never
imports the main module.
"""

import gc
import os
import pkgutil
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from rrlab.process_pool import count_usable_workers, detach_worker, prepare_fork

_control_socket: socket.socket | None = None  # Each call sends its own connection over it.
_server_id: int | None = None


@contextmanager
def run_fork_server(warm_up_path: str) -> Iterator[None]:
    """Serve the block's calls from a process that first calls the function at `warm_up_path`, a `module:name` path.

    No server starts on one core, or once NumPy is imported: few imports are then left to overlap with the server's.
    """
    global _control_socket, _server_id
    if "numpy" in sys.modules or count_usable_workers() == 1:
        yield
        return
    parent_id = os.getpid()
    _control_socket, server_socket = socket.socketpair()
    try:
        with server_socket, prepare_fork(), suppress(OSError):  # Without a server, each call falls back.
            _server_id = os.fork()
            if not _server_id:
                _control_socket.close()
                _serve_calls(server_socket, warm_up_path, parent_id)
        yield
    finally:
        stop_fork_server()


def stop_fork_server() -> None:
    """Stop the server, if there is one, which frees its memory. Later calls run in this process."""
    global _control_socket, _server_id
    if _control_socket is not None:
        _control_socket.close()
    if _server_id:
        with suppress(ChildProcessError, ProcessLookupError):  # If SIGCHLD is ignored, the kernel reaps it.
            os.kill(_server_id, signal.SIGKILL)
            os.waitpid(_server_id, 0)
    _control_socket = None
    _server_id = None


def preload_function(function_path: str) -> None:
    """Import the function at `function_path` into this process, unless a server calls it."""
    if _control_socket is None:
        pkgutil.resolve_name(function_path)


def start_call(function_path: str, *args: object) -> Callable[[], Any]:
    """Start to call the function at `function_path` with `args`, and return a function that waits for its result.

    The function must have no side effect: if the server fails, the call is repeated in this process, where any
    exception then has its traceback.
    """

    def call_locally() -> Any:
        return pkgutil.resolve_name(function_path)(*args)

    if _control_socket is None:
        return call_locally
    try:
        connection = _open_connection(_control_socket)
        connection.send((function_path, args))
    except OSError:
        return call_locally

    def wait_for_result() -> Any:
        with connection, suppress(EOFError, OSError):
            return connection.recv()
        return call_locally()

    return wait_for_result


def _open_connection(control_socket: socket.socket) -> Connection:
    own_socket, child_socket = socket.socketpair()
    with own_socket, child_socket:
        socket.send_fds(control_socket, [b"\0"], [child_socket.fileno()])
        return Connection(own_socket.detach())


def _reap_children(*_: object) -> None:
    """Wait for the children that have ended. Ignoring SIGCHLD would drop their CPU time from this command's."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve_calls(control_socket: socket.socket, warm_up_path: str, parent_id: int) -> NoReturn:
    """Fork a child for each connection. Neither process may return into the caller's stack, whatever it raises."""
    try:
        detach_worker(parent_id)
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Threads do not survive a fork.
        gc.disable()
        pkgutil.resolve_name(warm_up_path)()
        gc.enable()
        gc.freeze()
        signal.signal(signal.SIGCHLD, _reap_children)
        server_id = os.getpid()
        while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
            with Connection(descriptors[0]) as connection:
                if not os.fork():
                    detach_worker(server_id)
                    function_path, args = connection.recv()
                    connection.send(pkgutil.resolve_name(function_path)(*args))
                    break
    finally:
        os._exit(0)
