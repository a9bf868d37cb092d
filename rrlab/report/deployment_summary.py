"""Turn a deployment plan into sentences and a table."""

from collections.abc import Iterator

from rrlab.deploy.demand import Target, TargetSource
from rrlab.deploy.figures import LoadFigures
from rrlab.deploy.plan import DeploymentPlan, Placement, Rejection, RejectionCause
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.features.names import CONCURRENCY
from rrlab.report.formatting import (
    TextTable,
    drop_blank_columns,
    format_count,
    format_labeled_ratio,
    format_number,
    format_ratio,
    join_names,
)

LIMITED_TIME_NAMES = {"latency_ms": "latency", "ttft_ms": "first-token time", "tpot_ms": "time per token"}
SOURCE_PHRASES = {
    TargetSource.ONLY_MEASURED: " (the only measured load)",
    TargetSource.HEAVIEST_MEASURED: " (the heaviest measured load)",
    TargetSource.HEAVIEST_WITH_ENOUGH_REQUESTS: " (the heaviest load with enough requests)",
}


def format_load(load: MeasuredLoad) -> str:
    """Name `load`, to follow "at"."""
    if load.is_closed_loop and load.name.isdecimal():
        return f"concurrency {load.name}"
    return f"load {load.name}"


def format_target(target: Target) -> str:
    """Name the load of a verdict, to follow "at"."""
    if target.demand and target.demand.rate and target.source in (TargetSource.RATE, TargetSource.ARRIVALS):
        rate = f"{target.demand.rate:.3g} requests a second"
        return rate if target.source is TargetSource.RATE else f"the arrivals of {target.name} ({rate})"
    return format_load(target.load) + (" on each GPU" if target.gpu_count > 1 else "")


def describe_headline(plan: DeploymentPlan) -> str:
    """Name the export, its placement, the load, and the mode that it beat."""
    table = plan.evaluation.exported_table
    load = format_target(plan.target) + SOURCE_PHRASES.get(plan.target.source, "")
    if plan.placement is Placement.SINGLE:
        engines = "a single engine" + (f" on each of {plan.target.gpu_count} GPUs" if plan.target.gpu_count > 1 else "")
        statement = f"Deploy one mode: {table.default}, as {engines}."
        result = _describe_gain(plan)
        if table.default == plan.reference_mode:
            result = "no lossless or certified mode clearly beats it"
        if plan.target.is_measured:
            return f"{statement} At {load}, {result}."
        if plan.figures.latency_ms is None:
            return f"{statement} The traces cannot predict {load}; at {format_load(plan.gain_load)}, {result}."
        return f"{statement} It is chosen for {load} by simulation; at {format_load(plan.gain_load)}, {result}."
    statement = (
        f"Deploy the rule table: {format_count(len(table.rules), 'rule')} over {join_names(plan.modes)}, "
        f"{_describe_placement(plan)}."
    )
    if plan.evaluation.export.held_out_mask is None and not plan.max_routed_concurrency:
        return f"{statement} At {load} it avoids requests that a single mode, such as {table.default}, fails."
    return f"{statement} {_describe_routing_range(plan, load)}"


def describe_figures(plan: DeploymentPlan) -> Iterator[str]:
    """Yield the deployment's figures under its load, its latency limits and its highest rate."""
    figures = plan.figures
    load = format_target(plan.target)
    if figures.latency_ms is None:
        yield f"Its figures at {load} are unknown: {_describe_simulation_failure(plan)}."
    else:
        yield f"At {load}{', simulated' if figures.simulated else ''}: {_format_figures(figures)}."
    for column, limit_ms in plan.evaluation.config.objective.limits_ms.items():
        p95_ms = figures.get_p95_ms(column)
        if p95_ms is not None:
            yield (
                f"Its p95 {LIMITED_TIME_NAMES[column]} is {format_number(p95_ms)} ms, "
                f"{'within' if p95_ms <= limit_ms else 'OVER'} the limit of {format_number(limit_ms)} ms."
            )
    yield from _describe_highest_rate(plan)


def describe_other_loads(plan: DeploymentPlan) -> Iterator[str]:
    """Yield the best single mode under each measured load if it changes, and the timings that are missing."""
    loads_by_mode: dict[str, list[str]] = {}
    for verdict in plan.verdicts:
        loads_by_mode.setdefault(verdict.best_mode, []).append(verdict.load.name)
    if len(loads_by_mode) > 1:
        modes = "; ".join(f"{mode} at load {join_names(loads)}" for mode, loads in loads_by_mode.items())
        yield f"The best single mode changes with the load: {modes}."
    incomplete_verdicts = [verdict for verdict in plan.verdicts if verdict.unmeasured_modes]
    if incomplete_verdicts:
        names = sorted({mode for verdict in incomplete_verdicts for mode in verdict.unmeasured_modes})
        load_names = [verdict.load.name for verdict in incomplete_verdicts]
        yield f"Measure {join_names(names)} at load {join_names(load_names)} too: it may be the best there."
    if plan.skipped_load_names:
        baseline = plan.evaluation.baseline_name
        yield f"Load {join_names(plan.skipped_load_names)} is left out, since {baseline} was not measured there."


def describe_rejection(plan: DeploymentPlan, rejection: Rejection) -> str:
    """Say what the learned table gains with each mode timed alone, and why it is not deployed."""
    evaluation = plan.routing_evaluation
    metrics = evaluation.exported_metrics
    gain = format_labeled_ratio(metrics.gain_vs_static.value, metrics.gain_vs_static.interval)
    return (
        f"At {format_load(evaluation.scorer.loads[0])}, with each mode timed alone, a rule table over "
        f"{join_names(sorted(evaluation.exported_table.modes))} beats {metrics.best_static} by {gain}. "
        f"It is not exported: {_describe_cause(plan, rejection)}."
    )


def describe_caveats(plan: DeploymentPlan) -> Iterator[str]:
    """Yield what the deployment needs, and what its figures leave out."""
    residency = plan.residency
    if CONCURRENCY in plan.evaluation.exported_table.features:
        yield (
            "rules.json reads `concurrency`: the requests in flight, the new one included. The gateway counts them. "
            "In your own code, pass it to `route`, which otherwise assumes an idle GPU."
        )
    if plan.placement is Placement.COLOCATED:
        if residency.required_mb is None:
            memory = "memory that the traces do not record"
        elif residency.available_mb is None:
            memory = f"{residency.required_mb:,.0f} MB; give --memory-mb to check that against your GPU"
        else:
            memory = f"{residency.required_mb:,.0f} of the {residency.available_mb:,.0f} MB"
        yield f"Keeping its {len(plan.modes)} modes resident needs {memory}. rrlab verify measures the gain live."
    if residency.fits is False:
        required = format_number(residency.required_mb)
        yield f"Warning: it needs {required} MB, and {format_number(residency.available_mb)} MB are available."
    if plan.placement is Placement.COLOCATED and plan.max_routed_concurrency and plan.simulation_failure:
        yield (
            "Under a moderate load, a request that was routed slows the ones that arrive during it, which can cost "
            f"some percent. That is not simulated: {_describe_simulation_failure(plan)}."
        )
    if plan.target.source is TargetSource.ARRIVALS:
        yield "The simulation sends the requests of the traces at the times of the arrivals file."
    if len(plan.verdicts) > 1:
        yield (
            f"Each policy's figures are means over the {len(plan.verdicts)} loads, with each mode timed alone. "
            "`by_load` in results.json has each load."
        )
    if len(plan.verdicts) > 1 and plan.target.is_default:
        yield "To optimise for your own load, give --load, --rate or --arrivals."
    if plan.simulated_curves and not plan.evaluation.config.objective.limits_ms:
        yield "To find the highest request rate within a latency limit, give --max-ttft-ms or --max-tpot-ms."


def build_load_table(plan: DeploymentPlan) -> TextTable:
    """Build one row for each measured load."""
    headers = ["Load", "Best single mode", "Its speed-up", "Export against it", "Export's mean ms", "p95 ms"]
    rows = [
        [
            verdict.load.name,
            verdict.best_mode,
            format_ratio(verdict.best_mode_speedup.value),
            format_ratio(verdict.gain),
            format_number(verdict.figures.latency_ms),
            format_number(verdict.figures.p95_ms),
            format_number(verdict.figures.energy_j),
            _format_origin(verdict.figures),
        ]
        for verdict in plan.verdicts
    ]
    return drop_blank_columns(TextTable([*headers, "J a request", "Figures"], rows))


def _format_origin(figures: LoadFigures) -> str:
    if figures.latency_ms is None:
        return "unknown"
    return "simulated" if figures.simulated else "measured"


def _describe_placement(plan: DeploymentPlan) -> str:
    if plan.replica_counts:
        counts = join_names([f"{count} for {mode}" for mode, count in plan.replica_counts.items()])
        return f"on separate GPUs ({counts})"
    if plan.placement is Placement.COLOCATED:
        return "colocated on one GPU"
    return "in one engine" + (f" on each of {plan.target.gpu_count} GPUs" if plan.target.gpu_count > 1 else "")


def _describe_gain(plan: DeploymentPlan) -> str:
    """State the measured gain, as a clause."""
    gain = format_ratio(plan.gain.value)
    if plan.gain.value is None:
        return "it was not measured"
    if plan.gain.value < 1:
        return f"it is {gain} as good as {plan.reference_mode}, which fails requests or misses a limit"
    clause = f"it beats {plan.reference_mode} by {gain}"
    if plan.evaluation.config.objective.energy_weight:
        clause += " on the objective, which counts energy"
    if plan.placement is Placement.COLOCATED and not plan.gain_load.is_idle:
        clause += ", with each mode timed alone"
    return clause


def _describe_routing_range(plan: DeploymentPlan, load: str) -> str:
    threshold = plan.max_routed_concurrency
    if not plan.has_measured_gain:
        extent = "up to " if plan.target.is_default else ""
        result = (
            f"At {extent}{load}, it beats {plan.reference_mode} by {extent}{format_ratio(plan.gain.value)}, simulated."
        )
    elif plan.gain_load == plan.target.load and plan.target.is_measured:
        result = f"At {load}, {_describe_gain(plan)}."
    else:
        result = f"It is chosen for {load}; at {format_load(plan.gain_load)}, {_describe_gain(plan)}."
    if threshold is None:
        return result
    condition = "on an idle GPU" if threshold == 1 else f"with up to {threshold} requests in flight"
    return f"It routes only {condition}, and otherwise uses {join_names(plan.busy_modes)}. {result}"


def _format_figures(figures: LoadFigures) -> str:
    parts = [f"mean latency {format_number(figures.latency_ms)} ms"]
    templates = {
        "p95 {} ms": figures.p95_ms,
        "p95 first token {} ms": figures.ttft_p95_ms,
        "p95 per token {} ms": figures.tpot_p95_ms,
        "{} J a request": figures.energy_j,
    }
    parts += [template.format(format_number(value)) for template, value in templates.items() if value is not None]
    return ", ".join(parts)


def _describe_highest_rate(plan: DeploymentPlan) -> Iterator[str]:
    highest = plan.highest_rate
    if not plan.evaluation.config.objective.limits_ms:
        return
    if highest is None:
        yield f"The highest rate that meets the limits is unknown: {_describe_simulation_failure(plan)}."
    elif highest.rate is None:
        yield "Simulated, it misses the limits even when almost idle."
    elif highest.is_lower_bound:
        yield f"Simulated, it meets the limits up to {highest.rate:g} requests a second, the end of the measured range."
    else:
        yield f"Simulated, it meets the limits up to {highest.rate:g} requests a second."


def _describe_simulation_failure(plan: DeploymentPlan) -> str:
    if plan.simulation_failure:
        return plan.simulation_failure
    if plan.target.demand is None:
        return "the traces do not give that load's arrivals; name them with --rate or --arrivals"
    if plan.simulated_curves is None:
        return "too many requests failed or were not timed in one of its modes"
    return "that load is heavier than any measured one; measure a higher concurrency, or give more --gpus"


def _describe_cause(plan: DeploymentPlan, rejection: Rejection) -> str:
    comparison = f"{format_ratio(rejection.gain)} as fast as {plan.busy_modes[0]}"
    load = f"{rejection.rate:.3g} requests a second" if rejection.rate else "a measured load"
    match rejection.cause:
        case RejectionCause.DOES_NOT_FIT:
            return "its engines do not fit in memory together, with a KV cache for this load"
        case RejectionCause.TOO_FEW_GPUS:
            return f"it has more engines than the {plan.target.gpu_count} GPUs"
        case RejectionCause.NO_GAIN_WITH_FEWER_ENGINES:
            return "none of its further engines saves 1%"
        case RejectionCause.NOT_CONFIRMED:
            return "the evidence of all loads together does not certify it"
        case RejectionCause.NOT_SIMULATED:
            return f"its engines would slow each other or split the queue, and {_describe_simulation_failure(plan)}"
        case RejectionCause.SLOWER_UNDER_LOAD:
            return f"at {load} it would be {comparison}, simulated. For a light load, give --rate"
        case RejectionCause.MISSES_LIMITS:
            return f"at {load} it would miss latency limits that {plan.busy_modes[0]} meets, simulated"
        case RejectionCause.NO_SIMULATED_GAIN:
            return f"deployed, it would at best be {comparison}, simulated"
