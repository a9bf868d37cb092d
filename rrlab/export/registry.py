"""The targets that `rrlab export --to` can name."""

from rrlab.errors import InputError, format_names
from rrlab.export.base import ExportTarget
from rrlab.export.launch import export_launch_script
from rrlab.export.litellm import export_litellm
from rrlab.export.python import export_python
from rrlab.export.vllm import export_vllm

TARGETS: dict[str, ExportTarget] = {
    "python": export_python,
    "litellm": export_litellm,
    "launch": export_launch_script,
    "vllm": export_vllm,
}


def get_target(name: str) -> ExportTarget:
    """Return the target called `name`, or raise an InputError that lists the valid names."""
    if name not in TARGETS:
        raise InputError(f"cannot export to {name!r}; choose from {format_names(TARGETS)}")
    return TARGETS[name]
