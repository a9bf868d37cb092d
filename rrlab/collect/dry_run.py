"""The dry run: what a collection would launch and measure, without doing either."""

from collections.abc import Iterable
from dataclasses import dataclass

from rrlab.collect.greedy_pass import is_sampled_request
from rrlab.collect.launch_failures import is_droppable
from rrlab.collect.plan import plan_collection
from rrlab.collect.provenance import describe_mode
from rrlab.collect.rounds import plan_rounds
from rrlab.collect.schedule import iterate_steps, pack_colocated_modes
from rrlab.collect.shards import Shard
from rrlab.collect.sharing import get_process_names
from rrlab.collect.time_estimate import TimeEstimate, estimate_collection, estimate_timed_counts
from rrlab.config.experiment import Experiment
from rrlab.config.secrets import redact_text
from rrlab.engines.launch import get_mode_error_cause, list_mode_secrets
from rrlab.engines.memory_plan import estimate_memory_shares
from rrlab.engines.preflight import run_preflight
from rrlab.errors import InputError
from rrlab.quality.budget import QualityBudget
from rrlab.quality.sample_size import estimate_certification_sample_size
from rrlab.traces.metadata_checks import list_confounding_warnings
from rrlab.workloads.requests import Request

# The shares of changed answers for which the sample size of a certificate is estimated.
CHANGED_ANSWER_SHARES = (0.0, 0.02, 0.05, 0.1)


@dataclass(frozen=True)
class ModeTarget:
    """A mode's server: the `url` of a running one, or else the launch `command` with secrets masked.

    Attributes:
        launch_error: Why the mode cannot be launched on this machine, or None.
        is_droppable: Whether a collection would continue without it.
    """

    name: str
    url: str | None
    command: list[str] | None
    launch_error: str | None
    is_droppable: bool


@dataclass(frozen=True)
class DryRun:
    """The size of a collection.

    Attributes:
        row_count: The number of rows before any successive halving.
        mode_set_count: The number of sets of modes that fit in memory together, or None if the collection cannot start.
        expected_time: The time at the reference speed, if no mode is dropped.
        expected_timed_count: The requests that it assumes to be timed under the lightest load.
        max_time: The same if every request is timed.
        sampled_request_count: The timed requests that are sampled, and so compared in a greedy pass.
        pool_request_count: The requests beyond `workload.limit`, which are only used as untimed evidence.
        scored_group_count: The number of independent request groups that have a reference answer, the pool included.
        unscored_group_count: The same for the groups that have a request without one.
        sample_sizes: By share of changed answers, the requests needed to certify a lossy mode at `max_drop_pp`.
        warnings: The warnings about confounding settings.
        skipped_checks: Why some preflight checks were impossible.
    """

    modes: list[ModeTarget]
    request_count: int
    load_names: list[str]
    row_count: int
    uses_halving: bool
    max_generated_tokens: int
    mode_set_count: int | None
    expected_time: TimeEstimate
    expected_timed_count: int
    max_time: TimeEstimate
    sampled_request_count: int
    pool_request_count: int
    scored_group_count: int
    unscored_group_count: int
    max_drop_pp: float
    sample_sizes: dict[float, int]
    warnings: list[str]
    skipped_checks: list[str]


def plan_dry_run(experiment: Experiment, shard: Shard | None = None) -> DryRun:
    """Return the launch commands and size of the collection of `experiment`, or of one `shard` of it.

    Raises:
        InputError: The workload or a replay file is invalid. A mode that cannot be launched is not an error.
    """
    plan = plan_collection(experiment, shard)
    steps = list(iterate_steps(plan.passes))
    descriptions = {name: describe_mode(experiment, name) for name in experiment.modes}
    budget = QualityBudget()

    targets = []
    skipped_checks = []
    for name, mode in experiment.modes.items():
        launch_error = None
        try:
            skipped_checks += [
                redact_text(text, list_mode_secrets(experiment, name)) for text in run_preflight(experiment, name)
            ]
        except InputError as error:
            launch_error = get_mode_error_cause(experiment, name, error)
        targets.append(
            ModeTarget(name, mode.url, descriptions[name].command, launch_error, is_droppable(experiment, name))
        )

    mode_set_count = None
    # Where the collection cannot start, the estimate is for a machine that holds one launched server at a time.
    has_launches = plan.count_launches(experiment.modes) > 0
    together = experiment.collect.together
    mode_sets = pack_colocated_modes(
        dict.fromkeys(experiment.modes, float(has_launches)), get_process_names(experiment), together
    )
    if all(target.is_droppable for target in targets if target.launch_error):
        launchable_names = [target.name for target in targets if not target.launch_error]
        memory_shares = estimate_memory_shares(experiment, launchable_names)
        mode_sets = pack_colocated_modes(memory_shares, get_process_names(experiment), together)
        mode_set_count = len(mode_sets)
    rounds = plan_rounds(len(plan.requests), plan.loads, is_time_sliced=len(mode_sets) > 1, halving=plan.uses_halving)
    timed_counts = estimate_timed_counts(plan, rounds)

    return DryRun(
        modes=targets,
        request_count=len(plan.requests),
        load_names=list(dict.fromkeys(step.load.name for step in steps)),
        row_count=len(steps),
        uses_halving=plan.uses_halving,
        max_generated_tokens=sum(plan.requests[step.request_index].max_tokens for step in steps),
        mode_set_count=mode_set_count,
        expected_time=estimate_collection(plan, rounds, timed_counts, mode_sets),
        expected_timed_count=min(timed_counts.values()),
        max_time=estimate_collection(plan, rounds, dict.fromkeys(timed_counts, len(plan.requests)), mode_sets),
        sampled_request_count=sum(is_sampled_request(request, experiment) for request in plan.requests),
        pool_request_count=len(plan.all_requests) - len(plan.requests),
        scored_group_count=_count_groups(request for request in plan.all_requests if request.answer is not None),
        unscored_group_count=_count_groups(request for request in plan.all_requests if request.answer is None),
        max_drop_pp=budget.max_drop_pp,
        sample_sizes={share: estimate_certification_sample_size(share, budget) for share in CHANGED_ANSWER_SHARES},
        warnings=list_confounding_warnings(descriptions, plan.baseline),
        skipped_checks=list(dict.fromkeys(skipped_checks)),
    )


def _count_groups(requests: Iterable[Request]) -> int:
    return len({request.group or request.request_id for request in requests})
