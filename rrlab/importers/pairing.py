"""Pair imported timings across modes, and join them with imported scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.importers.mode_file import ModeFile
from rrlab.traces.io import number_rows
from rrlab.traces.raw_table import RawTable
from rrlab.traces.schema import COLUMNS
from rrlab.traces.source import TableSource
from rrlab.traces.validation import validate_traces
from rrlab.workloads.disagreement import TokenCounts, compare_outputs
from rrlab.workloads.grouping import merge_groups
from rrlab.workloads.similarity import compute_similarity

DECIMALS_BY_COLUMN = {"latency_ms": 3, "ttft_ms": 3, "arrival_s": 4, "chance_score": 4}


@dataclass(frozen=True)
class ImportResult:
    """Hold a validated trace table, and notes for the user on what it omits or lacks."""

    table: pd.DataFrame
    notes: list[str]


def pair_files(files: Sequence[ModeFile], baseline: str | None = None) -> ImportResult:
    """Combine `files` into one trace table. With a `baseline`, compare each output with that mode's.

    Raises:
        InputError: If a file cannot be paired with any file of another mode, or scores a mode that has no timings.
    """
    timing_files = [file for file in files if file.contents.has_timings]
    score_files = [file for file in files if not file.contents.has_timings]
    _check_scored_modes(timing_files, score_files)
    _check_repeats(timing_files)
    _check_pairing(timing_files, ["request_id", "load"])
    _check_pairing(score_files, ["request_id"])

    notes = [f"{file.path}: {note}." for file in files for note in file.contents.notes]
    table = _concatenate_rows(timing_files or score_files)
    if not timing_files:
        notes.append("No file has timings, and `rrlab run` needs some.")
    elif score_files:
        score_rows = _concatenate_rows(score_files)
        untimed_rows = score_rows[~score_rows["prompt_hash"].isin(table["prompt_hash"].dropna())]
        table = _append_untimed_rows(_join_scores(table, score_rows), untimed_rows)
        if not untimed_rows.empty:
            notes.append(_describe_untimed_rows(untimed_rows, timing_files))
    if baseline:
        table = _compare_with_baseline(table, baseline)
    return ImportResult(_finalize_table(_group_repeated_prompts(table)), notes)


def _check_scored_modes(timing_files: list[ModeFile], score_files: list[ModeFile]) -> None:
    timed_modes = dict.fromkeys(file.mode for file in timing_files)
    for file in score_files:
        if timed_modes and file.mode not in timed_modes:
            raise InputError(
                f"{file.path}: scores mode {file.mode!r}, and the timings are of {format_names(timed_modes)}"
            )


def _check_repeats(files: list[ModeFile]) -> None:
    """Require the rows that would be repeats of one request, in one mode and load, to have one prompt length."""
    for mode in dict.fromkeys(file.mode for file in files):
        mode_files = [file for file in files if file.mode == mode]
        rows = _select_labelled_rows(pd.concat([file.rows for file in mode_files], ignore_index=True))
        lengths = rows.groupby(["request_id", "load"], dropna=False)["prompt_tokens"].agg(["min", "max"]).dropna()
        mismatches = lengths[lengths["min"] < lengths["max"]].reset_index()
        if not mismatches.empty:
            row = mismatches.iloc[0]
            raise InputError(
                f"{', '.join(str(file.path) for file in mode_files)}: request {row['request_id']} has {row['min']:g} "
                f"prompt tokens in one run and {row['max']:g} in another, so the runs are not repeats; import one "
                f"dataset at a time. {mode_files[0].contents.pairing_hint}"
            )


def _select_labelled_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose id may stand for two different prompts, since it is only a label.

    A conversation's later turns are left out, because their prompts include the mode's own replies.
    """
    first_turn_mask = rows["group"].isna() | rows["request_id"].astype("str").str.endswith("-0")
    return rows[rows["prompt_hash"].isna() & first_turn_mask]


def _check_pairing(files: list[ModeFile], key_columns: list[str]) -> None:
    """Require each file to share a key with some file of another mode, and to agree with it on the prompt lengths."""
    for file in files:
        other_files = [other_file for other_file in files if other_file.mode != file.mode]
        shared_row_count = 0
        for other_file in other_files:
            shared_rows = file.rows.merge(other_file.rows, on=key_columns, suffixes=("", "_other"))
            _check_prompt_lengths(shared_rows, file, other_file)
            shared_row_count += len(shared_rows)
        if other_files and shared_row_count == 0:
            raise InputError(_describe_unpaired_file(file, other_files))


def _check_prompt_lengths(shared_rows: pd.DataFrame, file: ModeFile, other_file: ModeFile) -> None:
    labelled_rows = _select_labelled_rows(shared_rows)
    length_differences = (labelled_rows["prompt_tokens"] - labelled_rows["prompt_tokens_other"]).abs()
    mismatched_rows = labelled_rows[length_differences > 0]
    if mismatched_rows.empty:
        return
    row = mismatched_rows.iloc[0]
    raise InputError(
        f"{file.path} and {other_file.path} cannot be paired: request {row['request_id']} has "
        f"{row['prompt_tokens']:g} prompt tokens in one and {row['prompt_tokens_other']:g} in the other. "
        f"{file.contents.pairing_hint}"
    )


def _describe_unpaired_file(file: ModeFile, other_files: list[ModeFile]) -> str:
    for other_file in other_files:
        if other_file.rows["request_id"].isin(file.rows["request_id"]).any():
            return (
                f"{file.path} cannot be paired: its load is {format_names(file.rows['load'].unique())}, and "
                f"{other_file.path}'s is {format_names(other_file.rows['load'].unique())}. Run every mode under the "
                "same load; if they were, name it with --load"
            )
    return f"{file.path} shares no request with a file of another mode. {file.contents.pairing_hint}"


def _concatenate_rows(files: list[ModeFile]) -> pd.DataFrame:
    """Concatenate the rows of `files`, numbering those with the same key in `repeat`."""
    rows = pd.concat([file.rows for file in files], ignore_index=True)
    return rows.assign(repeat=rows.groupby(["request_id", "mode", "load"], dropna=False).cumcount())


def _join_scores(timed_rows: pd.DataFrame, score_rows: pd.DataFrame) -> pd.DataFrame:
    """Give each timed row the mean score of its prompt in its mode, and that prompt's task and chance score."""
    key_columns = ["prompt_hash", "mode"]
    mean_scores = score_rows.groupby(key_columns)["score"].mean().astype(float)
    scores = mean_scores.reindex(pd.MultiIndex.from_frame(timed_rows[key_columns].astype(object)))
    task_by_prompt = score_rows.groupby("prompt_hash")["task"].first()
    chance_by_prompt = score_rows.groupby("prompt_hash")["chance_score"].first()
    return timed_rows.assign(
        score=scores.to_numpy(),
        task=timed_rows["prompt_hash"].map(task_by_prompt),
        chance_score=timed_rows["prompt_hash"].map(chance_by_prompt),
    )


def _append_untimed_rows(timed_rows: pd.DataFrame, untimed_rows: pd.DataFrame) -> pd.DataFrame:
    """Append `untimed_rows` once per load, because a router reads the load and needs quality evidence under each."""
    concurrency_by_load = timed_rows.groupby("load", dropna=False)["concurrency"].median().round()
    copies = [
        untimed_rows.assign(load=load, concurrency=concurrency) for load, concurrency in concurrency_by_load.items()
    ]
    return pd.concat([timed_rows, *copies], ignore_index=True)


def _describe_untimed_rows(untimed_rows: pd.DataFrame, timing_files: list[ModeFile]) -> str:
    paths_without_prompts = [file.path for file in timing_files if file.rows["prompt_hash"].isna().all()]
    if paths_without_prompts:
        reason = f"{paths_without_prompts[0]} holds no prompts"
    else:
        reason = "no timed request has the same prompt"
    request_count = untimed_rows["request_id"].nunique()
    return f"{request_count:,} scored requests have no timing, since {reason}. They are evidence on quality alone."


def _compare_with_baseline(table: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return `table` with each greedy output compared to the baseline's first one for its request and load."""
    output_rows = table[table["greedy_output"].notna()].fillna({"load": ""})
    reference_mask = output_rows["mode"].eq(baseline) & output_rows["repeat"].eq(0)
    references = {(row.request_id, row.load): row.greedy_output for row in output_rows[reference_mask].itertuples()}
    comparisons = {}
    for row in output_rows[~reference_mask].itertuples():
        reference = references.get((row.request_id, row.load))
        if reference is not None:
            # An untimed row has a score, which is better evidence than similarity.
            is_timed = pd.notna(row.latency_ms)
            similarity = compute_similarity(row.greedy_output.text, reference.text) if is_timed else None
            comparisons[row.Index] = (similarity, *compare_outputs(row.greedy_output, reference))
    columns = pd.DataFrame.from_dict(comparisons, orient="index", columns=["similarity", *TokenCounts._fields])
    return table.assign(**columns.reindex(table.index))


def _group_repeated_prompts(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the groups merged that have a prompt in common."""
    rows = table.dropna(subset=["prompt_hash", "group"])
    groups = pd.Series(merge_groups(rows["prompt_hash"].tolist(), rows["group"].tolist()), rows.index, dtype=object)
    return table.assign(group=groups.reindex(table.index).fillna(table["group"]))


def _finalize_table(table: pd.DataFrame) -> pd.DataFrame:
    """Keep `latency_ms`, which is required, and the non-empty trace columns, then validate and round them."""
    column_names = [name for name in COLUMNS if name == "latency_ms" or table[name].notna().any()]
    raw_table = RawTable.from_chunks(TableSource("the imported traces"), [number_rows(table[column_names])])
    return validate_traces(raw_table).round(DECIMALS_BY_COLUMN)
