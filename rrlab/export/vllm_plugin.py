"""Export the scheduler plug-in as one file that imports only vLLM and the standard library."""

from collections.abc import Mapping
from pathlib import Path

from rrlab.config.speculation import PLUGIN_MODULE
from rrlab.engines.plugin_environment import PLUGIN_PATH
from rrlab.export.base import ExportFile
from rrlab.export.inlining import join_sources, read_inlined_source
from rrlab.export.python import generate_python_source
from rrlab.features import extraction
from rrlab.routers.rule_table import RuleTable

TABLE_SCHEDULER = f"{PLUGIN_MODULE}.ExportedScheduler"
TABLE_SCHEDULER_PATH = Path(__file__).with_name("vllm_table_scheduler.py")
# The first line identifies a file as an export; see rrlab.storage.signatures.
HEADER = '"""A vLLM scheduler plug-in, exported by rrlab."""'


def get_plugin_directory_name(output_path: Path) -> str:
    """Return the name of the plug-in's directory. It has its own, so that PYTHONPATH exposes no other module."""
    return f"{output_path.stem}.plugin"


def export_plugin(output_path: Path) -> ExportFile:
    """Generate the plug-in for the script `output_path`, whose requests state their own draft length."""
    return _build_plugin_file(output_path, [HEADER, read_inlined_source(PLUGIN_PATH)])


def export_table_plugin(output_path: Path, table: RuleTable, draft_lengths: Mapping[str, int]) -> ExportFile:
    """Generate a plug-in whose class `TABLE_SCHEDULER` applies the `draft_lengths` of the modes of `table`."""
    class_lines = [
        "class ExportedScheduler(TableScheduler):",
        "    route = staticmethod(route)",
        f"    draft_lengths = {dict(draft_lengths)!r}",
        f"    reads_prefix = {'prefix_tokens' in table.features}",
    ]
    sections = [
        generate_python_source(table),
        read_inlined_source(Path(extraction.__file__)),
        read_inlined_source(PLUGIN_PATH),
        read_inlined_source(TABLE_SCHEDULER_PATH),
        "\n".join(class_lines),
    ]
    return _build_plugin_file(output_path, sections)


def _build_plugin_file(output_path: Path, sections: list[str]) -> ExportFile:
    name = f"{get_plugin_directory_name(output_path)}/{PLUGIN_PATH.name}"
    return ExportFile(name, join_sources(sections), is_source=True)
