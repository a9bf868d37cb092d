"""Identify rrlab's outputs by their content, in a directory whose manifest does not list them.

The first release wrote no manifest, and a copy of a directory may lack it.
"""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rrlab.errors import InputError
from rrlab.storage.checksum import CHECKSUM_COMMENT, CHECKSUM_KEY, has_valid_checksum, has_valid_checksum_comment
from rrlab.storage.readers import read_json, read_text, wrap_os_errors

HEAD_BYTES = 2**16
# A command writes its files together, so one that is this much newer than the others has been edited.
EDIT_TOLERANCE_S = 60

_FORMAT = rb'\{\n  "format": 1,\n  '
_REPORT = rb"<!doctype html>.*<title>rrlab "
_TRAINED_ROUTER = _FORMAT + rb'"kind": .*\n  "fitted_on": '
_LATEX_TABLE = rb"\\begin\{table\*\}(% Written by rrlab\.|.*Each cell is the speed-up)"
_PDF_FIGURE = rb"%PDF.*/Creator \(rrlab\)"
_PROFILE = _FORMAT + rb'"kind": "profile",.*'

_EXPORT = (
    rb'"""(An inference-mode router|A vLLM scheduler plug-in), exported by rrlab\.'
    rb"|#!/bin/bash\n# The (servers|vLLM server) of an rrlab rule table\."
)
_EXPORT_LAST_LINE = re.compile(r" +return .*|hook = \w+\(\)|wait -n")

type Signatures = dict[str, bytes]  # from a file name to a regular expression that matches the start of the file


class _Summary(NamedTuple):
    """The main result file of a command, which tells what other files the command wrote."""

    name: str
    signature: bytes
    list_files: Callable[[Path], Signatures]


def _list_run_files(summary_path: Path) -> Signatures:
    files = {"report.html": _REPORT, "rules.json": _TRAINED_ROUTER, "decisions.csv": rb'"?request_id"?,"?load"?,'}
    files["policies.csv"] = rb'"?policy"?,"?latency_ms"?,"?p95_ms"?,"?ttft_p95_ms"?,'
    for name in ("policies", "modes"):
        files[f"paper/{name}.tex"] = _LATEX_TABLE
    for name in ("policies", "tradeoff", "loads", "memory"):
        files[f"paper/{name}.pdf"] = _PDF_FIGURE
    for policy in read_json(summary_path).get("policies", ()):
        files[f"routers/{policy}.json"] = _TRAINED_ROUTER
    return files


def _list_tune_files(summary_path: Path) -> Signatures:
    files = {
        "report.html": _REPORT,
        "tuned.json": _TRAINED_ROUTER,
        "params.json": rb'\{\n  "tree": \{\n    "depth": ',
        "sensitivity.csv": rb"rule,feature,side,value,",
        "front.csv": rb"file,latency_ms,speedup,",
    }
    for number, _ in enumerate(read_json(summary_path).get("front", ()), 1):
        files[f"front/table-{number}.json"] = _TRAINED_ROUTER
    return files


def _list_ablate_files(summary_path: Path) -> Signatures:
    files = {"report.html": _REPORT}
    for row in csv.DictReader(read_text(summary_path).splitlines()):
        files[f"{row['ablation']}.tex"] = _LATEX_TABLE
        files[f"{row['ablation']}.pdf"] = rb"%PDF"
    return files


def _list_pools_files(summary_path: Path) -> Signatures:
    files = {"report.html": _REPORT, "rules.json": _FORMAT + rb'"kind": "rules",.*"default": "pool-'}
    for profile_path in summary_path.parent.glob("profiles/pool-*.json"):
        files[f"profiles/{profile_path.name}"] = _PROFILE + rb"with this pool's batch limits"
    return files


_SUMMARIES = {
    "run": _Summary("results.json", _FORMAT + rb'"baseline": .*\n  "exported": ', _list_run_files),
    "tune": _Summary("tune.json", _FORMAT + rb'"unseen_requests": ', _list_tune_files),
    "ablate": _Summary("ablations.csv", rb"ablation,setting,policy,latency_ms,", _list_ablate_files),
    "pools": _Summary("pools.json", _FORMAT + rb'"simulated": true,', _list_pools_files),
    "verify": _Summary(
        "verify.json",
        _FORMAT + rb'"load": .*\n  "best_static": ',
        lambda _: {"report.html": _REPORT, "replay.csv": rb"request_id,[^\n]*mode,status,latency_ms"},
    ),
}

# Commands with independent files, which the user may name.
_FILE_SIGNATURES = {
    "calibrate": _PROFILE + rb'\n  "calibration": \{.*\n  "note": null',
    "reproduce": _FORMAT + rb'"figures": .*"claimed": ',
    "gate": _REPORT + rb".*Costs, as stated",
}


def list_summary_outputs(directory: Path, command: str) -> list[Path]:
    """Return the summary file of `command` in `directory` and the unedited files written with it, if there is one."""
    summary = _SUMMARIES.get(command)
    if summary is None:
        return []
    summary_path = directory / summary.name
    if not _matches(summary_path, summary.signature):
        return []
    try:
        signatures = summary.list_files(summary_path)
    except InputError:
        return []
    paths = [summary_path]
    for name, signature in signatures.items():
        if _matches(directory / name, signature):
            paths.append(directory / name)
    # Every invocation rewrites the summary and the report, while other files may date from an earlier one.
    written_time_s = min(path.stat().st_mtime for path in paths if path.name in (summary.name, "report.html"))
    return [path for path in paths if _is_unedited(path, written_time_s)]


def has_file_signature(path: Path, command: str) -> bool:
    """Return whether the file at `path` is an output of `command`, for commands that write no summary file."""
    if command == "export":
        return _is_unedited_export(path) or _is_litellm_companion(path)
    return command in _FILE_SIGNATURES and _matches(path, _FILE_SIGNATURES[command])


def is_unedited_router(path: Path) -> bool:
    """Return whether the file at `path` is a trained router whose checksum matches its content."""
    if not _matches(path, _TRAINED_ROUTER):
        return False
    try:
        return has_valid_checksum(read_json(path))
    except InputError:
        return False


def _is_unedited(path: Path, written_time_s: float) -> bool:
    """Decide by the checksum of a router that has one, and by the modification time of any other file."""
    if _matches(path, _TRAINED_ROUTER) and f'"{CHECKSUM_KEY}": ' in read_text(path):
        return is_unedited_router(path)
    return path.stat().st_mtime <= written_time_s + EDIT_TOLERANCE_S


def _is_unedited_export(path: Path) -> bool:
    """Return whether `path` is an exported script that matches its checksum or, without one, ends as exports do."""
    if not _matches(path, _EXPORT):
        return False
    text = read_text(path)
    if CHECKSUM_COMMENT in text:
        return has_valid_checksum_comment(text)
    return bool(_EXPORT_LAST_LINE.fullmatch(text.splitlines()[-1]))


def _is_litellm_companion(path: Path) -> bool:
    """Return whether `path` is the configuration or the tokenizer that was exported with a LiteLLM hook."""
    hook_path = path.with_name(path.name.partition(".")[0] + ".py")
    if not _matches(hook_path, _EXPORT):
        return False
    if path.stat().st_mtime > hook_path.stat().st_mtime + EDIT_TOLERANCE_S:
        return False
    if path.suffix in (".yaml", ".yml"):
        callbacks = re.escape(f'"callbacks": [\n      "{hook_path.stem}.hook"\n    ]\n  }}\n}}\n'.encode())
        return _matches(path, rb'(#[^\n]*\n)*\{\n  "model_list": .*' + callbacks + rb"\Z")
    return path.name.endswith(".tokenizer.json") and repr(path.name) in read_text(hook_path)


def _matches(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with wrap_os_errors(path), path.open("rb") as file:
        return re.match(signature, file.read(HEAD_BYTES), re.DOTALL) is not None
