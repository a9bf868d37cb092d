"""Prepare the matrix, the training configuration and the diagnostics that the training and scoring commands share."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from rrlab.errors import InputError
from rrlab.evaluate import diagnostics
from rrlab.evaluate.seen_requests import encode_seen_requests, mask_seen_requests
from rrlab.evaluate.stored_quality import parse_stored_quality
from rrlab.features.drift import TrafficSketch, build_sketch
from rrlab.features.names import TASK
from rrlab.learn.config import TrainingConfig
from rrlab.process_pool import release_free_memory
from rrlab.progress import report_progress
from rrlab.quality.gaps import find_evidence_gaps
from rrlab.quality.lossless import check_lossless_claims
from rrlab.quality.result import QualityResult
from rrlab.report.evidence_summary import describe_evidence_gap, describe_lossless_violation
from rrlab.routers.base import Router
from rrlab.routers.io import read_router
from rrlab.routers.metadata import VERDICT_KEYS, ModeIdentity, RouterMetadata, sample_fingerprints
from rrlab.storage.checksum import CHECKSUM_KEY
from rrlab.traces.compression import compress_table, release_table_memory
from rrlab.traces.fingerprints import compute_fingerprints
from rrlab.traces.matrix import Matrix
from rrlab.traces.matrix_builder import build_matrix
from rrlab.traces.metadata import get_metadata_path
from rrlab.traces.metadata_checks import list_metadata_notes, list_metadata_warnings
from rrlab.traces.renaming import list_router_label_warnings
from rrlab.workflows.certificates import identify_tested_modes
from rrlab.workflows.labels import apply_renames, check_label_case
from rrlab.workflows.options import ValidatedOptions
from rrlab.workflows.trace_resolution import ResolvedTraces, locate_sources, resolve_traces
from rrlab.workflows.training_config import build_training_config, list_declared_lossless_modes

MIN_WARNING_GAP_SHARE = 0.05  # of the requests; a smaller gap in the evidence is a note


@dataclass(frozen=True)
class TraceDiagnostics:
    """Messages about the traces. A warning casts doubt on the figures; a note qualifies them."""

    warnings: list[str]
    notes: list[str]


@dataclass(frozen=True)
class PreparedInputs:
    """Everything that training or scoring needs, read and validated."""

    matrix: Matrix
    config: TrainingConfig
    fingerprints: np.ndarray  # hashes of the measurements, by which a saved router recognises its training data
    notes: list[str]
    warnings: list[str]
    load_times_s: dict[str, float]  # by mode, where known
    tested_modes: dict[str, ModeIdentity]  # by mode, where known
    resolved: ResolvedTraces  # from `prepare_inputs`, its table is a result of `compress_table`

    @property
    def quality_terms(self) -> dict[str, Any]:
        """Return the baseline and the budget that a quality result refers to, as keywords of `RouterMetadata`."""
        return {"baseline": self.matrix.modes[self.matrix.baseline], **asdict(self.config.budget)}

    @property
    def rule_quality(self) -> QualityResult | None:
        """Return `get_stored_quality` of the user's rule table."""
        return self.get_stored_quality(self.config.rule) if self.config.rule else None

    @cached_property
    def _traffic_sketch(self) -> TrafficSketch:
        return build_sketch(self.matrix.features[list(self.config.features)])

    def save_router(self, router: Router, quality: QualityResult, path: Path) -> None:
        """Write `attach_metadata(router, quality)` to `path`."""
        self.attach_metadata(router, quality).save(path)

    def attach_metadata[Kind: Router](self, router: Kind, quality: QualityResult) -> Kind:
        """Return an independent copy of `router` whose metadata is `quality` and a description of these inputs."""
        metadata = RouterMetadata(
            **quality.to_dict(),
            **self.quality_terms,
            lossless=self.config.lossless,
            fitted_on=sample_fingerprints(self.fingerprints),
            traffic=self._traffic_sketch,
            tested_modes=self.tested_modes,
        )
        router = cast(Kind, read_router(router.to_dict()))
        router.set_metadata(metadata)
        if not quality.is_certified:
            # `fitted_on` does not recognise requests that are measured again or renamed, which must not certify it.
            router.about |= encode_seen_requests(self.matrix, self.config.rule or router)
        return router

    def attach_verdict(self, router: Router, quality: QualityResult) -> Router:
        """Return a copy of `router` with `quality` as its verdict. It keeps its provenance and the user's keys."""
        metadata = replace(
            router.metadata,
            **quality.to_dict(),
            **self.quality_terms,
            lossless=self.config.lossless,
            tested_modes=self.tested_modes,
            quality_before_edit=None,
        )
        replaced_keys = {*router.metadata.to_dict(), *VERDICT_KEYS, CHECKSUM_KEY}
        tested_router = copy.copy(router)
        tested_router.set_metadata(metadata)
        tested_router.about |= {key: value for key, value in router.about.items() if key not in replaced_keys}
        return tested_router

    def overlaps_training_data(self, router: Router) -> bool:
        """Return whether `router` was trained on some of these measurements, or chosen on some of these requests."""
        return router.metadata.is_fitted_on(self.fingerprints) or bool(mask_seen_requests(router, self.matrix).any())

    def is_untestable(self, router: Router) -> bool:
        """Return whether `router` was trained on these traces and lacks a certificate for terms at least as strict."""
        return self.overlaps_training_data(router) and not self._has_valid_certificate(router)

    def get_stored_quality(self, router: Router) -> QualityResult | None:
        """Return the verdict in the file of `router`, if it was trained on these traces and the verdict applies."""
        if not self.overlaps_training_data(router):
            return None
        if self._has_valid_certificate(router) or self._has_same_terms(router):
            return parse_stored_quality(router.metadata)
        return None

    def _has_valid_certificate(self, router: Router) -> bool:
        metadata = router.metadata
        assumed_lossless_modes = set(metadata.lossless).intersection(router.used_modes)
        return metadata.is_certified_for(**self.quality_terms) and assumed_lossless_modes <= set(self.config.lossless)

    def _has_same_terms(self, router: Router) -> bool:
        metadata = router.metadata
        has_same_budget = all(getattr(metadata, name) == value for name, value in self.quality_terms.items())
        return has_same_budget and set(metadata.lossless) == set(self.config.lossless)

    def require_groups(self, min_count: int, job_name: str) -> None:
        """Raise an InputError that names `job_name` if the traces have fewer than `min_count` groups."""
        if self.matrix.group_count < min_count:
            raise InputError(
                f"{self.matrix.source}: {job_name} needs {min_count} independent groups of requests, "
                f"and has {self.matrix.group_count}"
            )


def list_input_paths(options: ValidatedOptions, output_directory: Path | None = None) -> list[Path]:
    """List the files that `prepare_inputs` reads for the same arguments. Only the experiment file is read here."""
    sources = locate_sources(options, output_directory)
    paths = [path for path in (sources.rule_path, options.params_path, options.arrivals) if path is not None]
    if isinstance(sources.traces, Path):
        paths += [sources.traces, get_metadata_path(sources.traces)]
    if sources.experiment:
        paths += sources.experiment.input_paths
    return paths


def prepare_inputs(
    options: ValidatedOptions, output_directory: Path | None, routers: Sequence[Router] = ()
) -> PreparedInputs:
    """Resolve the traces, build the matrix and the training configuration, and diagnose the traces.

    Args:
        options: The command's options. With an experiment, missing measurements are collected first.
        output_directory: Where an experiment that names no traces keeps them. With None, nothing is written.
        routers: Routers to be scored on the matrix, which must therefore hold their features too.

    Raises:
        InputError: An input is missing or invalid, or collection fails.
    """
    inputs = build_inputs(options, resolve_traces(options, output_directory), routers)
    # From here on, only the simulator reads the table.
    inputs = replace(inputs, resolved=replace(inputs.resolved, table=compress_table(inputs.resolved.table)))
    release_table_memory()
    release_free_memory()
    return inputs


def build_inputs(
    options: ValidatedOptions,
    resolved: ResolvedTraces,
    routers: Sequence[Router] = (),
    extra_features: Sequence[str] = (),
) -> PreparedInputs:
    """Do the work of `prepare_inputs` on traces that are already resolved. The matrix also holds `extra_features`."""
    report_progress("Pairing the traces")
    resolved = apply_renames(resolved, options)
    rule = resolved.rule
    scored_routers = [*routers, rule] if rule else list(routers)
    check_label_case(resolved)
    router_features = [*extra_features, *(name for router in scored_routers for name in router.features)]
    matrix = build_matrix(resolved.table, resolved.sources.baseline, [*options.feature_columns, *router_features])
    if resolved.metadata.settled_loads:  # Otherwise the stopping rules would decide how much each load counts.
        matrix = matrix.equalize_loads()
    config = build_training_config(options, resolved, matrix)
    messages = diagnose_traces(options, resolved, matrix, config, scored_routers)
    inputs = PreparedInputs(
        matrix=matrix,
        config=config,
        fingerprints=compute_fingerprints(resolved.table),
        notes=messages.notes,
        warnings=messages.warnings,
        load_times_s=_collect_load_times_s(resolved),
        tested_modes=identify_tested_modes(resolved.metadata, resolved.sources.experiment),
        resolved=resolved,
    )
    if rule is None:
        return inputs
    rule_name = str(resolved.sources.rule_path or "The rule table")
    saw_requests = inputs.overlaps_training_data(rule)
    warnings = diagnostics.check_router_provenance(rule, rule_name, saw_requests)
    config = replace(config, rule_untestable=inputs.is_untestable(rule), rule_saw_requests=saw_requests)
    return replace(inputs, config=config, warnings=[*inputs.warnings, *warnings])


def diagnose_traces(
    options: ValidatedOptions,
    resolved: ResolvedTraces,
    matrix: Matrix,
    config: TrainingConfig,
    routers: Sequence[Router],
) -> TraceDiagnostics:
    """Run every check on the traces and their metadata. `routers` are the existing routers to be scored on them."""
    table = resolved.table
    baseline = matrix.modes[matrix.baseline]
    warnings = list_metadata_warnings(resolved.metadata, baseline)
    if options.features is None and not (config.features or routers):
        warnings.append(diagnostics.describe_missing_features(table))
    for router in routers:
        warnings += list_router_label_warnings(table, TASK, router.get_labels(TASK))
    warnings += diagnostics.check_simulated_rows(table)
    warnings += diagnostics.check_early_stopping(matrix)
    warnings += diagnostics.check_untimed_failures(table, baseline)
    experiment = resolved.sources.experiment
    evidence_messages = _diagnose_evidence(matrix, config, list_declared_lossless_modes(options, experiment, matrix))
    warnings += evidence_messages.warnings

    notes = [experiment.note] if experiment and experiment.note else []
    notes += evidence_messages.notes
    notes += diagnostics.check_router_features(routers, matrix.features)
    notes += list_metadata_notes(resolved.metadata)
    notes += diagnostics.check_stale_requests(resolved.stale_request_count)
    notes += diagnostics.check_unpaired_rows(matrix)
    notes += diagnostics.check_failed_rows(matrix)
    notes += diagnostics.check_similarity_reference(matrix)
    if config.objective.energy_weight:
        notes += diagnostics.check_energy_coverage(matrix)
    return TraceDiagnostics(warnings, notes)


def _diagnose_evidence(matrix: Matrix, config: TrainingConfig, declared_modes: list[str]) -> TraceDiagnostics:
    """Report the contradicted claims about modes, and the requests that are no evidence on quality."""
    contradicted_modes = set(declared_modes) - set(config.lossless)
    violations = check_lossless_claims(matrix, declared_modes) if contradicted_modes else []
    warnings = [describe_lossless_violation(violation) for violation in violations]
    evaluator = config.create_evaluator(matrix)
    warnings += diagnostics.check_split_modes(evaluator.split_modes)
    notes = [f"{mode} is declared lossless, but is tested as a lossy mode." for mode in sorted(contradicted_modes)]
    for gap in find_evidence_gaps(matrix):
        if gap.request_count >= MIN_WARNING_GAP_SHARE * len(matrix) and not evaluator.safe_mask.all():
            warnings.append(describe_evidence_gap(gap))
        else:
            notes.append(describe_evidence_gap(gap))
    return TraceDiagnostics(warnings, notes)


def _collect_load_times_s(resolved: ResolvedTraces) -> dict[str, float]:
    """Return each mode's launch time from the metadata, or else its longest reload in the table."""
    table = resolved.table
    load_times_s: dict[str, float] = {}
    if "reload_ms" in table:
        max_reload_ms = table[table.reload_ms > 0].groupby("mode").reload_ms.max()
        load_times_s = (max_reload_ms / 1000).to_dict()
    return load_times_s | resolved.metadata.get_load_times_s()
