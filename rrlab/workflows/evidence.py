"""The collection of `rrlab run`: timings, and rounds of untimed evidence until the lossy modes are settled.

Every round ends in a test. The test is anytime-valid, so that stopping at the first verdict keeps its confidence. A
mode that the export may use gets at least the evidence of the full grid, so that halving does not change that use.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import monotonic

from rrlab.collect.collector import BudgetTooShortError, collect_evidence, collect_traces
from rrlab.collect.evidence_pool import EvidencePool, RequestCounts
from rrlab.collect.journal import Journal, read_journal
from rrlab.collect.journal_file import has_journal
from rrlab.collect.outcome import CollectionOutcome, ExhaustedMode
from rrlab.collect.plan import CollectionPlan, plan_collection
from rrlab.collect.schedule import ANSWER_CONCURRENCY
from rrlab.collect.status import count_remaining_evidence, is_collection_incomplete, needs_measurements
from rrlab.config.duration import parse_duration_s
from rrlab.config.experiment import Experiment
from rrlab.errors import InputError
from rrlab.evaluate.unsettled import UnsettledDistribution, find_unsettled_distributions
from rrlab.workflows.collect import copy_collection, warn_of_discarded_measurements
from rrlab.workflows.inputs import PreparedInputs, build_inputs, prepare_inputs
from rrlab.workflows.options import ValidatedOptions
from rrlab.workflows.trace_resolution import InputSources, read_experiment_traces, read_rule

logger = logging.getLogger(__name__)

# The share of a budget that timing gets before the evidence, if there is a lossy mode.
TIMING_BUDGET_SHARE = 0.5
# Requests of each kind. The minimum doubles in every round, so a broken mode is refuted early and rounds are few.
INITIAL_ROUND_SIZE = 100
# The estimate of the requests that are needed may enlarge a round by this factor.
MAX_ROUND_SIZE_FACTOR = 4


def collect_run_inputs(
    options: ValidatedOptions, sources: InputSources, output_directory: Path | None
) -> tuple[PreparedInputs, CollectionOutcome]:
    """Measure what the experiment of `sources` lacks, settle its lossy modes, and prepare the resulting traces.

    Args:
        options: The run's options. `options.budget` bounds timing and evidence together.
        sources: The run's inputs, with an experiment.
        output_directory: None collects into a temporary copy of the traces, so that nothing is written.

    Raises:
        InputError: An input is missing or invalid, or timing fails. A failure to collect evidence is in the outcome.
    """
    traces = sources.traces
    if not isinstance(traces, Path) or (traces.exists() and not has_journal(traces)):
        return prepare_inputs(options, output_directory), CollectionOutcome()
    if output_directory is not None:
        return _RunCollector(options, sources, traces).collect_inputs()
    with TemporaryDirectory(prefix="rrlab-") as directory:
        temporary_traces = Path(directory, traces.name)
        copy_collection(traces, temporary_traces)
        return _RunCollector(options, sources, temporary_traces).collect_inputs()


def _apply_halving_default(experiment: Experiment, options: ValidatedOptions) -> Experiment:
    """Turn successive halving off by default if more than mean latency counts, since it ranks by that alone."""
    limits = (options.max_p95_ms, options.max_ttft_ms, options.max_tpot_ms, options.memory_mb)
    counts_energy = options.objective == "energy" or bool(options.energy_weight)
    if experiment.collect.halving is not None or not (any(limits) or counts_energy):
        return experiment
    return experiment.model_copy(update={"collect": experiment.collect.model_copy(update={"halving": False})})


class _RunCollector:
    """One run's collection into the table `traces`, which is `sources.traces` or a temporary copy of it."""

    def __init__(self, options: ValidatedOptions, sources: InputSources, traces: Path) -> None:
        assert sources.experiment is not None
        assert isinstance(sources.traces, Path)
        self._options = options
        self._sources = sources
        self._experiment = _apply_halving_default(sources.experiment, options)
        self._original_traces = sources.traces
        self._traces = traces
        # The rule table is read first, so that an error in it is reported before any measurement.
        self._rule = read_rule(sources)
        self._deadline_s = None if options.budget is None else monotonic() + parse_duration_s(options.budget)
        self._round_size = INITIAL_ROUND_SIZE
        self._is_first_round = True
        self._evidence_error: str | None = None
        self._needs_discard_warning = traces != sources.traces

    def collect_inputs(self) -> tuple[PreparedInputs, CollectionOutcome]:
        """Collect timings, then evidence, then the timings that the budget postponed, and evidence again."""
        if self._needs_discard_warning and needs_measurements(
            self._experiment, self._original_traces, self._get_budget_s()
        ):
            self._warn_of_discarding()
        try:
            self._collect_timings(TIMING_BUDGET_SHARE if self._may_need_evidence() else 1.0)
        except BudgetTooShortError:
            self._collect_timings()
        inputs, unsettled = self._settle_distributions()
        is_timing_incomplete = is_collection_incomplete(self._experiment, self._traces)
        if is_timing_incomplete and self._get_budget_s() != 0:
            self._collect_timings()
            inputs, unsettled = self._settle_distributions()
            is_timing_incomplete = is_collection_incomplete(self._experiment, self._traces)
        return inputs, self._build_outcome(unsettled, is_timing_incomplete)

    def _get_budget_s(self) -> float | None:
        """Return the time until the deadline: 0 after it, and None without one."""
        return None if self._deadline_s is None else max(self._deadline_s - monotonic(), 0.0)

    def _may_need_evidence(self) -> bool:
        experiment = self._experiment
        safe_modes = {experiment.baseline, *experiment.lossless_modes, *self._options.lossless}
        return not self._options.allow_unproven and not safe_modes.issuperset(experiment.modes)

    def _collect_timings(self, budget_share: float = 1.0) -> None:
        budget_s = self._get_budget_s()
        timing_budget_s = None if budget_s is None else budget_share * budget_s
        collect_traces(self._experiment, self._traces, budget_s=timing_budget_s, answer_untimed=False)

    def _settle_distributions(self) -> tuple[PreparedInputs, list[UnsettledDistribution]]:
        """Collect rounds of evidence while they can settle a distribution. Return the inputs and what is unsettled."""
        is_progressing = True
        while True:
            resolved = read_experiment_traces(self._sources, self._rule, self._traces, self._options.columns)
            inputs = build_inputs(self._options, resolved)
            unsettled = self._find_unsettled(inputs)
            if not is_progressing or self._evidence_error or self._get_budget_s() == 0:
                return inputs, unsettled
            pending = [distribution for distribution in unsettled if self._has_useful_requests(distribution)]
            if not pending:
                return inputs, unsettled
            is_progressing = self._collect_round(pending)

    @cached_property
    def _plan(self) -> CollectionPlan:
        return plan_collection(self._experiment)

    @cached_property
    def _can_add_evidence(self) -> bool:
        """Whether the table can be rewritten, and the run has the baseline that the collector compares with."""
        if self._sources.baseline != self._experiment.baseline:
            return False
        return read_journal(self._traces).is_unedited_table(self._traces)

    def _find_unsettled(self, inputs: PreparedInputs) -> list[UnsettledDistribution]:
        """Return the unsettled distributions, each with a `mode` that the experiment can serve."""
        experiment = self._experiment
        if not self._can_add_evidence:
            return []
        unsettled = []
        for distribution in find_unsettled_distributions(inputs.matrix, inputs.config, self._options.load):
            modes = [mode for mode in (distribution.mode, *distribution.modes) if mode in experiment.modes]
            if modes:
                unsettled.append(replace(distribution, mode=modes[0]))
        return unsettled

    def _has_useful_requests(self, distribution: UnsettledDistribution) -> bool:
        remaining = count_remaining_evidence(self._plan, self._traces, distribution.mode)
        return any(map(min, remaining, self._count_round_requests([distribution]), strict=True))

    def _count_round_requests(self, distributions: Sequence[UnsettledDistribution]) -> RequestCounts:
        journal = read_journal(self._traces)
        pools = [EvidencePool(self._plan, journal, [distribution.mode]) for distribution in distributions]
        skipped_counts = [pool.count_skipped_requests() for pool in pools]
        return compute_round_counts(distributions, skipped_counts, self._round_size, self._is_first_round)

    def _collect_round(self, distributions: Sequence[UnsettledDistribution]) -> bool:
        """Collect one round of evidence for `distributions`, and return whether it added any."""
        self._warn_of_discarding()
        modes = [distribution.mode for distribution in distributions]
        if self._deadline_s is None:
            self._round_size = max(self._round_size, compute_break_even_size(read_journal(self._traces)))
        counts = self._count_round_requests(distributions)
        self._round_size *= 2
        self._is_first_round = False
        logger.info(
            "Settling the quality of %s: up to %d more scored and %d more unscored requests, untimed",
            ", ".join(modes),
            *counts,
        )
        try:
            result = collect_evidence(
                self._experiment,
                self._traces,
                modes,
                scored_count=counts.scored,
                unscored_count=counts.unscored,
                deadline_s=self._deadline_s,
            )
        except InputError as error:
            # The timings and the earlier evidence still support a valid answer.
            self._evidence_error = str(error)
            return False
        return any(result.added)

    def _warn_of_discarding(self) -> None:
        if self._needs_discard_warning:
            self._needs_discard_warning = False
            warn_of_discarded_measurements(self._original_traces)

    def _build_outcome(self, unsettled: list[UnsettledDistribution], is_timing_incomplete: bool) -> CollectionOutcome:
        interrupted_modes = []
        exhausted_modes = []
        for distribution in unsettled:
            if self._has_useful_requests(distribution):
                if self._get_budget_s() == 0:
                    interrupted_modes.append(distribution.mode)
            elif not distribution.has_verdict:
                counts = (distribution.more_scored_requests, distribution.more_unscored_requests)
                exhausted_modes.append(ExhaustedMode(distribution.mode, *counts))
        return CollectionOutcome(
            is_timing_incomplete, tuple(interrupted_modes), tuple(exhausted_modes), self._evidence_error
        )


def compute_break_even_size(journal: Journal) -> int:
    """Return how many requests of each kind a mode answers in the time of its launch, or 0 if none is launched.

    A smaller round would spend more time on launches than on answers.
    """
    launch_times_s = journal.metadata.get_load_times_s().values()
    latencies_ms = [row.latency_ms for row in journal.rows.values() if row.status == "ok"]
    if not (launch_times_s and latencies_ms):
        return 0
    answer_s = fmean(latencies_ms) / 1000 / ANSWER_CONCURRENCY
    return int(fmean(launch_times_s) / answer_s / len(RequestCounts._fields))


def compute_round_counts(
    distributions: Sequence[UnsettledDistribution],
    skipped_counts: Sequence[RequestCounts],
    round_size: int,
    is_first_round: bool,
) -> RequestCounts:
    """Return how many requests of each kind to ask for: none of a kind that none of `distributions` needs.

    Args:
        distributions: The distributions that answer in this round.
        skipped_counts: For each, the answers that it lacks compared with the full grid.
        round_size: The minimum number of a kind that a verdict needs.
        is_first_round: Whether to ask for at most `round_size` of the skipped answers, which may suffice to refute a
            distribution everywhere. A later round asks for all of them, to save launches.
    """

    def compute_count(estimate: int | None, skipped_count: int) -> int:
        verdict_count = round_size if estimate is None else 0
        if estimate:
            verdict_count = min(max(estimate, round_size), MAX_ROUND_SIZE_FACTOR * round_size)
        return max(verdict_count, min(skipped_count, round_size) if is_first_round else skipped_count)

    pairs = list(zip(distributions, skipped_counts, strict=True))
    return RequestCounts(
        scored=max(compute_count(entry.more_scored_requests, skipped.scored) for entry, skipped in pairs),
        unscored=max(compute_count(entry.more_unscored_requests, skipped.unscored) for entry, skipped in pairs),
    )
