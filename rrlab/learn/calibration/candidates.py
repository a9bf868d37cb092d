"""The routers among which a `Calibrator` selects, and how each is certified."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rrlab.routers.base import Router


class CandidateKind(Enum):
    SAFE = auto()  # only the baseline and lossless modes
    DISTRIBUTION = auto()  # one certified distribution, and safe modes on the tasks where it violates a limit
    TESTED = auto()  # a member of a fixed sequence that the held-out groups test
    UNCERTIFIED = auto()  # selected on its observed loss


@dataclass(frozen=True)
class CandidateSettings:
    """Everything that determines a candidate's penalties, apart from the fitting requests.

    Attributes:
        kind: How the candidate is certified.
        risk_level: The estimated risk allowed on scored requests, as a multiple of the budget.
        distribution_ids: The lossy distributions that may serve unscored requests or, for `DISTRIBUTION`, any request.
    """

    kind: CandidateKind
    risk_level: float = 0.0
    distribution_ids: tuple[int, ...] = ()


SAFE_SETTINGS = CandidateSettings(CandidateKind.SAFE)


@dataclass(frozen=True)
class RouterCandidate:
    """A trainer's router for one `CandidateSettings`."""

    router: Router
    settings: CandidateSettings
    choices: np.ndarray  # the mode index of each request of the calibrator's matrix


@dataclass(frozen=True)
class CertificationGap:
    """How much a trainer's certified candidate gives up against its uncertified one."""

    has_gain: bool  # the uncertified candidate uses a lossy mode, and saves at least MIN_REPORTED_GAIN more
    is_mostly_uncertified: bool  # and that is most of what the lossy modes save
