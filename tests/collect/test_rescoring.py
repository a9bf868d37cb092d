import re

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.collect.rescoring import rescore_traces
from rrlab.errors import InputError, StorageError
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.rescore import rescore_table
from tests.collect.support import echo_prompt, read_files, write_experiment
from tests.fake_server import start_fake_server


def score_by_length(output, answer):
    return len(output) == len("question")


@pytest.fixture
def experiment_path(tmp_path, traces_path):
    """Return the file of an experiment that has been collected into `traces_path`, and whose server has stopped."""
    with start_fake_server(echo_prompt) as server:
        experiment = write_experiment(tmp_path, server.url)
        collect_traces(experiment, traces_path)
    return experiment.path


def read_mean_scores(path):
    return rrlab.read_traces(path).groupby("mode").score.mean().to_dict()


def test_rescore_applies_custom_scorer_without_server(tmp_path, experiment_path, traces_path, run_cli):
    scorer_toml = '[workload]\nscorer = "tests.collect.test_rescoring:score_by_length"'
    experiment_path.write_text(experiment_path.read_text().replace("[workload]", scorer_toml))
    result = run_cli("rescore", experiment_path, "--traces", traces_path, "--out", tmp_path / "new.csv")
    assert result.returncode == 0, result.stderr
    assert read_mean_scores(traces_path) == {"a": 1, "b": 0}
    assert read_mean_scores(tmp_path / "new.csv") == {"a": 0, "b": 1}


@pytest.mark.parametrize("name", ["t.csv", "requests.jsonl"])
def test_rescore_never_overwrites_input(tmp_path, experiment_path, traces_path, name):
    with pytest.raises(StorageError, match="is an input"):
        rescore_table(experiment_path, traces_path, tmp_path / name, force=True)


@pytest.mark.parametrize("name", ["new.csv", "new.csv.meta.json"])
def test_rescore_replaces_existing_file_only_with_force(tmp_path, experiment_path, traces_path, name):
    (tmp_path / name).write_text("notes")
    original_files = read_files(tmp_path)
    with pytest.raises(StorageError, match="already exists"):
        rescore_table(experiment_path, traces_path, tmp_path / "new.csv")
    assert read_files(tmp_path) == original_files
    assert rescore_table(experiment_path, traces_path, tmp_path / "new.csv", force=True).row_count == 16


def test_rescore_leaves_unrelated_journal_file_unmodified(tmp_path, experiment_path, traces_path):
    (tmp_path / "t.csv.journal").write_text("notes")
    with pytest.raises(InputError, match="not a journal"):
        rescore_table(experiment_path, traces_path, tmp_path / "new.csv")
    assert (tmp_path / "t.csv.journal").read_text() == "notes"


@pytest.mark.parametrize("command", ["collect", "rescore"])
@pytest.mark.parametrize(("has_earlier_scorers", "expected_score_count"), [(False, 8), (True, 6)])
def test_removed_request_keeps_only_scores_of_current_scorers(
    tmp_path, experiment_path, traces_path, command, has_earlier_scorers, expected_score_count
):
    if has_earlier_scorers:
        journal_path = tmp_path / "t.csv.journal"
        journal_path.write_text(re.sub(r', ?"scorer_version": ?\d+', "", journal_path.read_text()))
    requests_path = tmp_path / "requests.jsonl"
    requests_path.write_text(requests_path.read_text().rpartition("\n")[0])
    if command == "collect":
        table = collect_traces(load_experiment(experiment_path), traces_path)
    else:
        table = rescore_traces(load_experiment(experiment_path), traces_path, tmp_path / "new.csv")
    assert table.score.count() == expected_score_count


def test_negative_token_count_in_journal_is_unknown(tmp_path, experiment_path, traces_path):
    journal_path = tmp_path / "t.csv.journal"
    journal_path.write_text(re.sub(r'"prompt_tokens": ?9', '"prompt_tokens": -1', journal_path.read_text()))
    assert "prompt_tokens" not in collect_traces(load_experiment(experiment_path), traces_path)
