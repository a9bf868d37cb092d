"""Conversion of a journal's outputs into a scored trace table."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from rrlab.collect.comparison_columns import compare_entries, load_output_tokenizer
from rrlab.collect.distributions import label_shared_distributions
from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerEntry, AnswerKey, GenerationEntry, RowEntry, RowKey
from rrlab.collect.labels import compute_label_scores
from rrlab.collect.sharing import label_shared_engines
from rrlab.collect.stored_outputs import OutputIndex, list_output_pairs
from rrlab.config.experiment import Experiment
from rrlab.loadgen.patterns import SINGLE_STREAM_LOAD
from rrlab.storage.hashing import hash_value
from rrlab.traces.io import read_traces
from rrlab.traces.schema import COLUMNS, get_load_names
from rrlab.workloads.requests import Request
from rrlab.workloads.scorers import SCORER_VERSION

SCORE_DECIMALS = 4
_SCORE_COLUMNS = ("score", "chance_score")
# The greedy repeat of a sampled request omits these, which would be averaged with those of the sampled row.
_OUTCOME_COLUMNS = ("score", "output_tokens", "finish_reason", "output_defect")

logger = logging.getLogger(__name__)


def build_scored_table(
    journal: Journal, keys: Iterable[RowKey], requests: list[Request], experiment: Experiment
) -> pd.DataFrame:
    """Return the trace table of the rows `keys` and of the journal's untimed answers.

    Scores, tasks and groups come from `requests`, the whole workload, so correcting a reference answer needs no new
    measurement.
    """
    baseline = str(experiment.baseline)
    timed_rows = [journal.rows[key] for key in keys]
    builder = _RecordBuilder(journal, timed_rows, requests, experiment)
    records = [builder.build_record(row) for row in timed_rows]
    for answer, baseline_row in _find_greedy_repeats(journal, timed_rows, baseline):
        records.append(builder.build_record(answer) | _get_conditions(baseline_row) | dict.fromkeys(_OUTCOME_COLUMNS))
    for answer, baseline_rows in _pair_answers_with_conditions(journal, timed_rows, baseline):
        record = builder.build_record(answer)
        records += [record | _get_conditions(row) for row in baseline_rows]

    table = pd.DataFrame(records).dropna(axis="columns", how="all").round(dict.fromkeys(_SCORE_COLUMNS, SCORE_DECIMALS))
    if "load" in table and table["load"].eq(SINGLE_STREAM_LOAD).all():
        table = table.drop(columns="load")
    return table[[name for name in COLUMNS if name in table]]


class _RecordBuilder:
    """Builds the table's cells for `timed_rows` and for the answers of `journal`."""

    def __init__(
        self, journal: Journal, timed_rows: list[RowEntry], requests: list[Request], experiment: Experiment
    ) -> None:
        baseline = str(experiment.baseline)
        self._requests_by_id = {request.request_id: request for request in requests}
        self._index = OutputIndex(journal, baseline, requests, load_output_tokenizer(experiment))
        self._comparisons = compare_entries([*timed_rows, *journal.answers.values()], self._index, journal)
        self._distributions = label_shared_distributions(experiment)
        self._shared_engines = label_shared_engines(experiment)
        self._label_scores: dict[tuple[str, str], float] = {}
        if journal.labels:
            pairs = list_output_pairs(journal, baseline, requests)
            self._label_scores = compute_label_scores(journal.labels, pairs, baseline)

    def build_record(self, entry: GenerationEntry) -> dict[str, object]:
        """Return the cells of `entry`, by column."""
        record = entry.model_dump()
        defect = self._index.detect_defect(entry)
        record["output_defect"] = defect.value if defect else None
        record["distribution"] = self._distributions.get(entry.mode)
        record["shared_engine"] = self._shared_engines.get(entry.mode)
        request = self._requests_by_id.get(entry.request_id)
        if request is not None:
            record["task"] = request.task
            record["group"] = request.group
            record["score"] = self._score_entry(entry, request)
            record["chance_score"] = request.compute_chance_score()
        comparison = self._comparisons.get(entry.key)
        if comparison is not None:
            record["similarity"] = comparison.similarity
            if comparison.counts is not None:
                record |= comparison.counts._asdict()
        return record

    def _score_entry(self, entry: GenerationEntry, request: Request) -> float | None:
        # A failure counts against its mode by its `status`. A score of 0 for the baseline would favour the others.
        if entry.status != "ok":
            return None
        if request.answer is None:
            return self._label_scores.get((entry.request_id, entry.mode))
        return request.score_output(entry.output)


def _get_conditions(row: RowEntry) -> dict[str, object]:
    return {"load": row.load, "concurrency": row.concurrency, "memory_pressure": row.memory_pressure}


def _find_greedy_repeats(
    journal: Journal, timed_rows: list[RowEntry], baseline: str
) -> Iterator[tuple[AnswerEntry, RowEntry]]:
    """Yield each second greedy answer of the baseline that no timed repeat holds, with its request's timed row."""
    baseline_rows = [row for row in timed_rows if row.mode == baseline]
    repeated_ids = {row.request_id for row in baseline_rows if row.repeat == 1}
    for row in baseline_rows:
        answer = journal.answers.get(AnswerKey(row.request_id, baseline, repeat=1))
        if answer is not None and answer.status == "ok" and row.request_id not in repeated_ids:
            repeated_ids.add(row.request_id)
            yield answer, row


def _pair_answers_with_conditions(
    journal: Journal, timed_rows: list[RowEntry], baseline: str
) -> Iterator[tuple[AnswerEntry, list[RowEntry]]]:
    """Yield each untimed request's answers, with one timed baseline row of each load that supplies its conditions.

    A router reads those conditions, so its quality test must see them in the same mix as the traffic does. An answer is
    used only if both the baseline and another mode answered its request, and that request is not in `timed_rows`.
    """
    baseline_rows_by_load: dict[str, list[RowEntry]] = {}
    for row in timed_rows:
        if row.mode == baseline:
            baseline_rows_by_load.setdefault(row.load, []).append(row)

    paired_ids = set()
    for key in journal.answers:
        if key.mode != baseline and AnswerKey(key.request_id, baseline) in journal.answers:
            paired_ids.add(key.request_id)
    untimed_ids = paired_ids - {row.request_id for row in timed_rows}

    for answer in journal.answers.values():
        if answer.request_id in untimed_ids and answer.repeat == 0:
            # With a hash, a request keeps its conditions when further answers are added.
            request_hash = int(hash_value(["conditions", answer.request_id]), 16)
            yield answer, [rows[request_hash % len(rows)] for rows in baseline_rows_by_load.values()]


def list_row_keys(table: pd.DataFrame) -> list[RowKey]:
    """Return the key of each row of a trace table."""
    repeats = table.get("repeat", [0] * len(table))
    return list(map(RowKey, table["request_id"], table["mode"], repeats, get_load_names(table), strict=True))


def restore_removed_scores(
    table: pd.DataFrame, requests: list[Request], previous_path: Path, journal: Journal
) -> pd.DataFrame:
    """Return `table` with the scores that the table at `previous_path` has for requests not in `requests`.

    A request that was removed from the workload has no reference answer, and cannot be scored again. Its scores are
    left blank if `journal` records that another version of the scorers computed them.
    """
    is_removed = ~table["request_id"].isin([request.request_id for request in requests])
    if not is_removed.any() or not previous_path.exists():
        return table
    previous_table = read_traces(previous_path)
    if journal.get_scorer_version(previous_path) != SCORER_VERSION:
        is_stale = previous_table["request_id"].isin(table["request_id"][is_removed])
        if "score" in previous_table and previous_table["score"][is_stale].notna().any():
            logger.warning(
                "%s: the requests that are no longer in the workload lose their scores, which earlier scorers "
                "computed. Add them to the workload to score them again.",
                previous_path,
            )
        return table
    keys = list_row_keys(table)
    previous_keys = list_row_keys(previous_table)
    for column in previous_table.columns.intersection(_SCORE_COLUMNS):
        scores_by_key = dict(zip(previous_keys, previous_table[column], strict=True))
        previous_scores = pd.Series([scores_by_key.get(key) for key in keys], dtype=float)
        table = table.assign(**{column: previous_scores.where(is_removed, table.get(column))})
    return table
