"""`rrlab reproduce`: follow RequestRouter's protocol on your own traces, and then correct it step by step."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rrlab.ablation.reproduction import (
    FAIR_BASELINE,
    REQUIRED_ROUTERS,
    STUDY_BASELINE,
    Reproduction,
    reproduce_protocol,
)
from rrlab.config.experiment import get_bundled_experiment_path
from rrlab.errors import InputError, format_names
from rrlab.routers.io import read_rule_table
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.atomic import write_json
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.matrix import Matrix
from rrlab.traces.renaming import list_labels
from rrlab.workflows.inputs import build_inputs, list_input_paths
from rrlab.workflows.keywords import RunOptions
from rrlab.workflows.options import ValidatedOptions, parse_options
from rrlab.workflows.trace_resolution import ResolvedTraces, resolve_traces


def reproduce_study(
    experiment: PathLike | None = None,
    *,
    out: PathLike = "out/study",
    force: bool = False,
    **options: Unpack[RunOptions],
) -> Reproduction:
    """Compute the study's figures and the effect of each correction, and write them to study.json.

    The traces need the modes that the study's rules choose for them. The mode `fp16_eager` is the study's baseline,
    and `baseline` is the fair one. If only one of the two exists, it serves as both.

    Args:
        experiment: An experiment, whose missing traces are collected first. Without it, `traces` is required, and
            `baseline` defaults to the mode `fp16`, or else `fp16_eager`.
        out: The directory for study.json, and for the traces unless the experiment or `traces` names their path.
        force: Replace a study.json that this command did not write.
        **options: The keywords of `rrlab.run`, such as `traces`, `rename_modes` and `budget`.

    Raises:
        InputError: An input or option is invalid, or study.json is protected.
    """
    rules_directory = get_bundled_experiment_path().with_name("rules")
    earlier_rule_path = rules_directory / "requestrouter-earlier.json"
    defaults = {"rule": rules_directory / "requestrouter-final.json", "routers": list(REQUIRED_ROUTERS)}
    validated = parse_options({"experiment": experiment, **defaults, **options})
    if validated.experiment is None and validated.traces is None:
        raise InputError("reproduce: give --traces, or an experiment such as experiments/study.toml")
    input_paths = [earlier_rule_path, *list_input_paths(validated, Path(out))]
    output = OutputDirectory(out, "reproduce", ["study.json"], inputs=input_paths, force=force)

    earlier_rule = read_rule_table(earlier_rule_path)
    resolved = _select_default_baseline(resolve_traces(validated, output.path), validated)
    inputs = build_inputs(validated, resolved, extra_features=earlier_rule.features)
    _check_rule_modes(inputs.matrix, [earlier_rule, *filter(None, [inputs.config.rule])])
    reproduction = reproduce_protocol(inputs.matrix, inputs.config, earlier_rule, [*inputs.warnings, *inputs.notes])
    with output.stage() as staging_directory:
        write_json(staging_directory / "study.json", reproduction.to_dict())
    return reproduction


def _select_default_baseline(resolved: ResolvedTraces, options: ValidatedOptions) -> ResolvedTraces:
    if resolved.sources.baseline is not None:
        return resolved
    modes = [options.rename_modes.get(mode, mode) for mode in list_labels(resolved.table, "mode")]
    baseline = next((mode for mode in (FAIR_BASELINE, STUDY_BASELINE) if mode in modes), None)
    return replace(resolved, sources=replace(resolved.sources, baseline=baseline))


def _check_rule_modes(matrix: Matrix, rules: Iterable[RuleTable]) -> None:
    """Raise one InputError that lists every mode that `rules` choose for a request and that `matrix` lacks."""
    chosen_modes = {str(mode) for rule in rules for mode in rule.route_batch(matrix.features)}
    missing_modes = sorted(chosen_modes.difference(matrix.modes))
    if missing_modes:
        raise InputError(
            f"{matrix.source}: lacks the modes {format_names(missing_modes)}, which the study's rules choose; its "
            f"modes are {format_names(matrix.modes)}. Give --rename-mode OLD=NEW for each that has another name"
        )
