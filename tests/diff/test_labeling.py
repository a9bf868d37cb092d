"""Check that labels become unbiased accuracy evidence."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest

import rrlab
from rrlab.collect.journal import open_journal
from rrlab.diff.label_file import read_label_file
from rrlab.errors import InputError, StorageError
from rrlab.workflows.diff import DiffOptions, export_pairs, record_labels
from rrlab.workflows.rescore import rescore_table
from tests.diff.support import BAD_OUTPUT, GOOD_OUTPUT, collect_outputs, score_pairs

REQUEST_COUNT = 40
GROUP_SIZE = 2
# Mode b is worse on the odd requests, and mode c is always equal.
OUTPUTS = [(GOOD_OUTPUT, BAD_OUTPUT if index % 2 else GOOD_OUTPUT, GOOD_OUTPUT) for index in range(REQUEST_COUNT)]


@pytest.fixture(scope="module")
def collected_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    collect_outputs(directory, OUTPUTS, lambda index: {"group": f"g{index // GROUP_SIZE}"})
    return directory


@pytest.fixture
def options(collected_directory, tmp_path):
    shutil.copytree(collected_directory, tmp_path, dirs_exist_ok=True)
    return DiffOptions(experiment=tmp_path / "e.toml", mode="b")


@pytest.fixture
def pairs_path(options, tmp_path):
    """Write and score a sample of 20 requests."""
    path = tmp_path / "pairs.csv"
    export_pairs(options, path, 20)
    score_pairs(path).to_csv(path, index=False)
    return path


def read_scores(traces_path):
    table = rrlab.read_traces(traces_path)
    return table.pivot(index="request_id", columns="mode", values="score").dropna(how="all")


def test_file_is_blind(pairs_path):
    table = pd.read_csv(pairs_path)
    assert list(table.columns) == ["pair_id", "prompt", "output_a", "output_b", "score_a", "score_b"]
    assert set(table.output_a) == {GOOD_OUTPUT, BAD_OUTPUT}


def test_equal_outputs_count_only_within_sample_of_whole_groups(options, pairs_path, tmp_path):
    record_labels(options, pairs_path)
    scores = read_scores(tmp_path / "t.csv")
    assert len(scores) == 20
    assert (scores.a - scores.b).mean() == 0.5


def test_json_lines_labels_are_recorded(options, tmp_path):
    path = tmp_path / "pairs.jsonl"
    export_pairs(options, path, None)
    score_pairs(path).to_json(path, orient="records", lines=True)
    result = record_labels(options, path)
    assert (result.request_count, result.worse_count, result.better_count) == (REQUEST_COUNT, 20, 0)


def test_sample_of_equal_outputs_is_recorded_without_file(options, tmp_path):
    export_pairs(replace(options, mode="c"), tmp_path / "c.csv", 10)
    assert not (tmp_path / "c.csv").exists()
    assert read_scores(tmp_path / "t.csv").c.tolist() == [1] * 10


def test_blank_score_is_refused(options, pairs_path):
    table = pd.read_csv(pairs_path)
    table.assign(score_a=table.score_a.mask(table.index == 3)).to_csv(pairs_path, index=False)
    with pytest.raises(InputError, match="line 5: score_a is blank"):
        record_labels(options, pairs_path)


def test_deleted_row_is_refused(options, pairs_path):
    pd.read_csv(pairs_path).head(7).to_csv(pairs_path, index=False)
    with pytest.raises(InputError, match="lacks 3 of the pairs"):
        record_labels(options, pairs_path)


def test_score_above_one_is_refused(options, pairs_path):
    pd.read_csv(pairs_path).assign(score_b=5).to_csv(pairs_path, index=False)
    with pytest.raises(InputError, match="score_b is '5', expected a score from 0 to 1"):
        record_labels(options, pairs_path)


def test_larger_sample_asks_only_for_new_labels(options, pairs_path, tmp_path):
    record_labels(options, pairs_path)
    path = tmp_path / "more.csv"
    assert export_pairs(options, path, 30).unlabeled_count == 5
    score_pairs(path).to_csv(path, index=False)
    assert record_labels(options, path).request_count == 30


def test_file_with_labels_is_never_overwritten(options, pairs_path):
    with pytest.raises(StorageError, match="would be overwritten"):
        export_pairs(options, pairs_path, 20)


def test_unscored_file_is_replaced(options, tmp_path):
    export_pairs(options, tmp_path / "pairs.csv", 10)
    export_pairs(options, tmp_path / "pairs.csv", 20)
    assert len(pd.read_csv(tmp_path / "pairs.csv")) == 10


def test_labels_survive_rescore(options, pairs_path, tmp_path):
    record_labels(options, pairs_path)
    rescore_table(options.experiment, tmp_path / "t.csv", tmp_path / "rescored.csv")
    assert read_scores(tmp_path / "rescored.csv").equals(read_scores(tmp_path / "t.csv"))


def test_label_is_dropped_when_output_changes(options, pairs_path, tmp_path):
    record_labels(options, pairs_path)
    request_id = read_scores(tmp_path / "t.csv").index[0]
    journal_path = tmp_path / "t.csv.journal"
    with open_journal(tmp_path / "t.csv") as journal:
        row = journal.first_rows[request_id, "b"]
    lines = journal_path.read_text().splitlines(keepends=True)
    row_key = f'"kind": "row", "request_id": "{request_id}", "mode": "b"'
    journal_path.write_text("".join(line.replace(row.output, "new") if row_key in line else line for line in lines))
    assert record_labels(options, pairs_path).stale_count == 1
    assert request_id not in read_scores(tmp_path / "t.csv").index


def test_labels_of_one_mode_leave_verdict_of_another_unchanged(options, tmp_path):
    def get_verdict():
        results = rrlab.run(traces=tmp_path / "t.csv", baseline="a", routers=["tree"], max_disagreement=0.3, out=None)
        return {name: results["policies"]["static:c"][name] for name in ("quality", "disagreement_bound")}

    expected = get_verdict()
    path = tmp_path / "all.csv"
    export_pairs(options, path, None)
    score_pairs(path).to_csv(path, index=False)
    record_labels(options, path)
    assert expected["disagreement_bound"] is not None
    assert get_verdict() == expected


def test_spreadsheet_file_reads_the_same(tmp_path):
    path = tmp_path / "pairs.csv"
    rows = ["note;score_b;Pair ID;prompt;score_a", 'ok;0,5;p2;"a;\nb";TRUE', ";FALSE;p1;c;0,25", ";;;;", ""]
    path.write_text("\r\n".join(rows), encoding="utf-8-sig")
    assert read_label_file(path) == {"p1": (0.25, 0), "p2": (1, 0.5)}
