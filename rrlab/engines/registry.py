"""The engines that a mode's `engine` key can name."""

from rrlab.engines.base import Engine
from rrlab.engines.llamacpp import LlamaCppEngine
from rrlab.engines.vllm import VllmEngine
from rrlab.errors import InputError, format_names

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (LlamaCppEngine(), VllmEngine())}


def get_engine(name: str | None) -> Engine:
    """Return the engine called `name`, or raise an InputError that lists the valid names."""
    if name not in ENGINES:
        raise InputError(f"unknown engine {name!r}; choose from {format_names(ENGINES)}")
    return ENGINES[name]


def detect_engine(metrics_page: bytes) -> Engine | None:
    """Return the engine that produced the Prometheus text `metrics_page`, or None if no engine recognizes it."""
    return next((engine for engine in ENGINES.values() if engine.matches_metrics(metrics_page)), None)
