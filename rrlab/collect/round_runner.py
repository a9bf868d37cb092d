"""Execution of the schedule, round by round, until it is complete or the time budget ends."""

from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic

import pandas as pd

from rrlab.collect import schedule
from rrlab.collect.context import CollectionContext
from rrlab.collect.launch_failures import is_droppable, record_launch_failures
from rrlab.collect.measurement import PassRunner
from rrlab.collect.rounds import plan_rounds
from rrlab.collect.schedule import Passes, filter_steps, iterate_steps
from rrlab.collect.strata import StratifiedWorkload
from rrlab.collect.successive_halving import decide_stops, group_by_lossy_parts
from rrlab.collect.time_estimate import estimate_timed_counts, estimate_timing
from rrlab.traces.metadata import DriftProbeRecord, DropRecord, SettledLoadRecord


@dataclass(frozen=True)
class RoundCosts:
    """The time that a round spent on launching servers, and on each position in all of its modes and passes."""

    launch_time_s: float
    request_time_s: float


class RoundRunner:
    """Measures the missing steps of a collection.

    Args:
        context: The running collection.
        missing_passes: The steps to measure.
        memory_shares: The share of the device's memory that each mode with a missing step needs.
        deadline_s: The end of the time budget on the `monotonic` clock, or None.
    """

    def __init__(
        self,
        context: CollectionContext,
        missing_passes: Passes,
        memory_shares: dict[str, float],
        deadline_s: float | None,
    ) -> None:
        self._plan = context.plan
        self._experiment = context.plan.experiment
        self._request_fields = context.request_fields
        self._journal = context.journal
        self._pool = context.pool
        self._progress = context.progress
        self._pass_runner = PassRunner(context)
        self._missing_passes = missing_passes
        self._memory_shares = memory_shares
        self._is_time_sliced = len(self._pack_pending_modes()) > 1
        self._rounds = plan_rounds(
            len(self._plan.requests),
            self._plan.loads,
            is_time_sliced=self._is_time_sliced,
            halving=self._plan.uses_halving,
        )
        self._decided_end = 0

        # The deadline may interrupt a single interleaved pass at any point. In every other case that would leave
        # requests with only some of their rows, so each round is sized to end in time.
        long_pass_count = sum(len(steps) > len(self._plan.requests) / 2 for steps in missing_passes)
        self._round_deadline_s = deadline_s if self._is_time_sliced or long_pass_count > 1 else None

    async def run_rounds(self) -> None:
        """Check that the modes launch, then measure rounds while the time budget and the stopping rules allow."""
        self._apply_stopping_rules()
        await self._check_launches()
        previous_costs = None
        reverse = False
        while any(self._missing_passes):
            positions = sorted({self._rounds.get_position(step) for step in iterate_steps(self._missing_passes)})
            end = self._rounds.get_end(positions[0])
            max_round_size = self._compute_max_round_size(positions, previous_costs)
            if max_round_size == 0:
                return
            if max_round_size < len(positions):
                end = min(end, positions[max_round_size])

            self._update_remaining_work()
            previous_costs = await self._run_round(end, sum(position < end for position in positions), reverse)
            # Reversing the order of the mode sets in every round cancels a steady drift in the machine's speed.
            reverse = not reverse
            self._apply_stopping_rules()
        self._update_remaining_work()

    def _update_remaining_work(self) -> None:
        steps = list(iterate_steps(self._missing_passes))
        position = min(map(self._rounds.get_position, steps), default=0)
        timed_counts = estimate_timed_counts(self._plan, self._rounds, position)
        work = estimate_timing(self._plan, steps, self._rounds, timed_counts, self._pack_pending_modes())
        running_count = self._plan.count_launches(self._pool.servers)
        self._progress.set_remaining_work(replace(work, launch_count=max(work.launch_count - running_count, 0)))

    def _get_pending_modes(self) -> set[str]:
        return {step.mode for step in iterate_steps(self._missing_passes)}

    def _pack_pending_modes(self) -> list[list[str]]:
        pending_modes = self._get_pending_modes()
        memory_shares = {mode: share for mode, share in self._memory_shares.items() if mode in pending_modes}
        return schedule.pack_colocated_modes(memory_shares, self._pool.process_names, self._experiment.collect.together)

    async def _check_launches(self) -> None:
        """Launch each mode set that has an unmeasured mode, in reverse, so that the first set is left running.

        The first round of successive halving is short enough to be the check of every mode that may be dropped.
        """
        unchecked_modes = self._get_pending_modes() - self._journal.get_measured_modes()
        if self._plan.uses_halving:
            unchecked_modes = {mode for mode in unchecked_modes if not is_droppable(self._experiment, mode)}
        for modes in reversed(self._pack_pending_modes()):
            if not unchecked_modes.isdisjoint(modes):
                await self._activate_modes(modes)

    async def _activate_modes(self, modes: list[str]) -> list[str]:
        """Start `modes`, drop those that cannot be launched, and return the others."""
        optional_modes = [mode for mode in modes if is_droppable(self._experiment, mode)]
        failures = await self._pool.set_active_modes(modes, optional_modes)
        record_launch_failures(self._plan, self._journal, failures)
        for mode in failures:
            self._skip_mode(mode)
            self._update_remaining_work()
        return [mode for mode in modes if mode not in failures]

    def _compute_max_round_size(self, pending_indices: list[int], previous_costs: RoundCosts | None) -> int:
        """Return how many requests the time budget allows in the next round, or 0 if it allows no round."""
        if self._round_deadline_s is None:
            return len(pending_indices)
        # An open-loop load needs a whole window, or its queues would have no time to build.
        pending_loads = {steps[0].load for steps in self._missing_passes if steps}
        min_round_size = schedule.compute_min_round_size(pending_loads, pending_indices)
        if previous_costs is None:
            return max(schedule.PILOT_REQUEST_COUNT, min_round_size)
        request_count = schedule.estimate_request_count(
            self._round_deadline_s - monotonic(), previous_costs.launch_time_s, previous_costs.request_time_s
        )
        return request_count if request_count >= min_round_size else 0

    async def _run_round(self, end: int, position_count: int, reverse: bool) -> RoundCosts:
        """Measure the `position_count` pending positions before `end`, one mode set at a time."""
        start_s = monotonic()
        initial_launch_time_s = self._pool.total_launch_time_s
        mode_sets = self._pack_pending_modes()
        if reverse:
            mode_sets.reverse()
        for modes in mode_sets:
            await self._run_time_slice(modes, end)
        launch_time_s = self._pool.total_launch_time_s - initial_launch_time_s
        request_time_s = (monotonic() - start_s - launch_time_s) / position_count
        self._missing_passes = filter_steps(self._missing_passes, lambda step: self._rounds.get_position(step) >= end)
        return RoundCosts(launch_time_s, request_time_s)

    async def _run_time_slice(self, modes: list[str], end: int) -> None:
        passes = filter_steps(
            self._missing_passes, lambda step: self._rounds.get_position(step) < end and step.mode in modes
        )
        modes_with_steps = {step.mode for step in iterate_steps(passes)}
        active_modes = [mode for mode in modes if mode in modes_with_steps]
        if not active_modes:
            return
        active_modes = await self._activate_modes(active_modes)
        await self._record_drift_probes(active_modes)
        for steps in filter_steps(passes, lambda step: step.mode in active_modes):
            if steps:
                await self._pass_runner.measure_pass(steps)
        await self._record_drift_probes(active_modes)

    async def _record_drift_probes(self, modes: list[str]) -> None:
        # Drift affects interleaved modes equally, so only time slices need probes.
        if not self._is_time_sliced:
            return
        device = self._journal.latest_start.device
        for mode in modes:
            latency_ms = await self._pool.servers[mode].measure_probe_latency_ms()
            self._journal.append_entries(DriftProbeRecord(mode=mode, device=device, latency_ms=latency_ms))

    def _apply_stopping_rules(self) -> None:
        """Drop modes and end loads, if a round has been completed since the last decision, in this run or another."""
        if not self._plan.uses_halving:
            return
        # Retries are excluded: to stop a mode or load that has only retries left would save nothing.
        missing_steps = list(iterate_steps(self._plan.find_missing_steps(self._journal)))
        position = min(map(self._rounds.get_position, missing_steps), default=0)
        end = max((end for end in self._rounds.ends if end <= position), default=0)
        if end <= self._decided_end:
            return
        self._decided_end = end

        family_by_mode = group_by_lossy_parts(self._experiment)
        for mode in [*self._journal.metadata.get_dropped_modes(), *self._journal.metadata.get_launch_failures()]:
            family_by_mode.pop(mode, None)
        if self._plan.baseline not in family_by_mode:
            return
        # The first round is one time slice of each mode, or one window under each load.
        has_long_turns = self._is_time_sliced or any(load.concurrency != 1 for load in self._plan.loads)
        decision = decide_stops(
            self._build_timing_table(end),
            family_by_mode,
            self._plan.baseline,
            self._workload,
            may_have_drift=has_long_turns and end == self._rounds.ends[0],
        )
        for mode in decision.dropped_modes:
            if any(step.mode == mode for step in missing_steps):
                self._journal.append_entries(DropRecord(mode=mode, scope=self._plan.stop_scope))
                self._skip_mode(mode)
        if self._plan.can_settle_loads:
            # A mode that was added later is timed as far as the baseline was.
            open_loads = {
                step.load.name for step in missing_steps if step.mode == self._plan.baseline and not step.repeat
            }
            for load_name in decision.settled_loads:
                if load_name in open_loads:
                    self._end_load(load_name, self._rounds.count_requests(load_name, end))

    @cached_property
    def _workload(self) -> StratifiedWorkload:
        request_ids = [request.request_id for request in self._plan.requests]
        requests = pd.DataFrame(self._request_fields[: len(request_ids)])
        return StratifiedWorkload(requests.assign(request_id=request_ids))

    def _build_timing_table(self, end: int) -> pd.DataFrame:
        """Return the journal's rows before the position `end`, unscored."""
        steps = [step for step in iterate_steps(self._plan.passes) if self._rounds.get_position(step) < end]
        rows = [self._journal.rows.get(self._plan.get_row_key(step)) for step in steps]
        return pd.DataFrame([row.model_dump() for row in rows if row]).dropna(axis="columns", how="all")

    def _end_load(self, load_name: str, request_count: int) -> None:
        record = SettledLoadRecord(load=load_name, request_count=request_count, scope=self._plan.stop_scope)
        self._journal.append_entries(record)
        self._missing_passes = filter_steps(
            self._missing_passes,
            lambda step: step.load.name != load_name or self._plan.is_step_required(step, request_count, self._journal),
        )

    def _skip_mode(self, mode: str) -> None:
        self._missing_passes = filter_steps(self._missing_passes, lambda step: step.mode != mode)
