"""Run independent jobs on this machine's cores.

The workers are forked. They therefore import nothing again, share the parent's arrays, never run the user's script,
and accept jobs that cannot be pickled. Where forking is unsafe or impossible, the jobs run in this process.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from rrlab.progress import suppress_progress

PR_SET_PDEATHSIG = 1  # from linux/prctl.h
MAX_OOM_SCORE = 1000

logger = logging.getLogger(__name__)

_is_in_job: ContextVar[bool] = ContextVar("is_in_job", default=False)
_worker_jobs: Sequence[Callable[[], Any]] = ()


def run_job[Result](job: Callable[[], Result]) -> Result:
    """Call `job`, which then reports no progress and starts no workers of its own."""
    token = _is_in_job.set(True)
    try:
        with suppress_progress():
            return job()
    finally:
        _is_in_job.reset(token)


def run_jobs_in_parallel[Result](jobs: Sequence[Callable[[], Result]]) -> Generator[Result]:
    """Yield the result of each of `jobs`, in order. Close the generator to stop the remaining jobs.

    A job must return a picklable result and have no side effect in memory. If a worker dies, as when memory runs out,
    the unfinished jobs run again in this process.
    """
    worker_count = min(count_usable_workers(), len(jobs))
    completed_count = 0
    if worker_count > 1:
        with closing(_run_in_workers(jobs, worker_count)) as results:
            for result in results:
                completed_count += 1
                yield result
    for job in jobs[completed_count:]:
        yield run_job(job)


@contextmanager
def start_job[Result](job: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Run `job` in one worker during the block, and yield a function that waits for its result, at most once.

    The conditions on `job` are those of `run_jobs_in_parallel`. If no worker can start, or if it fails, the yielded
    function calls `job` in this process.
    """
    if count_usable_workers() == 1:
        yield job
        return
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_send_job_result, args=(job, sender, os.getpid()))

    def wait_for_result() -> Result:
        with suppress(EOFError, OSError):
            return receiver.recv()
        return job()

    try:
        with sender, prepare_fork(), suppress(OSError):
            worker.start()
        yield wait_for_result
    finally:
        if worker.pid:
            worker.kill()
            worker.join()
        receiver.close()


def _send_job_result(job: Callable[[], object], sender: Connection, parent_id: int) -> None:
    detach_worker(parent_id)
    with suppress(Exception):  # The parent repeats the job, and so raises the exception itself.
        sender.send(run_job(job))


def count_usable_workers() -> int:
    """Return the number of workers that the CPU affinity and the memory allow, or 1 if forking is unsafe."""
    if sys.platform != "linux" or _is_in_job.get() or multiprocessing.parent_process():
        return 1
    # A thread that is computing may hold a lock, which nothing would release in a worker.
    if [thread for thread in threading.enumerate() if not thread.daemon] != [threading.current_thread()]:
        return 1
    # A worker is assumed to need as much memory as this process holds.
    memory_limit = psutil.virtual_memory().available // psutil.Process().memory_info().rss
    return max(min(os.process_cpu_count() or 1, memory_limit), 1)


def release_free_memory() -> None:
    """Return the free pages of the C heap to the operating system. glibc keeps those that lie between used ones."""
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heap(0)


def _run_in_workers[Result](jobs: Sequence[Callable[[], Result]], worker_count: int) -> Generator[Result]:
    """Yield the results of `jobs` until all are complete, or a worker dies or cannot be started."""
    release_free_memory()  # A worker would copy the free pages that it reuses.
    context = multiprocessing.get_context("fork")
    try:
        pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (jobs, os.getpid()))
    except (OSError, NotImplementedError) as error:  # The system has no semaphores.
        logger.debug("Cannot create a process pool, so the jobs run in this process: %s", error)
        return
    try:
        try:
            with prepare_fork():
                futures = [pool.submit(_run_worker_job, index) for index in range(len(jobs))]
        except (OSError, RuntimeError) as error:  # The system refused a process or a thread.
            logger.debug("Cannot start a worker, so the jobs run in this process: %s", error)
            pool.kill_workers()
            return
        for future in futures:
            yield future.result()
    except BrokenProcessPool:
        logger.warning("A worker process died, perhaps for lack of memory. Continuing on one core.")
    except BaseException:
        pool.kill_workers()
        raise
    finally:
        pool.shutdown()


@contextmanager
def _defer_signal(signal_number: int) -> Iterator[None]:
    """Handle the signal after the block. During a fork, Python would discard the exception of its handler."""
    is_pending = threading.Event()
    previous_handler = signal.getsignal(signal_number)
    if not callable(previous_handler):
        yield
        return
    signal.signal(signal_number, lambda *_: is_pending.set())
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
        if is_pending.is_set():
            signal.raise_signal(signal_number)


@contextmanager
def prepare_fork() -> Iterator[None]:
    """Defer interrupts, and limit the workers to one thread each, since OpenMP's threads do not survive a fork."""
    with _defer_signal(signal.SIGINT), _defer_signal(signal.SIGTERM), threadpool_limits(1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        yield


def _initialize_worker(jobs: Sequence[Callable[[], Any]], parent_id: int) -> None:
    global _worker_jobs
    _worker_jobs = jobs
    detach_worker(parent_id)


def detach_worker(parent_id: int) -> None:
    """Prepare a process that `parent_id` has just forked: it ignores interrupts, and dies with its parent."""
    gc.freeze()  # A collection would copy every page that holds one of the parent's objects.
    signal.set_wakeup_fd(-1)  # It belongs to the parent's event loop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:  # The parent died before the previous call.
        os._exit(1)
    with suppress(OSError):  # When memory runs out, the kernel should kill a worker and not the parent.
        Path("/proc/self/oom_score_adj").write_text(str(MAX_OOM_SCORE))


def _run_worker_job(index: int) -> Any:
    return run_job(_worker_jobs[index])
