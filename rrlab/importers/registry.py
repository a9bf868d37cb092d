"""List the importers, and select the one that can read a file."""

from collections.abc import Sequence
from pathlib import Path

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject
from rrlab.importers.aiperf import AiperfImporter
from rrlab.importers.base import ImportedFile, Importer
from rrlab.importers.guidellm import GuidellmImporter
from rrlab.importers.llmservingsim import LlmServingSimImporter
from rrlab.importers.lm_eval import LmEvalImporter
from rrlab.importers.sglang_bench import SglangBenchImporter
from rrlab.importers.vllm_bench import VllmBenchImporter
from rrlab.storage.readers import MAX_DATA_MB, get_content_suffix, parse_json, read_json_lines, read_text

# The first importer that can read a file is used.
IMPORTERS: list[Importer] = [
    AiperfImporter(),
    GuidellmImporter(),
    SglangBenchImporter(),
    VllmBenchImporter(),
    LmEvalImporter(),
    LlmServingSimImporter(),
]


def read_imported_file(path: Path, metrics: Sequence[str] = ()) -> ImportedFile:
    """Read another tool's result file. `metrics` select the score if the file has several.

    Raises:
        InputError: If no importer recognises the file, or its contents are not in that tool's format.
    """
    records = _read_records(path)
    importer = _find_importer(records, path)
    try:
        return importer.read_file(records, path, metrics)
    except InputError:
        raise
    # The formats belong to other projects and vary between releases, so there is no schema to validate against.
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"{path}: not as {importer.tool_name} writes it ({type(error).__name__}: {error})") from error


def _read_records(path: Path) -> list[JsonObject]:
    """Return the top-level objects of a JSON or JSON Lines file, or an empty list for any other file."""
    suffix = get_content_suffix(path)
    if suffix == ".jsonl":
        return [record for _, record in read_json_lines(path)]
    if suffix != ".json":
        return []
    text = read_text(path, MAX_DATA_MB)
    if not text:
        return []
    # `vllm bench serve --append-result` writes JSON Lines to a .json file.
    first_line = text.partition("\n")[0]
    if first_line.rstrip().endswith("}"):
        return [record for _, record in read_json_lines(path)]
    document = parse_json(text, path)
    return [document] if isinstance(document, dict) else []


def _find_importer(records: list[JsonObject], path: Path) -> Importer:
    for importer in IMPORTERS:
        if records and importer.can_read(records[0]):
            return importer
    supported_files = "; ".join(importer.file_description for importer in IMPORTERS)
    raise InputError(f"{path}: not a supported file of per-request results. Pass one of: {supported_files}")
