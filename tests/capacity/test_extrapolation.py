from rrlab.capacity.extrapolation import Extrapolation, ExtrapolationKind, select_largest_extrapolations


def test_largest_extrapolation_is_furthest_from_its_bound():
    above = [Extrapolation("m", ExtrapolationKind.ABOVE_RANGE, "step_tokens", value, 100) for value in (900, 200)]
    below = [Extrapolation("m", ExtrapolationKind.BELOW_RANGE, "context_tokens", value, 900) for value in (500, 50)]
    assert select_largest_extrapolations([*above, *below]) == [above[0], below[1]]


def test_modes_that_differ_only_in_digits_stay_separate():
    extrapolations = [Extrapolation(mode, ExtrapolationKind.UNCALIBRATED) for mode in ("int4", "int8")]
    assert select_largest_extrapolations(extrapolations) == extrapolations
