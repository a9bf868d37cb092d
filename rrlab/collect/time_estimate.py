"""The time that a collection would take at a reference speed. docs/collecting.md gives the source of each figure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rrlab.collect.distributions import group_lossy_modes
from rrlab.collect.greedy_pass import is_sampled_request
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.progress import WorkEstimate
from rrlab.collect.rounds import Rounds
from rrlab.collect.schedule import ANSWER_CONCURRENCY, Step, iterate_steps
from rrlab.collect.successive_halving import MIN_ROUTING_REQUESTS
from rrlab.features.extraction import count_prompt_characters
from rrlab.workloads.requests import Request

REFERENCE_SYSTEM = "Llama-3.1-8B in 16 bits on an A100"
OUTPUT_TOKEN_MS = 15.0
PROMPT_TOKEN_MS = 0.11
CHARS_PER_TOKEN = 4
# The output length of a request with a higher `max_tokens`, unless it sets `ignore_eos`.
TYPICAL_OUTPUT_TOKENS = 250
# The relative increase in a decoding step's time for each further request in flight.
BATCH_SLOWDOWN = 0.01
LAUNCH_S = 60.0
# The requests after which the ranking under a load is assumed to be settled.
EXPECTED_TIMED_REQUESTS = MIN_ROUTING_REQUESTS


@dataclass(frozen=True)
class TimeEstimate:
    """The parts of a collection's time. `answering` is the untimed answers."""

    timing: WorkEstimate
    answering: WorkEstimate

    @property
    def launch_count(self) -> int:
        return self.timing.launch_count + self.answering.launch_count

    @property
    def total_s(self) -> float:
        return self.timing.engine_s + self.answering.engine_s + self.launch_count * LAUNCH_S


def estimate_request_s(request: Request, concurrency: int) -> float:
    """Return the engine time of `request` as one of `concurrency` in flight, which share their decoding steps."""
    prompt_tokens = count_prompt_characters(request.messages) / CHARS_PER_TOKEN
    output_tokens = request.max_tokens
    if not request.build_body().get("ignore_eos"):
        output_tokens = min(output_tokens, TYPICAL_OUTPUT_TOKENS)
    step_ms = OUTPUT_TOKEN_MS * (1 + BATCH_SLOWDOWN * (concurrency - 1))
    return (prompt_tokens * PROMPT_TOKEN_MS + output_tokens * step_ms / concurrency) / 1000


def estimate_steps_s(plan: CollectionPlan, steps: Iterable[Step]) -> float:
    """Return the engine time of `steps`. Under an open-loop load, a step takes the mean time between arrivals."""
    times_s: dict[tuple[int, str], float] = {}
    total_s = 0.0
    for step in steps:
        key = (step.request_index, step.load.name)
        if key not in times_s and step.load.concurrency is not None:
            times_s[key] = estimate_request_s(plan.requests[step.request_index], step.load.concurrency)
        elif key not in times_s:
            times_s[key] = float(step.load.times_s[-1] - step.load.times_s[0]) / len(step.load.times_s)
        total_s += times_s[key]
    return total_s


def estimate_timed_counts(plan: CollectionPlan, rounds: Rounds, position: int = 0) -> dict[str, int]:
    """Return how many requests are expected to be timed under each load, once timing has reached `position`."""
    timed_counts = {}
    for load_name, stride in rounds.strides.items():
        last_index = EXPECTED_TIMED_REQUESTS - 1 if plan.can_settle_loads else len(plan.requests)
        end = rounds.get_end(max(position, last_index // stride))
        timed_counts[load_name] = rounds.count_requests(load_name, end)
    return timed_counts


def estimate_timing(
    plan: CollectionPlan,
    steps: Iterable[Step],
    rounds: Rounds,
    timed_counts: Mapping[str, int],
    mode_sets: Sequence[Sequence[str]],
) -> WorkEstimate:
    """Estimate the work of those of `steps` that are within `timed_counts`, if no further mode is dropped."""
    expected_steps = [step for step in steps if step.request_index < timed_counts[step.load.name]]
    round_count = len({rounds.get_end(rounds.get_position(step)) for step in expected_steps})
    launch_counts = [plan.count_launches(modes) for modes in mode_sets]
    launch_count = round_count * sum(launch_counts)
    # The order of the sets reverses, so each round after the first starts with a set that is running.
    for round_index in range(1, round_count):
        launch_count -= launch_counts[-1] if round_index % 2 else launch_counts[0]
    return WorkEstimate(len(expected_steps), estimate_steps_s(plan, expected_steps), launch_count)


def estimate_collection(
    plan: CollectionPlan, rounds: Rounds, timed_counts: Mapping[str, int], mode_sets: Sequence[Sequence[str]]
) -> TimeEstimate:
    """Estimate a new collection of the modes in `mode_sets`, which times `timed_counts` requests by load."""
    modes = {mode for mode_set in mode_sets for mode in mode_set}
    steps = [step for step in iterate_steps(plan.passes) if step.mode in modes]
    timing = estimate_timing(plan, steps, rounds, timed_counts, mode_sets)
    if not plan.uses_halving:  # Every set but the first is launched once more, as a check.
        check_count = sum(plan.count_launches(mode_set) for mode_set in mode_sets[1:])
        timing = replace(timing, launch_count=timing.launch_count + check_count)
    timed_count = max(timed_counts.values())
    sampled_requests = [
        request for request in plan.requests[:timed_count] if is_sampled_request(request, plan.experiment)
    ]
    requests = [*sampled_requests, *plan.requests[timed_count:]]
    lossy_modes = [members[0] for members in group_lossy_modes(plan.experiment) if modes.intersection(members)]
    answering_modes = [plan.baseline, *lossy_modes]
    if timed_count < len(plan.requests):  # One lossless mode is assumed to be faster than the baseline.
        answering_modes += sorted(modes.intersection(plan.experiment.lossless_modes) - {plan.baseline})[:1]
    if not requests or len(answering_modes) == 1:
        return TimeEstimate(timing, WorkEstimate(0, 0.0, 0))
    engine_s = len(answering_modes) * sum(estimate_request_s(request, ANSWER_CONCURRENCY) for request in requests)
    row_count = len(answering_modes) * len(requests)
    return TimeEstimate(timing, WorkEstimate(row_count, engine_s, plan.count_launches(answering_modes)))
