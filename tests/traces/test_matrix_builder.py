"""Check the pairing rules of docs/traces.md."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from rrlab import InputError, read_traces
from rrlab.traces.matrix_builder import build_matrix


def build_from_csv(*lines, extra_features=()):
    table = read_traces(pd.read_csv(io.StringIO("\n".join(lines))))
    return build_matrix(table, baseline="a", extra_features=extra_features)


@pytest.fixture
def matrix_with_loads():
    return build_from_csv(
        "request_id,mode,concurrency,latency_ms", "1,a,1,10", "1,a,4,30", "1,b,4,20", "1,b,8,9", "2,b,1,9"
    )


@pytest.fixture
def matrix_with_failures():
    return build_from_csv(
        "request_id,mode,latency_ms,ttft_ms,energy_j,score,status",
        "1,a,100,10,8,1,",
        "1,b,30,,2,,timeout",
        "2,a,100,10,8,,",
        "2,b,,,,,rejected",
    )


def test_repeats_are_averaged_and_missing_cells_stay_nan():
    matrix = build_from_csv("request_id,mode,repeat,latency_ms", "1,a,0,10", "1,a,1,20", "1,b,0,5", "2,a,0,7", "2,b,0,")
    assert_array_equal(matrix.latency_ms, [[15, 5], [7, np.nan]])


def test_rows_are_paired_by_load(matrix_with_loads):
    assert matrix_with_loads.keys["load"].tolist() == ["1", "4"]
    assert_array_equal(matrix_with_loads.latency_ms, [[10, np.nan], [30, 20]])


def test_rows_without_baseline_are_counted(matrix_with_loads):
    assert matrix_with_loads.unpaired_rows == 2


def test_request_has_one_group_under_every_load(matrix_with_loads):
    assert matrix_with_loads.group_count == 1


def test_failure_includes_cost_of_baseline_retry(matrix_with_failures):
    assert_array_equal(matrix_with_failures.latency_ms, [[100, 130], [100, 100]])
    assert_array_equal(matrix_with_failures.energy_j, [[8, 10], [8, np.nan]])
    assert matrix_with_failures.rows.ttft_ms.tolist() == [10, 40, 10, 10]


def test_failure_of_scored_request_scores_zero(matrix_with_failures):
    assert_array_equal(matrix_with_failures.score, [[1, 0], [np.nan, np.nan]])


def test_select_requests_renumbers_rows(matrix_with_failures):
    matrix = matrix_with_failures.select_requests(np.array([False, True]))
    assert matrix.keys["request_id"].tolist() == ["2"]
    assert matrix.rows.request_index.tolist() == [0, 0]
    assert matrix.rows.failed.tolist() == [False, True]


def test_feature_is_taken_from_any_row_of_request():
    matrix = build_from_csv("request_id,mode,latency_ms,task", "1,a,1,", "1,b,1,x")
    assert matrix.features["task"].tolist() == ["x"]


def test_group_is_taken_from_any_row_of_request():
    groups = build_from_csv("request_id,mode,latency_ms,group", "1,a,1,", "1,b,1,2", "2,a,1,2", "3,a,1,").groups
    assert groups[0] == groups[1] != groups[2]


def test_similarity_to_another_mode_is_ignored():
    matrix = build_from_csv("request_id,mode,latency_ms,similarity", "1,a,1,0.5", "1,b,1,", "1,c,1,0.9")
    assert matrix.similarity_ignored


def test_baseline_repeats_give_self_similarity():
    matrix = build_from_csv("request_id,mode,repeat,latency_ms,similarity", "1,a,0,1,", "1,a,1,1,0.95", "1,b,0,1,0.9")
    assert matrix.self_similarity == 0.95
    assert matrix.similarity[0, 1] == 0.9


@pytest.mark.parametrize("column", ["output_tokens", "accepted"])
def test_outcome_is_rejected_as_feature(column):
    with pytest.raises(InputError, match="outcome"):
        build_from_csv(f"request_id,mode,latency_ms,{column}", "1,a,1,5", "1,b,1,6", extra_features=[column])


def test_unknown_baseline_error_lists_modes():
    with pytest.raises(InputError, match=r"no mode 'a'. The modes are 'b', 'c'"):
        build_from_csv("request_id,mode,latency_ms", "1,b,1", "1,c,1")


@pytest.mark.parametrize("baseline_failure_ms", ["", "3", "500"])
def test_failure_cost_does_not_depend_on_how_fast_baseline_failed(baseline_failure_ms):
    matrix = build_from_csv(
        "request_id,mode,latency_ms,status",
        *("1,a,100,", "1,b,50,", "1,c,50,"),
        *(f"2,a,{baseline_failure_ms},error", "2,b,4,error", "2,c,150,"),
    )
    assert matrix.latency_ms[1, 1] == 4 + 300
    assert matrix.latency_ms[1, 0] >= 300


def test_request_that_every_mode_fails_costs_at_least_mean_baseline_latency():
    matrix = build_from_csv("request_id,mode,latency_ms,status", "1,a,100,", "2,a,3,error", "2,b,4,error")
    assert_array_equal(matrix.latency_ms[1], [103, 104])


def test_failed_baseline_run_has_no_score():
    matrix = build_from_csv(
        "request_id,mode,repeat,latency_ms,score,status", "1,a,0,3,0,rejected", "1,a,1,9,1,", "2,a,0,3,0,rejected"
    )
    assert_array_equal(matrix.score, [[1], [np.nan]])
    assert_array_equal(matrix.failure_rate, [[0.5], [1]])


def test_groups_and_repeated_prompts_are_united():
    matrix = build_from_csv(
        "request_id,mode,latency_ms,group,prompt",
        "1,a,1,g,x",
        "2,a,1,g,y",
        "3,a,1,h,y",
        "4,a,1,h,z",
        "5,a,1,,",
        "6,a,1,,",
    )
    assert pd.factorize(matrix.groups)[0].tolist() == [0, 0, 0, 0, 1, 2]


def test_equal_message_lists_are_one_group():
    messages = [[{"role": "user", "content": content}] for content in "xxy"]
    table = pd.DataFrame({"request_id": ["1", "2", "3"], "mode": "a", "latency_ms": 1, "messages": messages})
    assert build_matrix(read_traces(table), "a").groups.tolist() == [0, 0, 1]


def test_token_counts_against_another_mode_are_ignored():
    matrix = build_from_csv(
        "request_id,mode,latency_ms,compared_tokens,disagreeing_tokens", "1,a,1,5,1", "1,b,1,,", "1,c,1,9,0"
    )
    assert np.isnan(matrix.compared_tokens).all()


@pytest.mark.parametrize(("cells", "message"), [("3,4", "more than compared_tokens"), ("3,", "both or neither")])
def test_inconsistent_token_counts_are_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        build_from_csv("request_id,mode,latency_ms,compared_tokens,disagreeing_tokens", f"1,a,1,{cells}")


def test_time_per_output_token_needs_a_successful_row_with_two_tokens():
    matrix = build_from_csv(
        "request_id,mode,latency_ms,ttft_ms,output_tokens,status",
        "1,a,110,10,11,",
        "2,a,10,10,1,",
        "3,a,110,,11,",
        "1,b,50,10,5,timeout",
    )
    assert_array_equal(matrix.rows.tpot_ms, [10, np.nan, np.nan, np.nan])


def test_isolated_load_keeps_other_loads_as_untimed_evidence():
    matrix = build_from_csv("request_id,mode,load,latency_ms,energy_j,score", "1,a,1,10,2,1", "1,a,4,30,1,0")
    isolated = matrix.isolate_load("4")
    assert_array_equal(isolated.latency_ms, [[np.nan], [30]])
    assert_array_equal(isolated.energy_j, [[np.nan], [1]])
    assert_array_equal(isolated.score, matrix.score)
    assert (isolated.rows.request_index.tolist(), isolated.rows.latency_ms.tolist()) == ([1], [30])


def test_memory_counts_a_shared_server_once():
    matrix = build_from_csv(
        "request_id,mode,latency_ms,memory_mb,shared_engine", "1,a,1,90,x", "1,b,1,50,", "1,c,1,100,x", "1,d,1,,"
    )
    assert matrix.engine_ids.tolist() == [0, 1, 0, 3]
    assert matrix.compute_memory_mb([0, 1, 2]) == 150
    assert matrix.compute_memory_mb([0, 3]) == np.inf


def test_memory_counts_a_resizable_pool_at_its_longest_request():
    matrix = build_from_csv(
        "request_id,mode,latency_ms,prompt_tokens,max_tokens,memory_mb,kv_pool_mb,kv_pool_tokens,context_tokens",
        "1,a,1,30,20,100,80,800,100",
        "1,b,1,30,20,100,80,800,",
        "1,c,1,30,20,100,,800,100",
    )
    assert matrix.min_sizes_mb == pytest.approx([30, 25, 100])
