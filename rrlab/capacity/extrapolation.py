"""Find where a simulation leaves the range that its profile was calibrated on."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from rrlab.capacity.profile import Profile
from rrlab.capacity.simulator import Simulation

RANGE_TOLERANCE = 1.1


class ExtrapolationKind(Enum):
    UNCALIBRATED = auto()  # the profile's coefficients are assumptions
    ABOVE_RANGE = auto()  # a maximum exceeds that of the calibration log
    BELOW_RANGE = auto()  # a mean is below the usual values of the calibration log
    SIMULATED_LOG = auto()  # the calibration log was itself simulated


@dataclass(frozen=True)
class Extrapolation:
    """A reason to distrust simulated figures. The last three fields apply to ABOVE_RANGE and BELOW_RANGE."""

    mode: str
    kind: ExtrapolationKind
    quantity: str = ""  # a key of `Simulation.maxima`
    value: float = 0
    calibrated_bound: int = 0

    @property
    def distance(self) -> float:
        return abs(self.value - self.calibrated_bound)


def find_extrapolations(simulation: Simulation, profile: Profile) -> list[Extrapolation]:
    """Return every way in which `simulation` is not supported by the calibration of `profile`."""
    calibration = profile.calibration
    if calibration is None:
        return [Extrapolation(profile.mode, ExtrapolationKind.UNCALIBRATED)]
    extrapolations = []
    for quantity, value in simulation.maxima.items():
        bound = getattr(calibration, quantity)
        if value > RANGE_TOLERANCE * bound:
            extrapolations.append(Extrapolation(profile.mode, ExtrapolationKind.ABOVE_RANGE, quantity, value, bound))
    # A log whose KV cache was always full cannot separate `context_token_ms` from `step_ms`.
    mean_context = simulation.mean_context_tokens
    min_context = calibration.least_context_tokens
    if RANGE_TOLERANCE * mean_context < min_context:
        extrapolations.append(
            Extrapolation(profile.mode, ExtrapolationKind.BELOW_RANGE, "context_tokens", mean_context, min_context)
        )
    if calibration.simulated:
        extrapolations.append(Extrapolation(profile.mode, ExtrapolationKind.SIMULATED_LOG))
    return extrapolations


def select_largest_extrapolations(extrapolations: Iterable[Extrapolation]) -> list[Extrapolation]:
    """Return the one furthest from its bound for each mode, kind and quantity."""
    largest: dict[tuple[str, ExtrapolationKind, str], Extrapolation] = {}
    for extrapolation in extrapolations:
        key = (extrapolation.mode, extrapolation.kind, extrapolation.quantity)
        if key not in largest or extrapolation.distance > largest[key].distance:
            largest[key] = extrapolation
    return list(largest.values())
