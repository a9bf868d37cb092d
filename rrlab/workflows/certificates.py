"""Record in a router's certificate which modes were tested."""

from rrlab.config.experiment import Experiment
from rrlab.routers.metadata import ModeIdentity
from rrlab.serve.mode_identity import build_mode_identity, identify_mode
from rrlab.traces.metadata import CollectionMetadata


def identify_tested_modes(metadata: CollectionMetadata, experiment: Experiment | None) -> dict[str, ModeIdentity]:
    """Return each mode's identity as the traces' `metadata` records it, or else as `experiment` defines it."""
    identities = {name: build_mode_identity(mode.settings, mode.weights) for name, mode in metadata.get_modes().items()}
    if experiment:
        for name in experiment.modes:
            if name not in identities:
                identities[name] = identify_mode(experiment, name)
    return identities
