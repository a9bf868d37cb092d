"""Route by predicting each mode's cost and choosing the cheapest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numba
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rrlab.errors import InputError
from rrlab.routers.base import FeatureColumns, Router
from rrlab.routers.codegen import assign_variable_names, compile_route_source, generate_route_source
from rrlab.routers.conditions import map_labels_to_indices
from rrlab.routers.feature_batch import Encoding, FeatureBatch
from rrlab.routers.kernels import choose_cheapest_modes
from rrlab.routers.rule_table import RuleTable, parse_rule_table

# The feature tuple is padded to a multiple of this length, so that one compiled kernel serves most routers.
FEATURE_BLOCK_SIZE = 8


class CostModel(Protocol):
    """Predict each mode's cost relative to the request's scale, followed by the logarithm of that scale."""

    @property
    def kernel(self) -> Any:
        """Return a numba function of `(*arrays, prices, price_row, x)` that gives the cheapest mode's index."""

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return the model's parameters, as the leading arguments of `kernel`."""

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return a requests x (modes + 1) array for the encoded features `x`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the router file's `kind` and the model's parameters."""


# Takes the file's `model` value, the encoding and the output count. Raises ValueError if they are inconsistent.
type CostModelParser = Callable[[object, Encoding, int], CostModel]


@dataclass(repr=False)
class CostModelRouter(Router):
    """Choose the mode that minimises the predicted cost plus the price of its quality risk.

    Attributes:
        regions: A rule table whose "modes" are row numbers of `prices`.
        prices: A regions x modes array of the cost that is added for quality risk; inf disallows the mode.
    """

    model: CostModel
    encoding: Encoding
    mode_names: tuple[str, ...]
    regions: RuleTable
    prices: np.ndarray
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def modes(self) -> tuple[str, ...]:
        return self.mode_names

    @property
    def used_modes(self) -> tuple[str, ...]:
        allowed_mask = np.isfinite(self.prices).any(axis=0)
        return tuple(mode for mode, is_allowed in zip(self.mode_names, allowed_mask, strict=True) if is_allowed)

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.encoding.names, *self.regions.features)))

    def get_labels(self, feature: str) -> set[str]:
        return set(self.encoding.labels.get(feature, ()))

    def compile_route(self) -> Callable[..., str]:
        variable_names = assign_variable_names(self.features)
        arrays = {f"_ARRAY{index}": array for index, array in enumerate((*self.model.arrays, self.prices))}
        feature_expressions, label_encoders = self._generate_feature_expressions(variable_names)
        feature_tuple_type = numba.types.UniTuple(numba.float64, len(feature_expressions))
        # Calling the compiled overload directly skips numba's dispatch on the argument types.
        kernel = self.model.kernel.compile((*map(numba.typeof, arrays.values()), numba.int64, feature_tuple_type))

        region_rules = self.regions.rules_with_default
        array_arguments = ", ".join(arrays)
        feature_tuple = f"({', '.join(feature_expressions)})"
        source = generate_route_source(
            [rule.when for rule in region_rules],
            [f"_MODES[_KERNEL({array_arguments}, {int(rule.mode)}, {feature_tuple})]" for rule in region_rules],
            variable_names,
            numeric_features=[name for name in self.encoding.names if name not in self.encoding.labels],
        )
        return compile_route_source(source, _MODES=self.modes, _KERNEL=kernel, **arrays, **label_encoders)

    def choose_mode_indices(self, columns: FeatureColumns) -> np.ndarray:
        return self.choose_from_outputs(self.predict_outputs(columns), columns)

    def predict_outputs(self, columns: FeatureColumns) -> np.ndarray:
        """Return the outputs of `model` for the requests in `columns`."""
        return self.model.predict(self.encoding.encode(FeatureBatch(columns)))

    def choose_from_outputs(self, outputs: np.ndarray, columns: FeatureColumns) -> np.ndarray:
        """Return `choose_mode_indices(columns)`, given `predict_outputs(columns)`."""
        price_row_by_rule = np.array([int(rule.mode) for rule in self.regions.rules_with_default])
        price_rows = price_row_by_rule[self.regions.match_rules(columns)]
        mode_indices = np.empty(len(outputs), np.int64)
        choose_cheapest_modes(outputs, self.prices, price_rows, mode_indices)
        return mode_indices

    def to_dict(self) -> dict[str, Any]:
        model_data = self.model.to_dict()
        kind = model_data.pop("kind")
        prices = self.prices.astype(object)
        prices[np.isinf(self.prices)] = None  # JSON has no infinity
        return {
            "kind": kind,
            "modes": self.modes,
            "features": self.encoding.names,
            "labels": self.encoding.labels,
            "regions": self.regions.to_dict(),
            "prices": prices.tolist(),
            "model": model_data,
        }

    def _generate_feature_expressions(self, variable_names: dict[str, str]) -> tuple[list[str], dict[str, object]]:
        """Return the expression for each element of the kernel's `x`, and the label encoders that those call."""
        expressions = []
        label_encoders: dict[str, object] = {}
        for feature_index, name in enumerate(self.encoding.names):
            if name not in self.encoding.labels:
                expressions.append(variable_names[name])
                continue
            index_by_label = map_labels_to_indices(self.encoding.labels[name])
            code_by_label = {label: float(index) for label, index in index_by_label.items()}
            encoder_name = f"_CODE{feature_index}"
            label_encoders[encoder_name] = code_by_label.get
            expressions.append(f"{encoder_name}({variable_names[name]}, NAN)")
        padding_length = FEATURE_BLOCK_SIZE - len(expressions) % FEATURE_BLOCK_SIZE
        expressions.extend(["0.0"] * padding_length)
        return expressions, label_encoders


class _StoredCostModelRouter(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    modes: tuple[str, ...] = Field(min_length=1)
    features: tuple[str, ...]
    labels: dict[str, list[str]]
    regions: dict[str, object]
    prices: list[list[float | None]]
    model: dict[str, object]


def parse_cost_model_router(data: dict[str, Any], source: str, parse_model: CostModelParser) -> CostModelRouter:
    """Build a router from the JSON object `data`, validating every shape, because the kernels do not check indices.

    Raises:
        InputError: If a key is missing or inconsistent with the others. The message starts with `source`.
    """
    message_prefix = f"{source}: a damaged {data['kind']} router"
    try:
        return _build_router(_StoredCostModelRouter.model_validate(data), parse_model)
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{message_prefix} (`{key_path}`: {first_error['msg']})") from error
    except ValueError as error:
        raise InputError(f"{message_prefix} ({error})") from error


def _build_router(stored: _StoredCostModelRouter, parse_model: CostModelParser) -> CostModelRouter:
    mode_count = len(stored.modes)
    encoding = Encoding(stored.features, stored.labels)
    model = parse_model(stored.model, encoding, mode_count + 1)
    if any(len(row) != mode_count for row in stored.prices):
        raise ValueError(f"each row of `prices` must have {mode_count} entries, one for each mode")
    regions = parse_rule_table(stored.regions, "`regions`")
    for price_row in regions.modes:
        if not price_row.isdecimal() or int(price_row) >= len(stored.prices):
            raise ValueError(f"`regions` refers to row {price_row!r} of `prices`, which has {len(stored.prices)} rows")
    prices = np.nan_to_num(np.array(stored.prices, float), nan=np.inf)
    return CostModelRouter(model, encoding, stored.modes, regions, prices)
