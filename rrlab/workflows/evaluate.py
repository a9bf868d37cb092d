"""`rrlab evaluate`: score existing routers on a trace table. Nothing is trained."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.evaluate.comparison import RouterEvaluation
from rrlab.evaluate.diagnostics import check_router_provenance, check_traffic_drift
from rrlab.evaluate.function_policy import FunctionRouter, RouteFunction, inspect_function
from rrlab.evaluate.policy import Policy, route_requests
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.evaluate.seen_requests import describe_seen_requests, mask_seen_requests
from rrlab.evaluate.summary import tabulate_metrics
from rrlab.evaluate.untested_rules import list_untested_lossy_rules
from rrlab.report.result_summary import ResultSummary
from rrlab.report.router_evaluation import summarize_router_evaluation
from rrlab.routers.base import Router
from rrlab.routers.io import RouterSource, get_router_path, read_router
from rrlab.storage.protection import check_output
from rrlab.storage.readers import PathLike
from rrlab.workflows.inputs import PreparedInputs, build_inputs, list_input_paths
from rrlab.workflows.keywords import RunOptions, expand_run_options
from rrlab.workflows.options import DEPLOYMENT_OPTION_NAMES, ValidatedOptions, parse_options
from rrlab.workflows.result import ResultDict
from rrlab.workflows.trace_resolution import resolve_traces

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The options of `run` that scoring refuses, or that have no effect on it.
UNUSED_OPTION_NAMES = (*DEPLOYMENT_OPTION_NAMES, "arrivals_columns", "rule", "routers", "params", "budget")


class EvaluationResultDict(ResultDict):
    """The result of `evaluate_router`: a policy's record, with `fitted_on_these_traces` and `notes`."""

    def __init__(self, evaluation: RouterEvaluation) -> None:
        super().__init__(evaluation.to_dict())
        self._evaluation = evaluation

    @property
    def router(self) -> Router | RouteFunction:
        """Return a copy of the router with this verdict, as `out` holds it, or the function that was scored."""
        return self._evaluation.router

    def to_frame(self) -> pd.DataFrame:
        """Return one row with the columns of policies.csv."""
        evaluation = self._evaluation
        return tabulate_metrics({evaluation.name: evaluation.metrics}, evaluation.baseline_name)

    def plot(self) -> Figure:
        """Plot the router's speed-up against its quality, with the quality limits."""
        from rrlab.report.tradeoff_figure import build_tradeoff_figure

        evaluation = self._evaluation
        return build_tradeoff_figure(
            {evaluation.name: evaluation.metrics}, evaluation.baseline_name, budget=evaluation.budget
        )

    def _build_summary(self) -> ResultSummary:
        return summarize_router_evaluation(self._evaluation)


@expand_run_options(omit=UNUSED_OPTION_NAMES)
def evaluate_router(
    router: RouterSource | RouteFunction,
    *,
    out: PathLike | None = None,
    force: bool = False,
    **options: Unpack[RunOptions],
) -> EvaluationResultDict:
    """Score one router on a trace table.

    Args:
        router: A router file, a rule table as a dict, a loaded router, or any function that takes features as keywords
            and returns a mode name: `lambda task, prompt_tokens: ...`. Its time is charged to every request.
        out: A file to which to write the router with this verdict, for `export` and `serve`.
        force: Replace `out` if it exists.
        traces: The trace table, as a path or a DataFrame. Required.
        baseline: The mode that the router is compared with. Required.
        features: The columns of your own to pass to a function that takes `**features`.

    Returns:
        The policy's record, with `fitted_on_these_traces` and `notes`.

    Raises:
        InputError: An input is invalid, a function raises, or a request is routed to a mode that the traces lack.
    """
    return EvaluationResultDict(evaluate_and_save(router, parse_options(options), out, force))


def evaluate_and_save(
    router: RouterSource | RouteFunction, options: ValidatedOptions, out: PathLike | None, force: bool
) -> RouterEvaluation:
    """Score `router` and, unless `out` is None, write it there with its verdict.

    Raises:
        InputError: As for `evaluate_router`, or `out` is protected, or is given for a function.
    """
    if out is not None:
        if callable(router):
            raise InputError("options: out: a function cannot be written as a router file")
        check_output(out, inputs=[get_router_path(router), *list_input_paths(options)], force=force)
    (evaluation,) = evaluate_routers([router], options)
    if out is not None and isinstance(evaluation.router, Router):
        evaluation.router.save(out)
    return evaluation


def evaluate_routers(
    routers: Sequence[RouterSource | RouteFunction], options: ValidatedOptions
) -> list[RouterEvaluation]:
    """Score each of `routers` on `options.traces`.

    Raises:
        InputError: As for `evaluate_router`.
    """
    loaded_routers = [router if callable(router) else read_router(router) for router in routers]
    if options.traces is None:
        raise InputError("options: traces: give the trace table to score on")
    deployment_names = [name for name in DEPLOYMENT_OPTION_NAMES if name in options.model_fields_set]
    if deployment_names:
        raise InputError(
            f"options: {format_names(deployment_names)} applies to run and tune; `by_load` has each measured load"
        )
    resolved = resolve_traces(options, None)
    columns = set(resolved.table.dropna(axis="columns", how="all"))
    policies = [
        router if isinstance(router, Router) else inspect_function(router, columns, options.feature_columns)
        for router in loaded_routers
    ]
    stored_routers = [policy for policy in policies if isinstance(policy, Router)]
    function_features = [name for policy in policies if isinstance(policy, FunctionRouter) for name in policy.features]
    inputs = build_inputs(options, resolved, stored_routers, function_features)
    scorer = PolicyScorer(inputs.matrix, inputs.config)
    return [
        _score_router(policy, str(get_router_path(source) or "the router"), inputs, scorer)
        if isinstance(policy, Router)
        else _score_function(policy, inputs, scorer)
        for policy, source in zip(policies, routers, strict=True)
    ]


def _score_router(router: Router, name: str, inputs: PreparedInputs, scorer: PolicyScorer) -> RouterEvaluation:
    seen_mask = mask_seen_requests(router, inputs.matrix)
    is_fitted = router.metadata.is_fitted_on(inputs.fingerprints)
    fresh_quality = None
    if seen_mask.any() and not seen_mask.all() and not is_fitted:
        fresh_quality = scorer.evaluator.compute_verdict(route_requests(router, name, inputs.matrix), ~seen_mask)
        fresh_quality = scorer.discount_untested_rules(router, fresh_quality)
    policy = scorer.create_policy(
        router,
        name,
        quality=fresh_quality,
        stored_quality=inputs.get_stored_quality(router),
        is_untestable=inputs.is_untestable(router),
    )
    overlaps_training_data = inputs.overlaps_training_data(router)
    notes = [*inputs.warnings, *inputs.notes]
    notes += check_router_provenance(router, name, is_fitted)
    if seen_mask.any() and not is_fitted:
        notes.append(describe_seen_requests(name, seen_mask))
    if not policy.quality.is_certified and (rule_numbers := list_untested_lossy_rules(router, scorer.evaluator)):
        numbers = ", ".join(map(str, rule_numbers))
        notes.append(f"{name} cannot be certified here, since no request matches a rule with a lossy mode: {numbers}.")
    notes += check_traffic_drift(router, name, inputs.matrix.features)
    metrics = scorer.score_policy(policy)
    tested_router = inputs.attach_verdict(router, policy.quality)
    return RouterEvaluation(
        tested_router, name, inputs.matrix, policy, metrics, inputs.config.budget, overlaps_training_data, notes
    )


def _score_function(router: FunctionRouter, inputs: PreparedInputs, scorer: PolicyScorer) -> RouterEvaluation:
    choices, decision_cost = router.route_matrix(inputs.matrix)
    policy = Policy(choices, scorer.evaluator.compute_verdict(choices), decision_cost)
    notes = [*inputs.warnings, *inputs.notes]
    notes.append(
        f"{router.name} is a function, so rrlab cannot tell what it was fitted on. Its figures and its verdict hold "
        "only if it was not fitted on these requests."
    )
    missing_names = [name for name in router.features if name not in inputs.matrix.features]
    if missing_names:
        notes.append(f"{router.name} takes {format_names(missing_names)}, which the traces lack.")
    metrics = scorer.score_policy(policy)
    return RouterEvaluation(
        router.function, router.name, inputs.matrix, policy, metrics, inputs.config.budget, False, notes
    )
