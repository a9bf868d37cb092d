"""`rrlab pools`: plan pools on the earlier half of some traffic, and test the plans on the later half."""

from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pydantic import Field, InstanceOf

from rrlab.capacity.plan_evaluation import evaluate_plan
from rrlab.capacity.pool_planner import SEARCHED_PLAN, search_plans
from rrlab.capacity.pool_sizing import format_pool_name
from rrlab.capacity.profile import Profile, read_profiles
from rrlab.capacity.results import PoolsResult, RequestCounts
from rrlab.capacity.scenarios import build_scenarios
from rrlab.capacity.simulator import Slo
from rrlab.capacity.traffic import Traffic, read_demand
from rrlab.config.arguments import validate_arguments
from rrlab.config.base import Settings, validate_model
from rrlab.errors import InputError, format_names
from rrlab.features.drift import build_sketch, compute_arrival_rate, detect_drift
from rrlab.quality.result import QualityStatus
from rrlab.report.pools import build_pools_figure, render_pools_page, summarize_pools_result
from rrlab.report.result_summary import ResultSummary
from rrlab.report.simulation import format_extrapolation
from rrlab.routers.metadata import RouterMetadata
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.atomic import write_json, write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.arrivals import Arrivals
from rrlab.traces.column_mapping import ColumnsField, MappingOption
from rrlab.workflows.result import ResultDict

MIN_REQUESTS_PER_HALF = 100


class PoolOptions(TypedDict):
    """The keywords of `pools`, which describes each."""

    profiles: Sequence[PathLike | Profile]
    max_ttft_ms: float
    max_tbt_ms: float
    ttft_ms_per_1k: NotRequired[float]
    percentile: NotRequired[float]
    speed: NotRequired[float]
    most_pools: NotRequired[int]
    lossless: NotRequired[Sequence[str]]
    columns: NotRequired[MappingOption]


class ValidatedPoolOptions(Settings):
    profiles: list[Path | InstanceOf[Profile]]
    max_ttft_ms: float = Field(gt=0)
    max_tbt_ms: float = Field(gt=0)
    ttft_ms_per_1k: float = Field(default=0, ge=0)
    percentile: float = Field(default=99, ge=50, le=100)
    speed: float = Field(default=1, gt=0)
    most_pools: int = Field(default=4, ge=1, le=8)
    lossless: list[str] = []
    columns: ColumnsField = {}


class PoolsResultDict(ResultDict):
    """The result of `pools`: the content of pools.json. Every figure in it is simulated."""

    def __init__(self, result: PoolsResult, router: RuleTable) -> None:
        super().__init__(result.to_dict(format_extrapolation))
        self._result = result
        self._router = router

    @property
    def router(self) -> RuleTable:
        """Return the rule table that sends each request to its pool, as in rules.json."""
        return self._router

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each pool of each feasible fleet, indexed by `fleet` and `pool`."""
        frames = {name: pd.DataFrame(fleet["pools"]) for name, fleet in self["fleets"].items() if fleet}
        return pd.concat(frames, names=["fleet", "pool"])

    def plot(self) -> Figure:
        """Plot the GPUs that each fleet needs, and the shares of the searched fleet's pools."""
        return build_pools_figure(self._result)

    def _build_summary(self) -> ResultSummary:
        return summarize_pools_result(self._result)


@validate_arguments
def pools(
    arrivals: PathLike, *, out: PathLike | None = "out/pools", force: bool = False, **options: Unpack[PoolOptions]
) -> PoolsResultDict:
    """Find the fewest GPUs that meet the latency limits, unpooled and in pools by prompt length.

    Args:
        arrivals: A file with `arrival_s`, `prompt_tokens` and `output_tokens`, or a trace as Azure, Mooncake,
            Qwen-Bailian or BurstGPT publish it.
        out: The directory for pools.json, rules.json, report.html and each pool's profile. None writes nothing.
        force: Replace files in `out` that this command did not write.
        profiles: One profile for each mode that a pool may use, as a file or a result of `calibrate`. The first is
            the baseline. Required.
        max_ttft_ms: The limit on the time to the first token. Required.
        max_tbt_ms: The limit on the time between tokens. Required.
        ttft_ms_per_1k: Time added to `max_ttft_ms` for each 1,000 prompt tokens. The default is 0.
        percentile: The percentile at which both limits hold. The default is 99.
        speed: Replay the arrivals this many times as fast. The default is 1.
        most_pools: The maximum number of pools in the searched plan, up to 8. The default is 4.
        lossless: The modes that have the baseline's output distribution.
        columns: The file's own header and unit for a standard column, as in `{"arrival_s": "time:ms"}`.

    Returns:
        The content of pools.json.

    Raises:
        InputError: An input or option is invalid, no plan meets the limits, or a file in `out` is protected.
    """
    return PoolsResultDict(*_plan_and_write(arrivals, out, force, options))


def plan_pools(
    arrivals: PathLike, *, out: PathLike | None = "out/pools", force: bool = False, **options: Unpack[PoolOptions]
) -> PoolsResult:
    """Do what `pools` does, and return the typed result."""
    result, _ = _plan_and_write(arrivals, out, force, options)
    return result


def _plan_and_write(
    arrivals: PathLike, out: PathLike | None, force: bool, options: PoolOptions
) -> tuple[PoolsResult, RuleTable]:
    validated = validate_model(ValidatedPoolOptions, options, "options")
    output = None
    if out:
        file_names = ["pools.json", "rules.json", "report.html"]
        file_names += [_format_profile_path(format_pool_name(index + 1)) for index in range(validated.most_pools)]
        profile_paths = [profile for profile in validated.profiles if isinstance(profile, Path)]
        output = OutputDirectory(out, "pools", file_names, inputs=[arrivals, *profile_paths], force=force)
    demand = read_demand(arrivals, validated.speed, validated.columns)
    profiles = read_profiles(validated.profiles)
    unknown_modes = set(validated.lossless) - {profile.mode for profile in profiles}
    if unknown_modes:
        raise InputError(f"lossless: no profile has the mode {format_names(sorted(unknown_modes))}")
    result = _plan_and_evaluate(demand, profiles, validated, arrivals)
    table = _build_rule_table(result, profiles[0].mode, validated.lossless)
    if output:
        with output.stage([_format_profile_path("pool-*")]) as staging_directory:
            _write_result(staging_directory, result, table)
    return result, table


def _plan_and_evaluate(
    demand: Arrivals, profiles: list[Profile], options: ValidatedPoolOptions, source: PathLike
) -> PoolsResult:
    slo = Slo(options.max_ttft_ms, options.max_tbt_ms, options.percentile, options.ttft_ms_per_1k)
    traffic = Traffic.from_table(demand.table)
    planning_traffic, test_traffic = _split_time_span(traffic, profiles, source)
    plans = search_plans(planning_traffic, profiles, slo, options.most_pools)
    if plans[SEARCHED_PLAN] is None:
        raise InputError(
            f"{source}: no fleet meets these limits (max_ttft_ms={slo.ttft_ms:g}, max_tbt_ms={slo.tbt_ms:g}) with "
            f"prompts of up to {planning_traffic.prompt_tokens.max():,} tokens; raise them, or allow long prompts "
            "more time with --ttft-ms-per-1k"
        )
    scenarios = build_scenarios(test_traffic)
    distinct_plans = {plan for plan in plans.values() if plan is not None}
    results_by_plan = {plan: evaluate_plan(plan, test_traffic, scenarios, slo) for plan in distinct_plans}
    sketch = build_sketch(_tabulate_lengths(planning_traffic), compute_arrival_rate(planning_traffic.arrival_s))
    test_rate = compute_arrival_rate(test_traffic.arrival_s)
    return PoolsResult(
        slo=slo,
        speed=options.speed,
        request_counts=RequestCounts(
            earlier=len(planning_traffic),
            later=len(test_traffic),
            too_large=len(traffic) - len(planning_traffic) - len(test_traffic),
            failed=demand.failed_count,
        ),
        test_rate=test_rate,
        planning_sketch=sketch,
        drift=detect_drift(sketch, _tabulate_lengths(test_traffic), test_rate),
        notes=[profile.note for profile in profiles if profile.note],
        plans={name: None if plan is None else results_by_plan[plan] for name, plan in plans.items()},
    )


def _split_time_span(traffic: Traffic, profiles: list[Profile], source: PathLike) -> tuple[Traffic, Traffic]:
    """Return the requests that fit some profile's KV cache, in the earlier and in the later half of the time span."""
    fit_mask = np.any([traffic.compute_fit_mask(profile) for profile in profiles], axis=0)
    earlier_mask = traffic.arrival_s < traffic.arrival_s[-1] / 2
    earlier = traffic.select_requests(fit_mask & earlier_mask)
    later = traffic.select_requests(fit_mask & ~earlier_mask)
    if min(len(earlier), len(later)) < MIN_REQUESTS_PER_HALF:
        raise InputError(
            f"{source}: each half of its time span needs {MIN_REQUESTS_PER_HALF} requests that fit a KV cache, "
            f"got {len(earlier)} and {len(later)}"
        )
    return earlier, later


def _tabulate_lengths(traffic: Traffic) -> pd.DataFrame:
    return pd.DataFrame({"prompt_tokens": traffic.prompt_tokens, "output_tokens": traffic.output_tokens})


def _format_profile_path(pool_name: str) -> str:
    return f"profiles/{pool_name}.json"


def _build_rule_table(result: PoolsResult, baseline: str, lossless_modes: list[str]) -> RuleTable:
    plan = result.searched.plan
    is_lossless = {pool.profile.mode for pool in plan.pools} <= {baseline, *lossless_modes}
    quality = QualityStatus.CERTIFIED if is_lossless else QualityStatus.UNMEASURED
    metadata = RouterMetadata(quality=quality.value, baseline=baseline, traffic=result.planning_sketch)
    table = plan.build_rule_table(metadata)
    table.set_metadata(metadata)
    return table


def _write_result(directory: Path, result: PoolsResult, table: RuleTable) -> None:
    plan = result.searched.plan
    table.save(directory / "rules.json")
    for name, pool in zip(plan.pool_names, plan.pools, strict=True):
        note = f"The mode {pool.profile.mode}, with this pool's batch limits."
        pool.profile.model_copy(update={"mode": name, "note": note}).save(directory / _format_profile_path(name))
    write_json(directory / "pools.json", result.to_dict(format_extrapolation))
    write_text(directory / "report.html", render_pools_page(result))
