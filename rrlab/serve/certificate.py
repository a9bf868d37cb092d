"""Check that a certified router's modes and fallbacks are those that its quality test covered."""

import logging
from collections.abc import Iterator

from rrlab.config.experiment import Experiment
from rrlab.engines.distribution import label_distributions
from rrlab.errors import InputError, format_names
from rrlab.routers.base import Router
from rrlab.serve.mode_identity import describe_identity_change, identify_mode, is_comparable
from rrlab.storage.readers import PathLike

logger = logging.getLogger(__name__)


class CertificateCoverage:
    """Decide which modes of `experiment` may answer the requests that `router` sends to a mode."""

    def __init__(self, router: Router, experiment: Experiment) -> None:
        self._router = router
        self._experiment = experiment
        self._metadata = router.metadata
        self._labels = label_distributions(experiment)
        self._changes: dict[str, str] = {}
        self._unverifiable_modes: list[str] = []
        if self._metadata.is_certified:
            self._compare_tested_modes()
        self._safe_labels = {self._labels[name] for name in self._list_safe_modes()}

    def is_safe_substitute(self, mode_name: str, choice: str) -> bool:
        """Return whether `mode_name` has the output distribution of the baseline or of the router's `choice`."""
        if self._labels[mode_name] == self._labels[choice]:
            return True
        return mode_name not in self._changes and self._labels[mode_name] in self._safe_labels

    def check_modes(self, router_path: PathLike, allow_unproven: bool) -> None:
        """Check that the router's modes exist and, if it is certified, that its certificate covers them.

        Raises:
            InputError: A mode is unknown; or `allow_unproven` is false, and a mode has changed since the quality test
                or has a lossy fallback.
        """
        experiment = self._experiment
        unknown_modes = [name for name in self._router.used_modes if name not in experiment.modes]
        if unknown_modes:
            raise InputError(
                f"{router_path}: uses {format_names(unknown_modes)}; "
                f"{experiment.path} has {format_names(experiment.modes)}"
            )
        if not self._metadata.is_certified:
            return
        for name in self._unverifiable_modes:
            if name in self._router.used_modes:
                logger.warning("%s: cannot compare mode %r with what was tested: one has a `url`", router_path, name)
        faults = list(self._iterate_faults())
        if not faults:
            return
        message = f"{router_path}: its certificate does not cover {experiment.path}: {'; '.join(faults)}"
        if not allow_unproven:
            raise InputError(f"{message}. Correct that, test again, or pass --allow-unproven to use it anyway")
        logger.warning("%s", message)

    def _compare_tested_modes(self) -> None:
        for name, tested in self._metadata.tested_modes.items():
            if name not in self._experiment.modes:
                continue
            current = identify_mode(self._experiment, name)
            change = describe_identity_change(tested, current)
            if change:
                self._changes[name] = change
            elif not is_comparable(tested, current):
                self._unverifiable_modes.append(name)

    def _list_safe_modes(self) -> list[str]:
        """Return the unchanged modes that have the baseline's output distribution."""
        metadata = self._metadata
        names = {metadata.baseline or self._experiment.baseline, *metadata.lossless}
        if not metadata.is_certified:
            names.update([self._experiment.baseline, *self._experiment.lossless_modes])
        elif not metadata.fitted_on:  # A pool plan is certified only if all of its modes are lossless.
            names.update([*self._router.used_modes, *self._experiment.lossless_modes])
        elif not metadata.decision_digest:  # The test of such a router did not check `lossless` against outputs.
            names.update(self._experiment.lossless_modes)
        return [name for name in self._experiment.modes if name in names and name not in self._changes]

    def _iterate_faults(self) -> Iterator[str]:
        for name in self._router.used_modes:
            if name in self._changes:
                yield f"mode {name!r}: {self._changes[name]}"
            fallback = self._experiment.modes[name].fallback
            if fallback and not self.is_safe_substitute(fallback, name):
                cause = self._changes.get(fallback, "it was not tested as lossless")
                yield f"mode {name!r} falls back to {fallback!r}: {cause}"
