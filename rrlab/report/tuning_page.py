"""Render the tuning report, with the data that its script needs to score other rule tables."""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from markupsafe import Markup

from rrlab.process_pool import run_jobs_in_parallel
from rrlab.quality.budget import QualityBudget
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.report.figures import render_svg
from rrlab.report.formatting import TextTable
from rrlab.report.html import render_template
from rrlab.report.tuning import (
    METRIC_FORMATS,
    build_comparison_table,
    build_front_table,
    build_parameter_table,
    describe_comparison,
    describe_threshold,
    format_metric_label,
)
from rrlab.report.tuning_figures import build_threshold_figure, select_plotted_thresholds
from rrlab.routers.base import ROUTER_FORMAT_VERSION
from rrlab.routers.conditions import describe_conditions
from rrlab.routers.rule_table import RuleTable
from rrlab.tuning.changes import METRIC_DEFINITIONS
from rrlab.tuning.constraints import format_parameter_name, list_fixed_conditions, list_rule_labels
from rrlab.tuning.explorer import UNMEASURED_QUALITY_METRIC, ExplorerDataset
from rrlab.tuning.results import LearnerTuningResult, RuleTuningResult, ThresholdResult, TuningResult

SCRIPT_NAMES = ("tune_scoring.js", "tune_explorer.js")
# The metrics that include the time of the routing decision.
DECISION_TIME_METRICS = ("latency_ms", "p95_ms", "ttft_p95_ms")


@dataclass(frozen=True)
class _ThresholdSection:
    name: str
    explanation: str
    plot: Markup | None


@dataclass(frozen=True)
class _RouterSection:
    name: str
    summary: list[str]
    comparison: TextTable
    parameters: TextTable


def render_tuning_page(result: TuningResult, budget: QualityBudget, download_keys: Mapping[str, Any]) -> str:
    """Return report.html. A rule table that is downloaded from it has `download_keys`, and is uncertified."""
    rule = result.rule
    script = "\n".join(files("rrlab.report").joinpath("templates", name).read_text("utf-8") for name in SCRIPT_NAMES)
    return render_template(
        "tune.html",
        sections=[_build_router_section(tuned, result.test_request_count) for tuned in result.tuned_routers],
        thresholds=[] if rule is None else _build_threshold_sections(rule),
        notes=result.notes,
        front_table=build_front_table(result.front),
        budget=budget,
        explorer=None if rule is None else _encode_explorer(rule, download_keys),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _build_router_section(tuned: RuleTuningResult | LearnerTuningResult, test_request_count: int) -> _RouterSection:
    return _RouterSection(
        name=tuned.name,
        summary=describe_comparison(tuned, test_request_count),
        comparison=build_comparison_table(tuned.comparison),
        parameters=build_parameter_table(tuned),
    )


def _build_threshold_sections(rule: RuleTuningResult) -> list[_ThresholdSection]:
    def render_threshold(threshold: ThresholdResult) -> Markup:
        return render_svg(build_threshold_figure([threshold], rule.comparison.objective))

    jobs = {entry.name: partial(render_threshold, entry) for entry in select_plotted_thresholds(rule.thresholds)}
    plots = dict(zip(jobs, run_jobs_in_parallel(list(jobs.values())), strict=True))
    return [
        _ThresholdSection(entry.name, describe_threshold(entry), plots.get(entry.name)) for entry in rule.thresholds
    ]


def _encode_explorer(rule: RuleTuningResult, download_keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON document that templates/tune_explorer.js reads."""
    data = rule.explorer_data
    labels = list_rule_labels(rule.tuned_table)
    presets = [
        _encode_preset("before tuning", rule.initial_table, rule.comparison.before.quality),
        _encode_preset("tuned.json", rule.tuned_table, rule.tuned_quality),
        *(_encode_preset(entry.file_name, entry.table, entry.quality) for entry in rule.front),
    ]
    return {
        "modes": data.modes,
        "isSafe": data.safe_mask.tolist(),
        "rules": [
            {"label": label, "conditions": describe_conditions(conditions) if conditions else ""}
            for label, conditions in zip(labels, list_fixed_conditions(rule.tuned_table), strict=True)
        ],
        "thresholds": [
            {
                "name": format_parameter_name(threshold, labels),
                "ruleIndex": threshold.rule_index,
                "feature": threshold.feature,
                "side": threshold.side,
                "candidates": values,
            }
            for threshold, values in data.candidate_values.items()
        ],
        "presets": presets,
        "metrics": _encode_metrics(rule.comparison.after.decision_cost.overhead_us / 1000),
        "datasets": [_encode_dataset(dataset) for dataset in data.datasets],
        "fileHeader": {"format": ROUTER_FORMAT_VERSION, "kind": "rules", "quality": QualityStatus.UNPROVEN.value},
        "fileFooter": dict(download_keys),
    }


def _encode_preset(name: str, table: RuleTable, quality: QualityResult) -> dict[str, Any]:
    return {"name": name, "table": table.to_dict(), "verdict": quality.quality.value}


def _encode_metrics(decision_time_ms: float) -> list[dict[str, Any]]:
    metrics = [
        {
            "key": metric,
            "label": format_metric_label(metric),
            "format": METRIC_FORMATS[metric].format_value.__name__.removeprefix("format_"),
            "offset": decision_time_ms if metric in DECISION_TIME_METRICS else 0,
            "tolerance": definition.tolerance,
            "isRelative": definition.is_relative,
            "isHigherBetter": definition.is_higher_better,
            "losslessValue": definition.lossless_value,
        }
        for metric, definition in METRIC_DEFINITIONS.items()
    ]
    label = "requests without quality evidence"
    return [
        *metrics,
        {"key": UNMEASURED_QUALITY_METRIC, "label": label, "format": "share", "offset": 0, "tolerance": 0},
    ]


def _encode_dataset(dataset: ExplorerDataset) -> dict[str, Any]:
    label = f"all {dataset.request_count:,} requests"
    if dataset.is_held_out:
        label = f"the {dataset.population_count:,} held-out requests"
    if dataset.request_count < dataset.population_count:
        label = f"a sample of {dataset.request_count:,} of {label}"
    return {
        "label": label,
        "requestCount": dataset.request_count,
        # Features keep double precision, so that a comparison with a threshold has the same result as in Python.
        "features": [[name, _encode_array(values, "<f8")] for name, values in dataset.features.items()],
        "ruleMasks": [_encode_array(mask, "u1") for mask in dataset.rule_masks],
        "means": [
            [
                name,
                _encode_array(mean.values, "<f4"),
                None if mean.weights is None else _encode_array(mean.weights, "<f4"),
            ]
            for name, mean in dataset.means.items()
        ],
        "rowCounts": _encode_array(dataset.row_counts, "<u4"),
        "percentiles": [[name, _encode_array(values, "<f4")] for name, values in dataset.percentiles.items()],
    }


def _encode_array(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes(), level=3)).decode()
