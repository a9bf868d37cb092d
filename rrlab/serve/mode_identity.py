"""Identify a mode by its weights and output-changing settings, wherever its files are stored."""

import re
from pathlib import PurePath

from rrlab.config.experiment import Experiment
from rrlab.engines.distribution import select_output_settings
from rrlab.engines.fingerprints import compute_weights_fingerprint
from rrlab.errors import format_names
from rrlab.routers.metadata import ModeIdentity
from rrlab.storage.hashing import hash_value
from rrlab.traces.metadata import ModeSettings

SETTING_DIGEST_LENGTH = 8
REQUEST_SETTING_PREFIX = "request."
# The directory part of an absolute or explicitly relative path, or of any path to a GGUF or Jinja file.
_DIRECTORY_PATTERN = re.compile(r"(?<!\S)(?:(?:~|\.\.?)?/(?:[^\s/]+/)*(?=[^\s/])|\S*/(?=[^\s/]+\.(?:gguf|jinja)\b))")


def build_mode_identity(settings: ModeSettings, weights: str | None) -> ModeIdentity:
    """Return the identity of the mode that has the masked `settings` and the weights fingerprint `weights`."""
    setting_digests = {}
    for name, value in select_output_settings(settings.engine, settings.args, settings.request, settings.env).items():
        if name.startswith("--"):
            value = [_DIRECTORY_PATTERN.sub("", text) for text in value]
        if value is not None:  # A credential in the environment has no digest.
            setting_digests[name] = hash_value(value)[:SETTING_DIGEST_LENGTH]
    model = PurePath(settings.model).name if weights else _DIRECTORY_PATTERN.sub("", settings.model)
    return ModeIdentity(settings.engine, model, weights, setting_digests)


def identify_mode(experiment: Experiment, mode_name: str) -> ModeIdentity:
    """Return the present identity of a mode. This reads samples of its weights, if they are local."""
    mode = experiment.modes[mode_name]
    settings = ModeSettings.from_mode(mode, experiment.model)
    weights = compute_weights_fingerprint(experiment, mode_name) if mode.engine else None
    return build_mode_identity(settings, weights)


def is_comparable(tested: ModeIdentity, current: ModeIdentity) -> bool:
    """Return False if exactly one of the two is a `url` mode, whose weights and launch settings are unknown."""
    return (tested.engine is None) == (current.engine is None)


def describe_identity_change(tested: ModeIdentity, current: ModeIdentity) -> str | None:
    """Return how `current` differs from `tested`, or None. Only request fields count if they are not comparable."""
    setting_names = sorted(tested.settings.keys() | current.settings.keys())
    if not is_comparable(tested, current):
        setting_names = [name for name in setting_names if name.startswith(REQUEST_SETTING_PREFIX)]
    elif tested.engine != current.engine:
        return f"its engine is {current.engine!r}, and {tested.engine!r} was tested"
    elif tested.weights and current.weights:
        if tested.weights != current.weights:
            return f"its weights have the fingerprint {current.weights}, and {tested.weights} was tested"
    elif not _is_same_model(tested, current):
        return f"its model is {current.model!r}, and {tested.model!r} was tested"
    changed_names = [name for name in setting_names if tested.settings.get(name) != current.settings.get(name)]
    if changed_names:
        return f"its setting {format_names(changed_names)} differs from what was tested"
    return None


def _is_same_model(tested: ModeIdentity, current: ModeIdentity) -> bool:
    if tested.weights or current.weights:  # The identity of local weights holds no directory or organisation.
        return PurePath(tested.model).name == PurePath(current.model).name
    return tested.model == current.model
