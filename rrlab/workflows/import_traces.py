"""Implement `rrlab import`: build a trace table from other tools' result files."""

from collections.abc import Sequence
from pathlib import Path

from rrlab.errors import InputError, format_names
from rrlab.importers.mode_file import read_mode_file
from rrlab.importers.pairing import ImportResult, pair_files
from rrlab.storage.protection import check_output
from rrlab.traces.io import get_table_format, write_traces


def import_traces(
    mode_files: Sequence[tuple[str, Path]],
    out: Path,
    *,
    baseline: str | None = None,
    load: str | None = None,
    metrics: Sequence[str] = (),
    force: bool = False,
) -> ImportResult:
    """Pair the requests in `mode_files`, and write them to `out` as one trace table.

    Args:
        mode_files: Pairs of a mode name and a file of that mode's timings or scores.
        out: The table to write.
        baseline: The mode whose outputs the others are compared with.
        load: One load name for all timings, replacing the loads that the files state.
        metrics: The lm-evaluation-harness scores to use, each as METRIC or METRIC,FILTER.
        force: Whether to replace an existing `out`. An input is never replaced.

    Raises:
        StorageError: If `out` is an input, is not writable, or exists and `force` is false.
        InputError: If a file is unsupported, or the files cannot be paired.
    """
    get_table_format(out)
    check_output(out, inputs=[path for _, path in mode_files], force=force)
    _check_mode_files(mode_files, baseline)
    files = [read_mode_file(mode, path, load, metrics) for mode, path in mode_files]
    result = pair_files(files, baseline)
    write_traces(result.table, out)
    return result


def _check_mode_files(mode_files: Sequence[tuple[str, Path]], baseline: str | None) -> None:
    modes = dict.fromkeys(mode for mode, _ in mode_files)
    if baseline is not None and baseline not in modes:
        raise InputError(f"--baseline: no mode {baseline!r}; the modes are {format_names(modes)}")
    seen_keys = set()
    for mode, path in mode_files:
        key = (mode, path.resolve())
        if key in seen_keys:
            raise InputError(f"{path}: is given twice for mode {mode!r}")
        seen_keys.add(key)
