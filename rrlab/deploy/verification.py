"""Replay the same requests through the gateway and through the best single mode, and compare their latencies."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import numpy as np
import pandas as pd

from rrlab.config.experiment import Experiment
from rrlab.deploy.options import VerificationOptions, build_poisson_load
from rrlab.deploy.prediction import Prediction
from rrlab.deploy.rate_search import RateSearchResult, RateTrial, bracket_highest_rate
from rrlab.deploy.results import Side, SideResult, VerificationResult
from rrlab.engines.client import TEXT_FIELDS, Endpoint, GenerationResult, generate_completion, open_session
from rrlab.engines.server import run_server
from rrlab.errors import EngineError
from rrlab.evaluate.ratios import INTERVAL_ALPHA, Ratio
from rrlab.loadgen.replay import replay_requests
from rrlab.loadgen.warmup import WARM_UP_BODIES
from rrlab.routers.base import Router
from rrlab.serve.log_summary import summarize_log
from rrlab.serve.subprocess import start_gateway
from rrlab.stats.batch_means import compute_time_quantiles
from rrlab.stats.intervals import compute_ratio_interval
from rrlab.stats.latency import summarize_generations
from rrlab.traces.io import read_traces
from rrlab.workloads.requests import Request

logger = logging.getLogger(__name__)

DEFAULT_LATENCY_MS = 1000
INITIAL_UTILIZATION = 0.5


class VerificationRun:
    """One live comparison of a router with a single mode. Call `run` once, and then `build_replay_table`.

    Args:
        experiment: Defines the modes' servers.
        options: The router's path, the load and the latency limits.
        router: The router at `options.router`.
        prediction: Names the single mode.
        requests: The requests that each side serves.
        log_directory: An empty directory for the logs of the gateway and the engines.
    """

    def __init__(
        self,
        experiment: Experiment,
        options: VerificationOptions,
        router: Router,
        prediction: Prediction,
        requests: list[Request],
        log_directory: Path,
    ) -> None:
        self._experiment = experiment
        self._options = options
        self._router = router
        self._prediction = prediction
        self._requests = requests
        self._log_directory = log_directory
        self._timeout_s = experiment.collect.timeout_s
        self._generations: dict[Side, list[GenerationResult]] = {side: [] for side in Side}
        self._rate_searches: dict[Side, RateSearchResult] = {}
        self._gateway_log_paths: list[Path] = []
        self._non_resident_modes: list[str] = []

    async def run(self) -> VerificationResult:
        """Measure both sides, with only one side's servers launched at a time.

        Raises:
            EngineError: A server did not start, or all requests of a side failed.
        """
        middle_index = len(self._requests) // 2
        first_half = self._requests[:middle_index]
        second_half = self._requests[middle_index:]
        # In the order routed, single, single, routed, a linear drift in the machine's speed favours neither side.
        phases = [(Side.ROUTED, [first_half]), (Side.SINGLE, [first_half, second_half]), (Side.ROUTED, [second_half])]
        async with open_session() as session:
            for phase_index, (side, batches) in enumerate(phases):
                async with self._start_side(side, session, phase_index) as endpoint:
                    for body in WARM_UP_BODIES:
                        await generate_completion(session, endpoint, body, self._timeout_s)
                    for batch in batches:
                        await self._replay_batch(side, session, endpoint, batch)
                    is_side_complete = len(self._generations[side]) == len(self._requests)
                    if is_side_complete and self._options.limits.has_limit:
                        self._rate_searches[side] = await self._search_rate(side, session, endpoint)
        return self._build_result()

    def build_replay_table(self) -> pd.DataFrame:
        """Return a trace table of the replayed requests, in which each side is a mode."""
        rows = []
        for side, generations in self._generations.items():
            for request, generation in zip(self._requests, generations, strict=True):
                keys = {"request_id": request.request_id, "group": request.group, "task": request.task}
                score = request.score_output(generation.output)
                rows.append({**keys, "mode": side.value, **vars(generation), "score": score})
        return pd.DataFrame(rows).drop(columns=list(TEXT_FIELDS)).dropna(axis="columns", how="all")

    @asynccontextmanager
    async def _start_side(
        self, side: Side, session: aiohttp.ClientSession, phase_index: int
    ) -> AsyncIterator[Endpoint]:
        if side is Side.SINGLE:
            mode_name = self._prediction.best_static_mode
            async with run_server(self._experiment, mode_name, session, self._log_directory) as server:
                yield server.endpoint
        else:
            log_path = self._log_directory / f"gateway-{phase_index}.jsonl"
            self._gateway_log_paths.append(log_path)
            async with start_gateway(self._experiment, self._options.router, log_path, session) as gateway:
                worker_states = await gateway.fetch_worker_states(session) or {}
                self._non_resident_modes = [name for name, state in worker_states.items() if state != "ready"]
                yield gateway.endpoint

    async def _replay_batch(
        self, side: Side, session: aiohttp.ClientSession, endpoint: Endpoint, requests: list[Request]
    ) -> None:
        cache_buster = ""
        if any(mode.url for mode in self._experiment.modes.values()):
            # A `url` server is not restarted between the sides, and must not serve one from the other's prefix cache.
            cache_buster = side.value[0]
        load = self._options.build_load(len(requests))
        self._generations[side] += await replay_requests(
            session, endpoint, self._timeout_s, requests, load, cache_buster
        )
        logger.info("%s: replayed %d/%d", side, len(self._generations[side]), len(self._requests))

    async def _search_rate(self, side: Side, session: aiohttp.ClientSession, endpoint: Endpoint) -> RateSearchResult:
        trials: list[RateTrial] = []

        async def run_trial(rate: float) -> bool:
            load = build_poisson_load(rate, len(self._requests))
            cache_buster = f"{len(trials)}{side.value[0]}"
            generations = await replay_requests(session, endpoint, self._timeout_s, self._requests, load, cache_buster)
            summary = summarize_generations(generations)
            meets_limits = self._options.limits.is_met_by(summary)
            trials.append(RateTrial(rate, meets_limits, summary))
            logger.info("%s: %s the limits at %g a second", side, "meets" if meets_limits else "misses", rate)
            return meets_limits

        bracket = await bracket_highest_rate(run_trial, self._choose_initial_rate())
        return RateSearchResult(bracket, trials)

    def _choose_initial_rate(self) -> float:
        """Return the user's rate, or a fraction of the single mode's throughput at the user's concurrency."""
        if self._options.rate:
            return self._options.rate
        latency_ms = summarize_generations(self._generations[Side.SINGLE]).latency_ms or DEFAULT_LATENCY_MS
        rate = INITIAL_UTILIZATION * 1000 * (self._options.concurrency or 1) / latency_ms
        return float(f"{rate:.2g}")

    def _build_result(self) -> VerificationResult:
        sides = {}
        for side, generations in self._generations.items():
            if all(generation.status != "ok" for generation in generations):
                raise EngineError(f"{self._experiment.path}: every {side} request failed: {generations[0].error}")
            sides[side] = SideResult(summarize_generations(generations), self._rate_searches.get(side))
        other_modes = [name for name in self._router.used_modes if name != self._prediction.best_static_mode]
        gateway_rows = pd.concat(map(read_traces, self._gateway_log_paths), ignore_index=True)
        return VerificationResult(
            load_name=self._options.build_load(len(self._requests)).name,
            request_count=len(self._requests),
            prediction=self._prediction,
            measured_gain=compute_measured_gain(
                self._requests, self._generations[Side.ROUTED], self._generations[Side.SINGLE]
            ),
            limits=self._options.limits,
            sides=sides,
            non_resident_modes=self._non_resident_modes,
            has_other_running_servers=any(self._experiment.modes[name].url for name in other_modes),
            gateway_log=summarize_log(gateway_rows),
            note=self._experiment.note,
        )


def compute_measured_gain(
    requests: list[Request], routed_generations: list[GenerationResult], single_generations: list[GenerationResult]
) -> Ratio:
    """Return the single side's total latency over the routed side's, with an interval over the groups of `requests`."""
    routed_ms = _compute_charged_latency_ms(routed_generations, single_generations)
    single_ms = _compute_charged_latency_ms(single_generations, routed_generations)
    group_indices, _ = pd.factorize(pd.Series([request.group or request.request_id for request in requests]))
    tasks = np.array([request.task or "" for request in requests])
    time_quantiles = compute_time_quantiles(np.arange(len(requests)), tasks)
    interval = compute_ratio_interval(
        single_ms, routed_ms, group_indices, INTERVAL_ALPHA, time_quantiles=time_quantiles
    )
    return Ratio(float(single_ms.sum() / routed_ms.sum()), interval)


def _compute_charged_latency_ms(
    generations: list[GenerationResult], other_generations: list[GenerationResult]
) -> np.ndarray:
    """Return each request's latency. As in the traces, a failure is also charged a retry on the other side."""
    latencies_ms = []
    for generation, other_generation in zip(generations, other_generations, strict=True):
        retry_ms = 0 if generation.status == "ok" else other_generation.latency_ms
        latencies_ms.append(generation.latency_ms + retry_ms)
    return np.array(latencies_ms)
