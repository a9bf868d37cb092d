"""The active router: loading and reloading its file, and computing the features that it was trained on."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from rrlab.config.servers import include_fallbacks
from rrlab.engines.registry import get_engine
from rrlab.engines.server import MEMORY_PRESSURE_INTERVAL_S
from rrlab.errors import InputError, format_names
from rrlab.features.chat_template import ChatTemplateError
from rrlab.features.extraction import LengthMeter, Prompt, count_prompt_characters
from rrlab.features.names import TEXT_LENGTHS, TOKEN_LENGTHS, find_unavailable_features
from rrlab.features.tokenizer import load_tokenizer
from rrlab.routers.base import Router
from rrlab.routers.io import read_production_router
from rrlab.serve.affinity import ConversationTurn
from rrlab.serve.certificate import CertificateCoverage
from rrlab.serve.request_log import PromptLengthColumns
from rrlab.serve.worker_pool import WorkerPool

logger = logging.getLogger(__name__)

RELOAD_POLL_INTERVAL_S = 0.5
# Tokenizing this much takes a few milliseconds. A larger body goes to a thread, so that it stalls no open stream.
MAX_INLINE_TOKENIZATION_BYTES = 64 * 2**10
CHARACTER_LENGTHS = frozenset(TEXT_LENGTHS) - frozenset(TOKEN_LENGTHS)


class RouterManager:
    """The owner of the router in the file `router_path`. Call `load_router` before reading `router`.

    Attributes:
        router: The router from the last successful load.
        memory_pressure: The latest reading, or None if the router does not use it or no worker reports it.
        failed_reload_count: The number of reloads that were refused.
    """

    router: Router
    _coverage: CertificateCoverage

    def __init__(self, pool: WorkerPool, router_path: Path, allow_unproven: bool) -> None:
        self._pool = pool
        self._router_path = router_path
        self._allow_unproven = allow_unproven
        experiment = pool.experiment
        self._token_meter: LengthMeter | None = None
        if experiment.tokenizer:
            self._token_meter = LengthMeter(load_tokenizer(experiment.tokenizer, experiment.directory))
        unknown_modes = [name for name in experiment.serve.pinnable_modes if name not in experiment.modes]
        if unknown_modes:
            raise InputError(f"{experiment.path}: serve.pinnable_modes: there is no mode {format_names(unknown_modes)}")
        self._character_meter = LengthMeter()
        self._needs_character_lengths = True
        self._has_template_failed = False
        self._file_version: tuple[int, int, int] | None = None
        self.memory_pressure: float | None = None
        self.failed_reload_count = 0

    async def load_router(self, preload: bool) -> None:
        """Read the router file and make it the active router. With `preload`, also load as many modes as fit.

        Raises:
            InputError: The file is invalid, its modes or features are unavailable, or its certificate does not cover
                its modes. The active router is kept.
        """
        self._file_version = self._read_file_version()
        router = await asyncio.to_thread(read_production_router, self._router_path, self._allow_unproven)
        coverage = await asyncio.to_thread(CertificateCoverage, router, self._pool.experiment)
        coverage.check_modes(self._router_path, self._allow_unproven)
        self._check_features(router)
        await asyncio.to_thread(lambda: router.route())  # compiles the router off the event loop
        await self._pool.add_modes(router.used_modes)
        if preload:
            default_mode = router.route()
            await self._pool.preload_modes([default_mode, *router.used_modes, *self._pool.modes])
        if "memory_pressure" in router.features:
            self.memory_pressure = await self._pool.read_memory_pressure()
            self._check_memory_pressure_source(router)
        self._needs_character_lengths = not self._token_meter or not CHARACTER_LENGTHS.isdisjoint(router.features)
        self._coverage = coverage
        self.router = router

    async def watch_router_file(self, reload_requested: asyncio.Event) -> None:
        """Reload the router whenever its file changes or `reload_requested` is set, until cancelled."""
        while True:
            await asyncio.sleep(RELOAD_POLL_INTERVAL_S)
            if not reload_requested.is_set() and self._read_file_version() == self._file_version:
                continue
            reload_requested.clear()
            try:
                await self.load_router(preload=False)
            except InputError as error:
                self.failed_reload_count += 1
                logger.warning("reload failed, so the previous router stays active: %s", error)
            else:
                logger.info("reloaded %s", self._router_path)

    async def watch_memory_pressure(self) -> None:
        """Update `memory_pressure` periodically, until cancelled."""
        while True:
            await asyncio.sleep(MEMORY_PRESSURE_INTERVAL_S)
            if "memory_pressure" in self.router.features:
                self.memory_pressure = await self._pool.read_memory_pressure()
            else:
                self.memory_pressure = None

    async def measure_prompt(self, prompt: Prompt, body: dict[str, Any], body_bytes: int) -> PromptLengthColumns:
        """Return the length features of `prompt`, and add it to the history from which prefixes are measured.

        `body_bytes` is the size of the request `body`, tools included. If the chat template fails, the token lengths
        are omitted. The worker decides whether the request is valid.
        """
        if self._needs_character_lengths:
            lengths = self._character_meter.measure_prompt(prompt)
        else:
            lengths = {"prompt_chars": count_prompt_characters(prompt)}
        token_meter = self._token_meter
        if token_meter:
            try:
                if body_bytes > MAX_INLINE_TOKENIZATION_BYTES:
                    tokens = await asyncio.to_thread(token_meter.encode, prompt, body)
                else:
                    tokens = token_meter.encode(prompt, body)
                lengths |= token_meter.measure_encoded(tokens)
            except ChatTemplateError:
                if not self._has_template_failed:  # The error is not logged, because it may quote the prompt.
                    logger.warning("the chat template fails on some requests, which are routed without token counts")
                self._has_template_failed = True
        return cast(PromptLengthColumns, lengths)

    def is_pinnable(self, mode_name: str) -> bool:
        """Return whether a request may name `mode_name`.

        Unless `serve.pinnable_modes` permits it, a client can neither launch an engine that the router does not use,
        which could evict the router's, nor reach a lossy mode that the router's certificate does not cover.
        """
        experiment = self._pool.experiment
        if mode_name in (*experiment.serve.pinnable_modes, *include_fallbacks(experiment, self.router.used_modes)):
            return True
        mode = experiment.modes[mode_name]
        if mode.url is None or mode.switch == "sleep":
            return False
        baseline = experiment.baseline or self.router.used_modes[0]
        return self._allow_unproven or self._coverage.is_safe_substitute(mode_name, baseline)

    def select_adapter_mode(self, mode_names: Sequence[str], choice: str) -> str:
        """Return the mode for a LoRA adapter that `mode_names` serve: the router's `choice` if that is possible.

        No quality test covers an adapter, so modes with the baseline's output distribution take precedence.
        """
        baseline = self._pool.experiment.baseline or choice
        lossless_names = [name for name in mode_names if self._coverage.is_safe_substitute(name, baseline)]
        return min(lossless_names or mode_names, key=lambda name: (name != choice, name != baseline))

    def select_sticky_mode(self, previous_turn: ConversationTurn, choice: str, token_count: int) -> str:
        """Return the mode of `previous_turn` if it is faster, has capacity and adds no quality risk; else `choice`."""
        modes = self._pool.modes
        previous_mode = previous_turn.cache.mode
        if previous_mode == choice:
            return choice
        if modes[previous_mode].cache is not previous_turn.cache:  # the worker has restarted since that turn
            return choice
        if not previous_turn.should_keep_affinity(modes[choice].cache):
            return choice
        admission = self._pool.admission
        previous_worker = admission.modes[previous_mode].worker
        if admission.modes[choice].worker is previous_worker and modes[choice].cache.caches_prefixes:
            return choice  # it reads the same cache
        if not admission.has_capacity(previous_worker, token_count):
            return choice
        return previous_mode if self._coverage.is_safe_substitute(previous_mode, choice) else choice

    def _read_file_version(self) -> tuple[int, int, int] | None:
        try:
            status = self._router_path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _check_features(self, router: Router) -> None:
        unavailable_features = find_unavailable_features(router.features, self._token_meter is not None)
        if unavailable_features:
            raise InputError(f"{self._router_path}: {unavailable_features.describe()}")

    def _check_memory_pressure_source(self, router: Router) -> None:
        """Raise an InputError unless a worker reports memory pressure, or will once it is launched."""
        if self.memory_pressure is not None:
            return
        modes = self._pool.experiment.modes
        for mode_name in router.used_modes:
            engine_name = modes[mode_name].engine
            if engine_name and get_engine(engine_name).reports_memory_pressure:
                return
        raise InputError(
            f"{self._router_path}: reads 'memory_pressure', and no worker reports it; train a router without it"
        )
