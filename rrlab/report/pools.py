"""Format the result of pool planning as sentences, tables and plots. Every figure in it is simulated."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rrlab.capacity.pool_sizing import Pool
from rrlab.capacity.results import PlanResult, PoolsResult, ScenarioResult
from rrlab.capacity.scenarios import LONG_OUTPUT_TOKENS, TrafficScenario
from rrlab.features.drift import format_drift_change
from rrlab.report.console import print_lines, print_table
from rrlab.report.figures import COLORS, create_figure, render_svg
from rrlab.report.formatting import TextTable, format_count, format_number, format_percent, format_ratio, join_names
from rrlab.report.html import render_tables_page
from rrlab.report.result_summary import ResultSummary
from rrlab.report.simulation import format_extrapolation, format_failed_requests

SCENARIO_TITLES = {
    TrafficScenario.MORE_SHORT: "10% more requests, all short",
    TrafficScenario.MORE_LONG: "10% more requests, all long",
    TrafficScenario.LONG_OUTPUTS: f"A tenth of short prompts get {LONG_OUTPUT_TOKENS:,}-token outputs",
}


def print_pools_result(result: PoolsResult) -> None:
    """Print the conclusions, a comparison of the plans, and the pools of the searched plan."""
    print_lines(_format_headline(result), *_format_findings(result), *_format_caveats(result))
    print_table(_build_plan_table(result))
    print_table(_build_pool_table(result.searched))


def render_pools_page(result: PoolsResult) -> str:
    """Return report.html."""
    tables = {"Fleets, simulated": _build_plan_table(result)}
    for name, plan in result.feasible_plans.items():
        tables[f"The {name} fleet, simulated"] = _build_pool_table(plan)
    plot = render_svg(build_pools_figure(result))
    sentences = [*_format_findings(result), *_format_caveats(result)]
    return render_tables_page(_format_headline(result), sentences, tables, note=" ".join(result.notes), plot=plot)


def summarize_pools_result(result: PoolsResult) -> ResultSummary:
    """Return what the result of `rrlab.pools` displays."""
    tables = [_build_plan_table(result), _build_pool_table(result.searched)]
    sentences = [*_format_findings(result), *_format_caveats(result)]
    return ResultSummary(_format_headline(result), tables, sentences, result.notes)


def build_pools_figure(result: PoolsResult) -> Figure:
    """Plot each plan's size, and the shares of the searched plan's pools."""
    with create_figure(9, 3) as figure:
        size_axes, share_axes = figure.subplots(1, 2)
        _plot_plan_sizes(size_axes, result)
        if result.searched.gpu_count is not None:
            _plot_pool_shares(share_axes, result.searched)
        return figure


def _format_headline(result: PoolsResult) -> str:
    searched = result.searched
    pools_text = format_count(len(searched.pools), "pool")
    if searched.gpu_count is None:
        return f"Simulated: the plan of {pools_text} cannot meet the limits on the later traffic at any size."
    if len(searched.pools) == 1:
        return f"Simulated: pooling saves nothing. One pool needs {format_count(searched.gpu_count, 'GPU')}."
    requirement = f"Simulated: {pools_text} need {searched.gpu_count:,} GPUs"
    if result.unpooled_gpu_count is None:
        return f"{requirement}, and one pool cannot meet the limits."
    if result.pooling_gain is None:
        return f"{requirement}. One pool needs {result.unpooled_gpu_count:,}, so pooling does not pay."
    return f"{requirement}. One pool needs {result.unpooled_gpu_count:,}, {format_ratio(result.pooling_gain)} as many."


def _format_findings(result: PoolsResult) -> list[str]:
    slo = result.slo
    searched = result.searched
    ttft_limit = f"{slo.ttft_ms:,g} ms"
    if slo.ttft_ms_per_1k:
        ttft_limit += f", plus {slo.ttft_ms_per_1k:,g} ms for each 1,000 prompt tokens,"
    planned_size = format_count(searched.plan.gpu_count, "GPU")
    outcome = "also meets" if searched.meets_slo_as_planned else "does not meet"
    sentences = [
        f"Over all requests, p{slo.percentile:g} of the first token is within {ttft_limit} and of the time between "
        f"tokens within {slo.tbt_ms:,g} ms, at {format_number(result.test_rate)} requests a second.",
        "The boundaries and settings were chosen on the earlier half of the traffic, and the counts are for the later "
        f"half. At its planned {planned_size}, the plan {outcome} the limits there.",
    ]
    if searched.gpu_count is not None:
        recommendation = format_count(searched.recommended_gpu_count, "GPU")
        if len(searched.pools) > 1:
            pool_sizes = [str(pool.recommended_gpu_count) for pool in searched.pools]
            recommendation += f": {join_names(pool_sizes, len(pool_sizes))}, shortest prompts first"
        sentences.append(f"To cover both halves, deploy {recommendation}.")
    return sentences


def _format_caveats(result: PoolsResult) -> list[str]:
    sentences = []
    if result.drift:
        changes = "; ".join(format_drift_change(change) for change in result.drift)
        sentences.append(f"The traffic drifted between the halves: {changes}.")
    rejected_count = result.searched.rejected_count
    if rejected_count:
        sentences.append(
            f"{rejected_count:,} later requests are larger than their pool's KV cache, and count as missing the limits."
        )
    counts = result.request_counts
    if counts.too_large:
        sentences.append(f"{counts.too_large:,} requests are larger than every mode's KV cache, and are left out.")
    if counts.failed:
        sentences.append(format_failed_requests(counts.failed))
    clauses = [format_extrapolation(extrapolation) for extrapolation in result.largest_extrapolations]
    if clauses:
        sentences.append(f"Outside the calibrated range: {'; '.join(clauses)}.")
    return sentences


def _format_gpu_count(gpu_count: int | None) -> str:
    return "cannot meet" if gpu_count is None else f"{gpu_count:,}"


def _format_scenario(scenario: ScenarioResult) -> str:
    text = _format_gpu_count(scenario.gpu_count)
    if scenario.relative_change is not None:
        text += f" ({scenario.relative_change:+.0%})"
    return text


def _format_prompt_range(pool: Pool) -> str:
    if pool.max_tokens < math.inf:
        return f"{pool.above_tokens + 1:,} to {pool.max_tokens:,}"
    return f"over {pool.above_tokens:,}" if pool.above_tokens else "all"


def _build_plan_table(result: PoolsResult) -> TextTable:
    headers = ["Fleet", "Pools", "GPUs", "Planned GPUs", "Plan holds", *SCENARIO_TITLES.values()]
    rows = []
    for name, plan in result.plans.items():
        cells = {"Fleet": name, "GPUs": _format_gpu_count(None)}
        if plan is not None:
            cells["Pools"] = str(len(plan.pools))
            cells["GPUs"] = _format_gpu_count(plan.gpu_count)
            cells["Planned GPUs"] = _format_gpu_count(plan.plan.gpu_count)
            cells["Plan holds"] = "yes" if plan.meets_slo_as_planned else "no"
            for scenario, title in SCENARIO_TITLES.items():
                cells[title] = _format_scenario(plan.scenarios[scenario])
        rows.append([cells.get(header, "") for header in headers])
    return TextTable(headers, rows)


def _build_pool_table(plan: PlanResult) -> TextTable:
    long_output_gpu_counts = plan.scenarios[TrafficScenario.LONG_OUTPUTS].gpu_counts_by_pool
    rows = []
    for result, long_output_gpu_count in zip(plan.pools, long_output_gpu_counts, strict=True):
        pool = result.pool
        rows.append(
            {
                "Prompt tokens": _format_prompt_range(pool),
                "Mode": pool.profile.mode,
                "Batch tokens": f"{pool.profile.max_batch_tokens:,}",
                "Sequences": str(pool.profile.max_seqs),
                "Requests": format_percent(result.request_share),
                "Planned GPUs": _format_gpu_count(result.planned_gpu_count),
                "GPUs": _format_gpu_count(None if plan.gpu_count is None else pool.gpu_count),
                "Share of GPUs": format_percent(result.gpu_share),
                "Decode batch": format_number(result.mean_decode_batch),
                "GPU seconds a request": format_number(result.gpu_s_per_request),
                "Idle": format_percent(result.idle_share),
                "First token, ms": format_number(result.ttft_ms),
                "Between tokens, ms": format_number(result.tbt_ms),
                "GPUs with long outputs": _format_gpu_count(long_output_gpu_count),
            }
        )
    return TextTable(list(rows[0]), [list(row.values()) for row in rows])


def _plot_plan_sizes(axes: Axes, result: PoolsResult) -> None:
    for name, plan in result.feasible_plans.items():
        if plan.gpu_count is None:
            continue
        widths = np.array([pool_result.pool.gpu_count for pool_result in plan.pools])
        bars = axes.barh(name, widths, left=widths.cumsum() - widths, color=COLORS[: len(widths)])
        axes.bar_label(bars, label_type="center", color="white")
    axes.set(xlabel="GPUs by pool, shortest prompts first (simulated)")
    axes.invert_yaxis()


def _plot_pool_shares(axes: Axes, plan: PlanResult) -> None:
    positions = np.arange(len(plan.pools))
    request_percents = [100 * result.request_share for result in plan.pools]
    gpu_percents = [100 * (result.gpu_share or 0) for result in plan.pools]
    axes.bar(positions - 0.2, request_percents, 0.4, color="#999999", label="requests")
    axes.bar(positions + 0.2, gpu_percents, 0.4, color="#333333", label="GPUs")
    axes.set_xticks(positions, [_format_prompt_range(result.pool) for result in plan.pools], fontsize=8)
    axes.set(xlabel="the searched pools' prompt tokens", ylabel="share, % (simulated)")
    axes.legend()
