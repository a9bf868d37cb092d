"""Convert one mode's imported file to trace rows, whose ids are the same in every file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject, LengthMeter, Prompt, encode_characters
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues
from rrlab.importers.registry import read_imported_file
from rrlab.storage.hashing import hash_value
from rrlab.traces.schema import COLUMNS
from rrlab.workloads.defects import detect_output_defect
from rrlab.workloads.outputs import Output


@dataclass(frozen=True)
class ModeFile:
    """Hold an imported file that measured `mode`.

    Attributes:
        rows: One row per request in arrival order, with every trace column and `prompt_hash`. `greedy_output`
            is the `Output` of a successful request, unless the file shows that it was sampled.
    """

    mode: str
    path: Path
    contents: ImportedFile
    rows: pd.DataFrame


def read_mode_file(mode: str, path: Path, load: str | None = None, metrics: Sequence[str] = ()) -> ModeFile:
    """Read the file `path`, which measured `mode`.

    Args:
        mode: The value for the `mode` column.
        path: Another tool's result file.
        load: The load name that replaces the one in a file of timings.
        metrics: The names that select the score in a file of scores.

    Raises:
        InputError: If the file is unsupported or empty, or `load` is given and the file has several loads.
    """
    contents = read_imported_file(path, metrics)
    if not contents.requests:
        raise InputError(f"{path}: holds no measured requests")
    rows = _build_rows(contents.requests, mode)
    if contents.has_timings:
        rows = _fill_load_columns(rows)
        if load:
            if len({request.columns.get("load") for request in contents.requests}) > 1:
                raise InputError(f"{path}: holds several loads, which --load would mix")
            rows["load"] = load
    return ModeFile(mode, path, contents, rows)


def _build_rows(requests: list[ImportedRequest], mode: str) -> pd.DataFrame:
    length_meter = LengthMeter()
    rows = []
    # A shared prefix is measured against the preceding requests, so the order matters.
    for request in sorted(requests, key=lambda request: request.columns.get("arrival_s") or 0):
        row: dict[str, object] = {**_build_identity_columns(request), **request.columns}
        row["mode"] = mode
        output = _build_output(request)
        if output is not None:
            defect = detect_output_defect(output, request.body)
            row["output_defect"] = defect.value if defect else None
            if not _is_sampled(request.body):
                row["greedy_output"] = output
        if request.prompt:
            row.update(length_meter.measure_prompt(request.prompt))
        rows.append(row)
    return pd.DataFrame(rows).reindex(columns=[*COLUMNS, "prompt_hash", "greedy_output"])


def _build_output(request: ImportedRequest) -> Output | None:
    """Return the output of a successful `request`. No tool stores the finish reason, so the lengths give it."""
    if request.output is None or request.columns.get("status", "ok") != "ok":
        return None
    token_count = request.columns.get("output_tokens")
    max_tokens = request.columns.get("max_tokens")
    if not isinstance(token_count, int | float):
        return Output(request.output)
    is_cut_off = isinstance(max_tokens, int | float) and token_count >= max_tokens
    return Output(request.output, token_count, "length" if is_cut_off else None)


def _is_sampled(body: JsonObject) -> bool:
    return bool(body.get("temperature")) and body.get("do_sample") is not False


def _build_identity_columns(request: ImportedRequest) -> TraceValues:
    if not request.prompt:
        return {"request_id": request.label, "prompt_hash": None}
    prompt_hash = _hash_prompt(request.prompt)
    return {
        "request_id": hash_value([prompt_hash, request.label, request.columns.get("max_tokens")]),
        "prompt_hash": prompt_hash,
        "group": request.label or prompt_hash,
    }


def _hash_prompt(prompt: Prompt) -> str:
    """Hash the text and media of `prompt`, so that equal text matches whether or not a tool sent it as a chat."""
    media_parts = []
    if not isinstance(prompt, str):
        for message in prompt:
            content = message.get("content")
            if isinstance(content, list):
                media_parts += [part for part in content if "text" not in part]
    return hash_value([encode_characters(prompt), media_parts])


def _fill_load_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Shift `arrival_s` to start at 0, and derive `concurrency` and `load` from the timings where they are blank."""
    rows = rows.astype({"arrival_s": float, "latency_ms": float, "concurrency": float})
    rows["arrival_s"] -= rows["arrival_s"].min()
    rows["concurrency"] = rows["concurrency"].fillna(pd.Series(_count_requests_in_flight(rows)))
    rows["load"] = rows["load"].astype("str")
    if rows["concurrency"].notna().any():
        rows["load"] = rows["load"].fillna(f"{rows['concurrency'].max():g}")
    return rows


def _count_requests_in_flight(rows: pd.DataFrame) -> np.ndarray:
    """Return the number of requests in flight at each arrival, including the arriving one."""
    starts_s = rows["arrival_s"].to_numpy(float)
    ends_s = starts_s + rows["latency_ms"].fillna(0).to_numpy(float) / 1000
    started_counts = np.searchsorted(np.sort(starts_s), starts_s, "right")
    finished_counts = np.searchsorted(np.sort(ends_s), starts_s, "left")
    return np.where(np.isnan(starts_s), np.nan, np.maximum(started_counts - finished_counts, 1))
