"""The `export` command: write a rule table in a form for production."""

import glob
from dataclasses import dataclass
from pathlib import Path

from rrlab.config.arguments import validate_arguments
from rrlab.config.experiment import ExperimentSource
from rrlab.errors import InputError
from rrlab.export.registry import get_target
from rrlab.routers.io import RouterSource, get_router_path, read_production_router
from rrlab.routers.rule_table import RuleTable
from rrlab.serve.certificate import CertificateCoverage
from rrlab.storage.atomic import write_text
from rrlab.storage.checksum import add_checksum_comment
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.workflows.experiment import load_experiment

EXECUTABLE_FILE_MODE = 0o755


@dataclass(frozen=True)
class ExportResult:
    """The files that were written, and the environment variables that must be set where they are used."""

    paths: list[Path]
    required_env: list[str]


@validate_arguments
def export_router(
    router: RouterSource,
    to: str,
    out: PathLike,
    experiment: ExperimentSource | None = None,
    allow_unproven: bool = False,
    force: bool = False,
) -> ExportResult:
    """Write a rule table or tree in a form for production.

    Args:
        router: A router file, a rule table as a dict, or a loaded router, such as the `.router` of a result.
        to: "python" (one file that imports nothing), "vllm" (one `vllm serve` command), "litellm" (a hook and a
            configuration) or "launch" (a script that starts a server for each mode).
        out: The main file to write. A target may write others in or below the same directory.
        experiment: The experiment that defines the router's modes and tokenizer, as a file or a dict.
        allow_unproven: Export a trained router even if its quality is not certified for these modes.
        force: Replace files that are not unedited exports.

    Returns:
        An object with `paths`, the files that were written, and `required_env`, the environment variables that must be
        set where they are used.

    Raises:
        InputError: The router cannot be exported to this target, or an output file is protected. Nothing is written.
    """
    target = get_target(to)
    table = read_production_router(router, allow_unproven)
    router_path = get_router_path(router)
    router_name = router_path or "router"
    if not isinstance(table, RuleTable):
        raise InputError(
            f"{router_name}: only rule tables and trees export; routers/table.json is distilled from this model"
        )
    input_paths = [router_path]
    loaded_experiment = None
    if experiment is not None:
        loaded_experiment = load_experiment(experiment)
        CertificateCoverage(table, loaded_experiment).check_modes(router_name, allow_unproven)
        input_paths += loaded_experiment.input_paths
    output_path = Path(out)
    if output_path.is_dir():
        raise InputError(f"{out}: is a directory; name the file to write")

    # The target chooses the file names, so they can be checked only after it has generated their text in memory.
    bundle = target(table, output_path, loaded_experiment)
    file_patterns = [glob.escape(file.name) for file in bundle.files]
    output_directory = OutputDirectory(output_path.parent, "export", file_patterns, inputs=input_paths, force=force)
    with output_directory.stage() as staging_directory:
        for file in bundle.files:
            text = add_checksum_comment(file.text) if file.is_source else file.text
            write_text(staging_directory / file.name, text)
            if file.is_executable:
                (staging_directory / file.name).chmod(EXECUTABLE_FILE_MODE)
    return ExportResult([output_path.parent / file.name for file in bundle.files], bundle.required_env)
