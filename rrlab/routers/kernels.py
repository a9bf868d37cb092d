"""Evaluate cost models in code compiled by numba.

All kernels are in one file, because numba invalidates a cached function only when that function's file changes, not
when a callee's does. Kernels do not check indices, so the parsers must validate every array's shape.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

MAX_LEAVES = 16  # per tree, so that a set of leaves fits in a uint16
ALL_LEAVES_MASK = 0xFFFF
MAX_STACK_ELEMENTS = 250_000  # trees or hidden units in one model, which bounds the stack use of a decision

# The fastmath flags let sums be reordered into vector instructions, while NaN and inf keep their meaning. Without
# numba's runtime nothing is allocated or reference-counted, which would take a third of a decision's time.
_kernel = njit(cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy", _nrt=False)


@intrinsic
def _allocate_on_stack(_typing_context: Any, count: Any, element_type: Any) -> Any:
    """Return a pointer to `count` uninitialised elements, valid until the calling kernel returns."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.alloca(context.get_data_type(element_type.dtype), arguments[0])

    return types.CPointer(element_type.dtype)(count, element_type), generate_code


@_kernel
def _choose_cheapest_mode(outputs: np.ndarray, prices: np.ndarray, price_row: int) -> int:
    """Return the index of the mode with the lowest sum of predicted cost and price. See `CostModel` for `outputs`."""
    mode_count = prices.shape[1]
    inverse_scale = math.exp(-min(max(np.float64(outputs[mode_count]), -300.0), 300.0))
    best_mode = 0
    min_cost = np.inf
    for mode in range(mode_count):
        cost = outputs[mode] + prices[price_row, mode] * inverse_scale
        if cost < min_cost:
            best_mode = mode
            min_cost = cost
    return best_mode


@_kernel
def choose_cheapest_modes(outputs: np.ndarray, prices: np.ndarray, price_rows: np.ndarray, out: np.ndarray) -> None:
    """Write the index of each request's cheapest mode to `out`."""
    for request in range(len(price_rows)):
        out[request] = _choose_cheapest_mode(outputs[request], prices, price_rows[request])


@_kernel
def _predict_gbm(edges: np.ndarray, masks: np.ndarray, leaves: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Write the outputs for one request to `out`, using QuickScorer (Lucchese et al., 2015).

    Each feature's bin eliminates some leaves of every tree. The leftmost remaining leaf is the tree's prediction.
    """
    output_count, trees_per_output, _ = leaves.shape
    remaining_leaves = _allocate_on_stack(output_count * trees_per_output, np.uint16)
    for tree in range(output_count * trees_per_output):
        remaining_leaves[tree] = ALL_LEAVES_MASK
    for feature in range(edges.shape[0]):
        value = x[feature]
        bin_index = 1 if value == value else 0  # bin 0 is for NaN
        for edge in range(edges.shape[1]):
            bin_index += value > edges[feature, edge]
        for tree in range(output_count * trees_per_output):
            remaining_leaves[tree] &= masks[feature, bin_index, tree]
    for output in range(output_count):
        total = np.float32(0)
        for tree in range(trees_per_output):
            leaf = np.uint32(trailing_zeros(np.uint32(remaining_leaves[output * trees_per_output + tree])))
            total += leaves[output, tree, leaf]
        out[output] = total


@_kernel
def choose_gbm_mode(
    edges: np.ndarray, masks: np.ndarray, leaves: np.ndarray, prices: np.ndarray, price_row: int, x: np.ndarray
) -> int:
    """Return the index of the cheapest mode for the encoded request `x`. See `GbmModel.arrays`."""
    outputs = _allocate_on_stack(len(leaves), np.float32)
    _predict_gbm(edges, masks, leaves, x, outputs)
    return _choose_cheapest_mode(outputs, prices, price_row)


@_kernel
def predict_gbm_batch(edges: np.ndarray, masks: np.ndarray, leaves: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Write the outputs for each row of `x` to the same row of `out`."""
    for request in range(len(x)):
        _predict_gbm(edges, masks, leaves, x[request], out[request])


@_kernel
def _standardize(value: float, scaling_parameters: np.ndarray) -> float:
    """Clip `value` to the training range and standardise its logarithm, using a row of `MlpModel.inputs`."""
    unit = scaling_parameters[1]
    low = scaling_parameters[2]
    high = scaling_parameters[3]
    center = scaling_parameters[4]
    spread = scaling_parameters[5]
    clipped_value = min(max(value, low), high)
    return (math.log(1 + (clipped_value - low) / unit) - center) / spread


@_kernel
def standardize_in_place(values: np.ndarray, scaling_parameters: np.ndarray) -> None:
    """Replace each of `values` by the MLP's input for it. `scaling_parameters` is a row of `MlpModel.inputs`."""
    for index in range(len(values)):
        values[index] = _standardize(values[index], scaling_parameters)


@_kernel
def _predict_mlp(
    inputs: np.ndarray, first: np.ndarray, second: np.ndarray, last: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Write the ensemble's outputs for one request to `out`. See `MlpModel` for the arrays."""
    member_count = second.shape[0]
    width = second.shape[2]
    unit_count = member_count * width
    first_activations = _allocate_on_stack(first.shape[1], np.float32)
    second_activations = _allocate_on_stack(unit_count, np.float32)

    for unit in range(first.shape[1]):
        first_activations[unit] = first[first.shape[0] - 1, unit]  # the bias
    for feature in range(inputs.shape[0]):
        value = x[feature]
        weight_row = int(inputs[feature, 0])  # a feature's first row is for a missing value
        input_value = np.float32(1)
        if value == value and inputs[feature, 1] == 0:  # a label, which is one-hot encoded
            weight_row += 1 + int(value)
        elif value == value:
            weight_row += 1
            input_value = np.float32(_standardize(value, inputs[feature]))
        for unit in range(first.shape[1]):
            first_activations[unit] += input_value * first[weight_row, unit]
    for unit in range(unit_count):
        first_activations[unit] = max(first_activations[unit], np.float32(0))

    for member in range(member_count):
        for unit in range(width):
            total = np.float32(0)
            for input_unit in range(width):
                total += first_activations[member * width + input_unit] * second[member, unit, input_unit]
            second_activations[member * width + unit] = max(total + second[member, width, unit], np.float32(0))

    for output in range(last.shape[0]):
        total = first_activations[unit_count + output]  # the skip connection
        for unit in range(unit_count):
            total += second_activations[unit] * last[output, unit]
        out[output] = total


@_kernel
def choose_mlp_mode(
    inputs: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    last: np.ndarray,
    prices: np.ndarray,
    price_row: int,
    x: np.ndarray,
) -> int:
    """Return the index of the cheapest mode for the encoded request `x`."""
    outputs = _allocate_on_stack(len(last), np.float32)
    _predict_mlp(inputs, first, second, last, x, outputs)
    return _choose_cheapest_mode(outputs, prices, price_row)


@_kernel
def predict_mlp_batch(
    inputs: np.ndarray, first: np.ndarray, second: np.ndarray, last: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Write the outputs for each row of `x` to the same row of `out`."""
    for request in range(len(x)):
        _predict_mlp(inputs, first, second, last, x[request], out[request])
