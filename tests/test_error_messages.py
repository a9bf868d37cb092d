"""Common mistakes of a new user, and the messages that they produce."""

import numpy as np
import pytest

import rrlab
from tests.support import compute_crossover_latency, make_traces, write_rule_table


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("request_id;mode;latency_ms\n1;a;950\n2;a;1.729\n", r"line 3: latency_ms.*'1\.729'.*thousands"),
        ("request_id\tmode\tlatency_ms\tprompt_tokens\n1\ta\t1.729\t1.185\n", r"prompt_tokens.*'1\.185'"),
        ("March;;\n;;\nReq ID;Config;E2E\n1;a;2\n", "the columns are 'Req ID', 'Config', 'E2E'$"),
    ],
)
def test_ambiguous_spreadsheet_is_refused_with_its_cause(tmp_path, text, expected_message):
    (tmp_path / "traces.csv").write_text(text)
    with pytest.raises(rrlab.InputError, match=expected_message):
        rrlab.read_traces(tmp_path / "traces.csv")


def test_unambiguous_decimal_point_applies_to_whole_file(tmp_path):
    (tmp_path / "traces.csv").write_text("request_id;mode;latency_ms\n1;a;1.729\n2;a;2.5\n")
    assert rrlab.read_traces(tmp_path / "traces.csv").latency_ms.tolist() == [1.729, 2.5]


def test_traces_without_features_suggest_a_column_mapping():
    traces = make_traces(100, compute_crossover_latency)[["request_id", "mode", "latency_ms", "prompt_tokens"]]
    traces = traces.rename(columns={"prompt_tokens": "Input"})
    results = rrlab.run(traces=traces, baseline="base", lossless=["short", "long"], routers=["tree"], out=None)
    answer = " ".join(results["answer"])
    assert "Map one of 'Input'" in answer
    assert "gains nothing" not in answer


def test_misspelt_label_is_named(tmp_path):
    router = rrlab.load(write_rule_table(tmp_path / "rules.json", "base", ({"task": ["Chat"]}, "short")))
    record = rrlab.evaluate_router(router, traces=make_traces(50, compute_crossover_latency), baseline="base")
    assert any("'Chat', and the traces have 'chat'" in note for note in record["notes"])


def test_tuning_without_scores_reports_the_risk(tmp_path):
    traces = make_traces(200, lambda features: {"base": 100.0, "int8": np.full(len(features), 50.0)})
    rule_path = write_rule_table(tmp_path / "rules.json", "base", ({"prompt_tokens": {"max": 200}}, "int8"))
    rrlab.tune(traces=traces, baseline="base", rule=rule_path, trials=8, out=tmp_path / "out")
    assert "It may cost any accuracy" in (tmp_path / "out/report.html").read_text()


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version").stdout == f"rrlab {rrlab.__version__}\n"
