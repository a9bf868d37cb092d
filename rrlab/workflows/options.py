"""Validate the options shared by the commands that train or score routers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from pydantic import (
    ConfigDict,
    Field,
    InstanceOf,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_validator,
)

from rrlab.config.base import Settings, validate_model
from rrlab.config.plugins import import_function
from rrlab.errors import format_names
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.learn.trainers.registry import DEFAULT_ROUTER_NAMES, ROUTER_NAMES, TABLE_ROUTER
from rrlab.routers.base import Router
from rrlab.routers.io import read_rule_table
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.readers import read_json
from rrlab.traces.column_mapping import ColumnsField, RenamesField

MAX_GPUS = 64
DEPLOYMENT_OPTION_NAMES = ("load", "rate", "arrivals", "gpus")


class ValidatedOptions(Settings):
    """`RunOptions` and the experiment path after validation, with defaults applied."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    experiment: Path | dict[str, Any] | None = None
    traces: Path | pd.DataFrame | None = None
    columns: ColumnsField = {}
    rename_modes: RenamesField = {}
    rename_tasks: RenamesField = {}
    baseline: str | None = None
    lossless: list[str] = []
    rule: Path | InstanceOf[RuleTable] | None = None
    routers: list[str] | None = None
    features: list[str] | None = None
    objective: Literal["latency", "energy"] = "latency"
    energy_weight: float | None = Field(default=None, ge=0, le=1)
    max_p95_ms: float | None = Field(default=None, gt=0)
    max_ttft_ms: float | None = Field(default=None, gt=0)
    max_tpot_ms: float | None = Field(default=None, gt=0)
    load: str | None = Field(default=None, coerce_numbers_to_str=True)
    rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    arrivals: Path | None = None
    arrivals_columns: ColumnsField = {}
    gpus: int = Field(default=1, ge=1, le=MAX_GPUS)
    memory_mb: float | None = Field(default=None, gt=0)
    max_drop: float = Field(default=1.5, ge=0, lt=100)
    max_disagreement: float | None = Field(default=None, ge=0, lt=1)
    min_similarity: float | None = Field(default=None, gt=0, le=1)
    confidence: float = Field(default=0.95, gt=0.5, lt=1)
    per_task: bool = False
    allow_unproven: bool = False
    params: Hyperparameters = Hyperparameters()
    budget: Any = None  # validated by parse_duration_s when traces are collected
    seed: int = Field(default=0, ge=0, lt=2**31 - 1)

    _params_path: Path | None = PrivateAttr(default=None)

    @property
    def params_path(self) -> Path | None:
        """Return the file that `params` was read from, if any."""
        return self._params_path

    @property
    def router_names(self) -> tuple[str, ...]:
        """Return the routers to train besides the table, which is always trained."""
        names = dict.fromkeys(self.routers or DEFAULT_ROUTER_NAMES)
        return tuple(name for name in names if name != TABLE_ROUTER)

    @property
    def feature_columns(self) -> list[str]:
        """Return the entries of `features` that name a column of the traces."""
        return [name for name in self.features or () if not is_import_path(name)]

    @property
    def feature_plugins(self) -> list[str]:
        """Return the entries of `features` that name a plug-in."""
        return [name for name in self.features or () if is_import_path(name)]

    @field_validator("params", mode="before")
    @classmethod
    def _read_params_file(cls, value: object) -> object:
        return read_json(value) if isinstance(value, str | Path) else value

    @model_validator(mode="wrap")
    @classmethod
    def _record_params_path(cls, data: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        options = validate(data)
        params = data.get("params") if isinstance(data, dict) else None
        if isinstance(params, str | Path):
            options._params_path = Path(params)
        return options

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if self.objective == "energy" and self.energy_weight is not None:
            raise ValueError("give either the objective `energy` or an energy weight")
        return self

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        names = [name for name in ("load", "rate", "arrivals") if getattr(self, name) is not None]
        if len(names) > 1:
            raise ValueError(f"give only one of {format_names(names)}")
        if self.arrivals_columns and self.arrivals is None:
            raise ValueError("arrivals_columns: applies only with `arrivals`")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in (*self.router_names, *self.feature_plugins):
            if is_import_path(name):
                import_function(name)
        unknown_names = [name for name in self.router_names if name not in ROUTER_NAMES and not is_import_path(name)]
        if unknown_names:
            raise ValueError(
                f"unknown router {format_names(unknown_names)}; choose from {format_names(DEFAULT_ROUTER_NAMES)}, "
                "or give module:function"
            )
        return self


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module:function`."""
    module_name, separator, function_name = name.partition(":")
    return bool(separator) and all(part.isidentifier() for part in (*module_name.split("."), function_name))


def parse_options(values: Mapping[str, object], source: str = "options") -> ValidatedOptions:
    """Validate `values`, in which None selects the default. `source` is their origin in error messages.

    Raises:
        InputError: An option is unknown or invalid, or a plug-in cannot be imported.
    """
    specified_values = {name: value for name, value in values.items() if value is not None}
    rule = specified_values.get("rule")
    if isinstance(rule, Mapping | Router):
        specified_values["rule"] = read_rule_table(rule, f"{source}: rule")
    return validate_model(ValidatedOptions, specified_values, source)
