"""The greedy pass: untimed answers at temperature 0, by which the modes are compared on sampled requests."""

from rrlab.collect.distributions import group_lossy_modes
from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerKey
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.sampling import has_same_sampling, is_greedy_request
from rrlab.config.experiment import Experiment
from rrlab.workloads.requests import Request

# The requests on which a `lossless` claim is checked, and on which the baseline answers twice.
LOSSLESS_SAMPLE_SIZE = 50


def is_sampled_request(request: Request, experiment: Experiment) -> bool:
    """Return whether the baseline samples its timed output for `request`."""
    return not is_greedy_request(request.build_body(), experiment.modes[str(experiment.baseline)].request)


def find_missing_greedy_answers(plan: CollectionPlan, journal: Journal) -> list[AnswerKey]:
    """Return the answers that the sampled requests timed so far lack, ordered by request."""
    experiment = plan.experiment
    timed_keys = {AnswerKey(key.request_id, key.mode) for key in journal.rows}
    sampled_ids = [
        request.request_id
        for request in plan.requests
        if AnswerKey(request.request_id, plan.baseline) in timed_keys and is_sampled_request(request, experiment)
    ]
    if not sampled_ids:
        return []
    answered_keys = {key for key, answer in journal.answers.items() if answer.is_greedy}
    baseline_fields = experiment.modes[plan.baseline].request
    dropped_modes = {*journal.metadata.get_dropped_modes(), *journal.metadata.get_launch_failures()}
    comparable_modes = {
        name
        for name, mode in experiment.modes.items()
        if name not in dropped_modes and has_same_sampling(mode.request, baseline_fields)
    }
    lossy_distributions = group_lossy_modes(experiment)
    lossless_distributions = [[mode] for mode in experiment.lossless_modes if mode != plan.baseline]
    repeat_count = experiment.collect.baseline_repeats
    if lossless_distributions:
        repeat_count = max(repeat_count, LOSSLESS_SAMPLE_SIZE)

    missing_keys = []
    for index, request_id in enumerate(sampled_ids):
        distributions = lossy_distributions
        if index < LOSSLESS_SAMPLE_SIZE:
            distributions = lossy_distributions + lossless_distributions
        if not distributions and index >= repeat_count:
            break
        for modes in [[plan.baseline], *distributions]:
            keys = [AnswerKey(request_id, mode) for mode in modes]
            if answered_keys.isdisjoint(keys):
                missing_keys += [key for key in keys if key in timed_keys and key.mode in comparable_modes][:1]
        repeat_key = AnswerKey(request_id, plan.baseline, repeat=1)
        if index < repeat_count and repeat_key not in answered_keys:
            missing_keys.append(repeat_key)
    return missing_keys
