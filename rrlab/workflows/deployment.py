"""Turn a command's options and inputs into the terms of a deployment."""

from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.deploy.demand import Demand, DeploymentOptions
from rrlab.deploy.placement import Hardware
from rrlab.engines.residency import find_device_memory_mb
from rrlab.errors import InputError
from rrlab.traces.arrivals import read_arrivals
from rrlab.traces.column_mapping import ColumnMapping
from rrlab.traces.metadata import CollectionMetadata
from rrlab.workflows.options import ValidatedOptions

MIN_ARRIVALS = 20


def read_deployment_options(options: ValidatedOptions) -> DeploymentOptions:
    """Return the user's load and GPUs, reading `options.arrivals` if it is given.

    Raises:
        InputError: The arrivals file is invalid, or too short to give a rate.
    """
    if options.arrivals is not None:
        return DeploymentOptions(
            None, _read_demand(options.arrivals, options.arrivals_columns), options.arrivals.name, options.gpus
        )
    demand = None if options.rate is None else Demand(rate=options.rate)
    return DeploymentOptions(options.load, demand, None, options.gpus)


def describe_hardware(metadata: CollectionMetadata, experiment: Experiment | None) -> Hardware:
    """Return what is known of the device that the traces of `metadata` were measured on."""
    return Hardware(find_device_memory_mb(metadata, experiment), experiment)


def _read_demand(path: Path, columns: ColumnMapping) -> Demand:
    arrival_s = read_arrivals(path, columns=columns, option_name="--arrivals-column").table["arrival_s"].to_numpy(float)
    if len(arrival_s) < MIN_ARRIVALS or not arrival_s[-1]:
        raise InputError(
            f"{path}: a load needs at least {MIN_ARRIVALS} arrivals over some time, "
            f"got {len(arrival_s)} over {arrival_s[-1]:g} s"
        )
    return Demand(rate=(len(arrival_s) - 1) / float(arrival_s[-1]), arrival_s=arrival_s)
