"""Measure an LLM in every inference mode, learn which mode to pick, and export a rule table."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rrlab.errors import InputError
    from rrlab.routers.io import load
    from rrlab.traces.io import read_traces, write_traces
    from rrlab.workflows.ablate import ablate
    from rrlab.workflows.calibrate import calibrate
    from rrlab.workflows.collect import collect_traces
    from rrlab.workflows.compare import compare
    from rrlab.workflows.evaluate import evaluate_router
    from rrlab.workflows.export import export_router
    from rrlab.workflows.pools import pools
    from rrlab.workflows.run import run
    from rrlab.workflows.simulate import simulate
    from rrlab.workflows.tune import tune

__all__ = [
    "InputError",
    "ablate",
    "calibrate",
    "collect_traces",
    "compare",
    "evaluate_router",
    "export_router",
    "load",
    "pools",
    "read_traces",
    "run",
    "simulate",
    "tune",
    "write_traces",
]

# Each module is imported on first use, so that a server that only loads a rule table imports no other library.
_MODULE_BY_NAME = {
    "InputError": "errors",
    "ablate": "workflows.ablate",
    "calibrate": "workflows.calibrate",
    "collect_traces": "workflows.collect",
    "compare": "workflows.compare",
    "evaluate_router": "workflows.evaluate",
    "export_router": "workflows.export",
    "load": "routers.io",
    "pools": "workflows.pools",
    "read_traces": "traces.io",
    "run": "workflows.run",
    "simulate": "workflows.simulate",
    "tune": "workflows.tune",
    "write_traces": "traces.io",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rrlab")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'rrlab' has no attribute {name!r}")
    module = import_module(f"rrlab.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
