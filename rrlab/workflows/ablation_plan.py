"""Read and validate the plan of `rrlab ablate`, from a TOML file or a dict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field, field_validator

from rrlab.ablation.config import AblationConfig
from rrlab.ablation.registry import ABLATIONS, SEEDS_ABLATION
from rrlab.ablation.results import Setting
from rrlab.config.base import Settings, read_toml, validate_model
from rrlab.errors import InputError, format_names
from rrlab.storage.readers import PathLike
from rrlab.workflows.options import ValidatedOptions, parse_options

PATH_OPTIONS = ("experiment", "traces", "rule", "params", "arrivals")
# If the plan varies one of these and does not set it, the unchanged run takes the first value.
SOURCE_OPTIONS = ("experiment", "traces", "baseline")
MAX_REPEATS = 100


class _PlanModel(Settings):
    """The plan as written. Every key but `vary` and `repeats` is an option of `run`."""

    model_config = ConfigDict(extra="allow")

    vary: AblationConfig
    repeats: int = Field(default=1, ge=1, le=MAX_REPEATS)

    @field_validator("vary", mode="before")
    @classmethod
    def _rename_seed_option(cls, vary: object) -> object:
        if not isinstance(vary, Mapping) or "seed" not in vary:
            return vary
        if SEEDS_ABLATION in vary:
            raise ValueError(f"give only one of `seed` and `{SEEDS_ABLATION}`")
        return {SEEDS_ABLATION if name == "seed" else name: values for name, values in vary.items()}


@dataclass(frozen=True)
class AblationPlan:
    """A validated plan.

    Attributes:
        path: Its file, or None for a dict.
        source: Its name in error messages.
        options: The options of the unchanged run.
        repeats: The number of seeds that each variant is trained with.
        vary: The `[vary]` table.
        varied_options: For each varied option of `run`, the complete options of each setting.
    """

    path: Path | None
    source: str
    options: ValidatedOptions
    repeats: int
    vary: AblationConfig
    varied_options: dict[str, dict[Setting, ValidatedOptions]]


def read_plan(plan: PathLike | Mapping[str, Any]) -> AblationPlan:
    """Validate `plan` and every value in it. Paths are relative to its file, or for a dict to the working directory.

    Raises:
        InputError: The plan is unreadable, or has an invalid key or value.
    """
    if isinstance(plan, Mapping):
        path = None
        source = "plan"
        model = validate_model(_PlanModel, plan, source)
    else:
        path = Path(plan)
        source = str(plan)
        model = read_toml(_PlanModel, plan)
    directory = path.parent if path else Path()

    def parse_values(values: Mapping[str, object], location: str) -> ValidatedOptions:
        return parse_options({name: _resolve_path(name, value, directory) for name, value in values.items()}, location)

    named_values = {name: _name_values(name, values, source) for name, values in model.vary.option_values.items()}
    base_values = {name: named_values[name][0][1] for name in SOURCE_OPTIONS if name in named_values}
    base_values |= model.model_extra or {}
    options = parse_values(base_values, source)
    varied_options: dict[str, dict[Setting, ValidatedOptions]] = {name: {} for name in named_values}
    for name, pairs in named_values.items():
        for setting, value in pairs:
            if setting in varied_options[name]:
                raise InputError(f"{source}: vary.{name}: each value may appear once, got {setting!r} twice")
            setting_options = parse_values({**base_values, name: value}, f"{source}: vary.{name}")
            # A number takes the type of its option, so that 3 and 3.0 give the same cell in ablations.csv.
            is_number = not isinstance(setting, str) and isinstance(getattr(setting_options, name), float)
            varied_options[name][float(setting) if is_number else setting] = setting_options
    return AblationPlan(path, source, options, model.repeats, model.vary, varied_options)


def _resolve_path(name: str, value: object, directory: Path) -> object:
    if name in PATH_OPTIONS and isinstance(value, str | Path):
        return directory / Path(value).expanduser()
    return value


def _name_values(name: str, values: object, source: str) -> list[tuple[Setting, object]]:
    """Return each value of the option `name` with its setting. `values` is a list, or maps settings to values."""
    location = f"{source}: vary.{name}"
    if name not in ValidatedOptions.model_fields:
        matches = get_close_matches(name, [*ABLATIONS, *ValidatedOptions.model_fields], n=1)
        hint = f"did you mean {matches[0]!r}?" if matches else f"give an option of run, or {format_names(ABLATIONS)}"
        raise InputError(f"{location}: unknown key; {hint}")
    if name == "budget":
        raise InputError(
            f"{location}: cannot be varied, because every time budget would add to the same traces; "
            "collect one trace table for each, and vary `traces`"
        )
    if isinstance(values, Mapping) and values:
        return [(str(setting), value) for setting, value in values.items()]
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise InputError(f"{location}: expected a list of values, or a TOML table of named values")
    return [(_describe_value(name, value, index), value) for index, value in enumerate(values)]


def _describe_value(name: str, value: object, index: int) -> Setting:
    """Return the setting that stands for `value`, the entry at `index` among the values of the option `name`."""
    match value:
        case None:
            return "default"
        case bool():
            return str(value).lower()
        case int() | float() if name != "load":
            return value
        case int() | float() | str() | Path():
            return str(value)
        case list() | tuple():
            return ", ".join(map(str, value)) or "none"
        case Mapping() if name != "rule":
            return ", ".join(_list_assignments(value)) or "default"
    return f"{name} {index + 1}"


def _list_assignments(values: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _list_assignments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value}"
