"""Find one vLLM launch that runs all modes of a rule table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from rrlab.config.draft_control import ScheduleStep, enable_scheduler_plugin, set_batch_schedule
from rrlab.config.engine_args import parse_flag_groups, remove_flags
from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.speculation import (
    CONFIG_FLAG,
    LENGTH_KEY,
    METRICS_FLAG,
    SCHEDULE_KEY,
    SCHEDULER_FLAG,
    SpeculativeConfig,
    get_draft_limit,
    list_lossy_speculation,
    parse_speculative_config,
    set_speculative_config,
    uses_scheduler_plugin,
)
from rrlab.engines.launch import get_model
from rrlab.errors import format_names
from rrlab.export.vllm_plugin import TABLE_SCHEDULER
from rrlab.features.names import CONCURRENCY, LOAD_FEATURES, TASK, TOKEN_LENGTHS
from rrlab.routers.rule_table import RuleTable

SCHEDULER_FEATURES = (TASK, *TOKEN_LENGTHS, "max_tokens", *LOAD_FEATURES)


@dataclass(frozen=True)
class EnginePlan:
    """The arguments of one engine. `draft_lengths`, by mode name, is None unless the plug-in applies the table."""

    args: list[str]
    draft_lengths: dict[str, int] | None = None


@dataclass(frozen=True)
class _Speculation:
    """A mode's speculation: its config without the draft lengths, or None if it never drafts, and those lengths."""

    drafter: SpeculativeConfig | None
    steps: list[ScheduleStep]

    def get_draft_length(self, batch_size: int) -> int:
        return next((step.draft_length for step in reversed(self.steps) if step.min_batch_size <= batch_size), 0)


def plan_engine(table: RuleTable, experiment: Experiment) -> EnginePlan:
    """Return the simplest launch that runs `table`: one mode, else a schedule by batch size, else the plug-in.

    Raises:
        ValueError: One engine cannot run `table`. The message gives the cause.
    """
    default_args = experiment.modes[table.default].args
    if len(table.modes) == 1 and not uses_scheduler_plugin(default_args):
        return EnginePlan(default_args)

    _check_launches_match(table, experiment)
    speculations = {name: _read_speculation(name, experiment.modes[name]) for name in table.modes}
    drafter = _find_common_drafter(speculations)
    args = _remove_speculation(default_args)
    if drafter is None:
        return EnginePlan(set_speculative_config(args, None))
    lengths = {step.draft_length for speculation in speculations.values() for step in speculation.steps}
    args = set_speculative_config(args, drafter | {LENGTH_KEY: max(lengths)})
    if len(lengths) == 1:
        return EnginePlan(args)
    if set(table.features) <= {CONCURRENCY}:
        return _plan_schedule(args, table, speculations)
    return _plan_plugin(args, table, speculations)


def _remove_speculation(args: list[str]) -> list[str]:
    flag_names = [CONFIG_FLAG, SCHEDULER_FLAG] if uses_scheduler_plugin(args) else [CONFIG_FLAG]
    return remove_flags(args, flag_names)


def _check_launches_match(table: RuleTable, experiment: Experiment) -> None:
    default_settings = _collect_launch_settings(experiment, table.default)
    for mode_name in table.modes:
        settings = _collect_launch_settings(experiment, mode_name)
        names = _list_differing_keys(settings, default_settings)
        if names:
            raise ValueError(
                f"modes {mode_name!r} and {table.default!r} differ in {', '.join(names)}, and a running engine can "
                f"vary only the draft length in --{CONFIG_FLAG}"
            )


def _collect_launch_settings(experiment: Experiment, mode_name: str) -> dict[str, object]:
    """Return a mode's launch settings other than speculation, each under a name for messages."""
    mode = experiment.modes[mode_name]
    settings: dict[str, object] = {
        "`model`": get_model(experiment, mode_name),
        "`executable`": mode.executable,
        "`required_env`": set(mode.required_env),
    }
    values_by_flag: dict[str, list[str]] = {}
    for group in parse_flag_groups(remove_flags(_remove_speculation(mode.args), [METRICS_FLAG])):
        values_by_flag.setdefault(f"--{group.name}", []).append(group.value)
    return settings | values_by_flag | {f"`env.{name}`": value for name, value in mode.env.items()}


def _list_differing_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def _read_speculation(mode_name: str, mode: Mode) -> _Speculation:
    if list_lossy_speculation(mode.args):
        raise ValueError(f"mode {mode_name!r} has lossy speculation, whose outputs change with the draft length")
    try:
        config = parse_speculative_config(mode.args)
    except ValueError as error:
        raise ValueError(f"mode {mode_name!r}: {error}") from error
    limit = get_draft_limit(mode.request) if uses_scheduler_plugin(mode.args) else None
    if config is None or limit == 0:
        return _Speculation(None, [ScheduleStep(1, 0)])

    max_length = config.pop(LENGTH_KEY)
    if limit is not None:
        max_length = min(max_length, limit)
    ranges = config.pop(SCHEDULE_KEY, None) or [[1, 1, max_length]]
    try:
        steps = [ScheduleStep(int(start), min(int(length), max_length)) for start, _, length in ranges]
    except (TypeError, ValueError) as error:
        raise ValueError(f"mode {mode_name!r}: `{SCHEDULE_KEY}` must be a list of [start, end, length]") from error
    return _Speculation(config, sorted(steps))


def _find_common_drafter(speculations: Mapping[str, _Speculation]) -> SpeculativeConfig | None:
    drafters = {name: item.drafter for name, item in speculations.items() if item.drafter is not None}
    if not drafters:
        return None
    (first_name, first_drafter), *other_items = drafters.items()
    for mode_name, drafter in other_items:
        keys = _list_differing_keys(first_drafter, drafter)
        if keys:
            raise ValueError(
                f"modes {first_name!r} and {mode_name!r} differ in {format_names(keys)} of --{CONFIG_FLAG}, and an "
                "engine has one drafter"
            )
    return first_drafter


def _plan_schedule(args: list[str], table: RuleTable, speculations: Mapping[str, _Speculation]) -> EnginePlan:
    batch_sizes = {step.min_batch_size for speculation in speculations.values() for step in speculation.steps}
    batch_sizes.update(_iterate_concurrency_boundaries(table))
    route = table.compile_route()
    all_steps = [
        ScheduleStep(batch_size, speculations[route(concurrency=batch_size)].get_draft_length(batch_size))
        for batch_size in sorted(batch_sizes)
        if batch_size >= 1
    ]
    steps = [next(group) for _, group in groupby(all_steps, lambda step: step.draft_length)]
    if steps == [ScheduleStep(1, 0)]:
        return EnginePlan(set_speculative_config(args, None))
    return EnginePlan(set_batch_schedule(args, steps))


def _iterate_concurrency_boundaries(table: RuleTable) -> Iterator[int]:
    """Yield every concurrency whose mode may differ from that of the one below it."""
    for rule in table.rules:
        for bound in rule.when.get(CONCURRENCY, ()):
            if isinstance(bound, int | float):
                yield math.floor(bound)
                yield math.floor(bound) + 1


def _plan_plugin(args: list[str], table: RuleTable, speculations: Mapping[str, _Speculation]) -> EnginePlan:
    unavailable_features = [name for name in table.features if name not in SCHEDULER_FEATURES]
    if unavailable_features:
        raise ValueError(
            f"the rule table reads {format_names(unavailable_features)}, and vLLM's scheduler knows only "
            f"{', '.join(SCHEDULER_FEATURES)}"
        )
    for mode_name, speculation in speculations.items():
        if len(speculation.steps) > 1:
            raise ValueError(f"mode {mode_name!r} has `{SCHEDULE_KEY}`, which the scheduler plug-in is not tested with")
    draft_lengths = {name: speculation.get_draft_length(1) for name, speculation in speculations.items()}
    return EnginePlan(enable_scheduler_plugin(args, TABLE_SCHEDULER), draft_lengths)
