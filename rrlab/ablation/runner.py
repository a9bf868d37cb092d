"""Run every variant of the enabled ablations, for each seed."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from rrlab.ablation.registry import SEEDS_ABLATION, Ablation
from rrlab.ablation.results import ALL_SEEDS, AblationResult, AblationRow, Observation, Setting
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.executors import Executor
from rrlab.progress import track_items

logger = logging.getLogger(__name__)


def run_ablations(
    bases: Sequence[EvaluationResult],
    ablations: Mapping[str, tuple[Ablation, Any]],
    executor: Executor,
    on_variant: Callable[[str], object] | None = None,
) -> list[AblationResult]:
    """Return the result of each of `ablations`, with one row for each setting and policy.

    Args:
        bases: The unchanged run, trained with each seed that the variants are repeated for.
        ablations: By name, an ablation and the value to generate its variants from.
        executor: Runs the variants that need training.
        on_variant: Called with "ablation: setting" after each training.
    """
    named_variants = []
    for name, (ablation, value) in ablations.items():
        for base in bases[:1] if name == SEEDS_ABLATION else bases:
            named_variants += [(name, variant) for variant in ablation.generate_variants(base, value)]
    jobs = [variant.observations for _, variant in named_variants if callable(variant.observations)]

    observations: dict[str, dict[tuple[Setting, str], list[Observation]]] = defaultdict(lambda: defaultdict(list))
    with closing(executor.run_jobs(jobs)) as results:
        job_results = track_items(results, "Training variants", len(jobs))
        for name, variant in named_variants:
            observations_by_policy = next(job_results) if callable(variant.observations) else variant.observations
            for policy, observation in observations_by_policy.items():
                observations[name][variant.setting, policy].append(observation)
            label = f"{name}: {variant.setting}"
            logger.info(label)
            if on_variant:
                on_variant(label)
    return [_build_result(name, ablation, observations[name]) for name, (ablation, _) in ablations.items()]


def _build_result(
    name: str, ablation: Ablation, observations: Mapping[tuple[Setting, str], list[Observation]]
) -> AblationResult:
    settings = list(dict.fromkeys(setting for setting, _ in observations))
    rows = [AblationRow(setting, policy, seeds) for (setting, policy), seeds in observations.items()]
    rows.sort(key=lambda row: settings.index(row.setting))  # A later seed can add a policy to an earlier setting.
    if name == SEEDS_ABLATION and len(settings) > 1:
        observations_by_policy: dict[str, list[Observation]] = defaultdict(list)
        for row in rows:
            observations_by_policy[row.policy] += row.observations
        rows += [AblationRow(ALL_SEEDS, policy, seeds) for policy, seeds in observations_by_policy.items()]
    return AblationResult(name, ablation.title, ablation.caption, rows, ablation.shows_decision_time)
