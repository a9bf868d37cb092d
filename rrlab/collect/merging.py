"""Merging of trace tables, such as a collection's shards, and of their metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rrlab.collect.shards import Shard, find_missing_shards, parse_shard
from rrlab.errors import InputError
from rrlab.traces.column_mapping import TableOptions
from rrlab.traces.io import read_traces
from rrlab.traces.metadata import CollectionMetadata, MeasuredMode, concatenate_metadata, read_metadata
from rrlab.traces.renaming import rename_labels
from rrlab.traces.schema import COLUMNS, get_load_names


@dataclass(frozen=True)
class MergedTraces:
    """The rows and metadata of several tables, and the shards that the tables do not include."""

    table: pd.DataFrame
    metadata: CollectionMetadata
    missing_shards: list[Shard]


def merge_traces(paths: Sequence[Path], options: TableOptions | None = None) -> MergedTraces:
    """Read and concatenate the trace tables at `paths`, translated by `options`. No file is written.

    Raises:
        InputError: A file is malformed, two rows have the same key, one mode name has two configurations, or two
            versions of the scorers computed the scores.
    """
    options = options or TableOptions()
    # The first index level identifies the file of each row.
    table = pd.concat([read_traces(path, options.columns) for path in paths], keys=range(len(paths)))
    table = rename_labels(table, "mode", options.rename_modes, "the merged traces")
    table = rename_labels(table, "task", options.rename_tasks, "the merged traces")
    if "repeat" in table:
        table["repeat"] = table["repeat"].fillna(0)
    _check_rows_unique(table, paths)
    schema_columns = [name for name in COLUMNS if name in table]
    other_columns = list(table.columns.difference(list(COLUMNS)))

    metadata_parts = []
    scored_parts = {}
    for index, path in enumerate(paths):
        rows = table[table.index.get_level_values(0) == index]
        part = read_metadata(path).rename_modes(options.rename_modes)
        metadata_parts.append(_remove_unlaunched_modes(part, set(rows["mode"])))
        if part.starts and "score" in rows and rows["score"].notna().any():
            scored_parts[path] = part
    _check_modes_match(metadata_parts, paths)
    metadata = concatenate_metadata(metadata_parts)
    metadata.scorer_version = _get_common_scorer_version(scored_parts)
    shards = [parse_shard(start.shard) for start in metadata.starts if start.shard]
    return MergedTraces(table[schema_columns + other_columns], metadata, find_missing_shards(shards))


def _check_rows_unique(table: pd.DataFrame, paths: Sequence[Path]) -> None:
    keys = table.filter(["request_id", "mode", "repeat"]).assign(load=get_load_names(table))
    is_duplicate = keys.duplicated().to_numpy()
    if not is_duplicate.any():
        return
    duplicate_key = keys[is_duplicate].iloc[0]
    matching_index = keys.index[keys.eq(duplicate_key).all(axis="columns")]
    first_file, second_file = matching_index.get_level_values(0)[:2]
    raise InputError(
        f"{paths[first_file]} and {paths[second_file]} both hold request {duplicate_key['request_id']!r} in mode "
        f"{duplicate_key['mode']!r}; give each shard once, or number the runs in a `repeat` column"
    )


def _remove_unlaunched_modes(metadata: CollectionMetadata, measured_modes: set[str]) -> CollectionMetadata:
    """Return `metadata` without the settings of the dropped modes that have no rows. Another table may correct them."""
    unlaunched_modes = metadata.get_launch_failures().keys() - measured_modes
    starts = []
    for start in metadata.starts:
        modes = {name: mode for name, mode in start.modes.items() if name not in unlaunched_modes}
        starts.append(start.model_copy(update={"modes": modes}))
    return metadata.model_copy(update={"starts": starts})


def _get_common_scorer_version(scored_parts: dict[Path, CollectionMetadata]) -> int:
    paths_by_version = {metadata.scorer_version: path for path, metadata in scored_parts.items()}
    if len(paths_by_version) > 1:
        raise InputError(
            f"{paths_by_version[min(paths_by_version)]} has the scores of an earlier version of rrlab than "
            f"{paths_by_version[max(paths_by_version)]}; merge the traces that `rrlab rescore` writes for it"
        )
    return min(paths_by_version, default=1)


def _check_modes_match(metadata_parts: list[CollectionMetadata], paths: Sequence[Path]) -> None:
    first_occurrences: dict[str, tuple[Path, CollectionMetadata, MeasuredMode]] = {}
    for path, metadata in zip(paths, metadata_parts, strict=True):
        for name, mode in metadata.get_modes().items():
            first_path, first_metadata, first_mode = first_occurrences.setdefault(name, (path, metadata, mode))
            changed_file = first_metadata.find_changed_file(name, metadata.get_file_digests(name))
            if changed_file or not _is_same_configuration(mode, first_mode):
                raise InputError(
                    f"{first_path} and {path} measured mode {name!r} with other settings, weights or versions; "
                    "collect both from one experiment file, with the same engine and weights"
                )


def _is_same_configuration(first: MeasuredMode, second: MeasuredMode) -> bool:
    return first.settings == second.settings and first.version == second.version and first.weights == second.weights
