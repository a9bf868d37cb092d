import json

import pandas as pd

from rrlab.deploy.options import VerificationOptions
from rrlab.deploy.unseen_requests import select_unseen_requests
from tests.engines.support import create_experiment

MODES = {"base": {"url": "http://127.0.0.1:1/v1"}}


def test_request_with_only_untimed_rows_is_unseen(tmp_path):
    lines = [json.dumps({"request_id": name, "prompt": name, "max_tokens": 1}) for name in "abc"]
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    experiment = create_experiment(tmp_path, MODES, workload={"file": "requests.jsonl", "limit": 1})
    traces = pd.DataFrame({"request_id": list("aab"), "latency_ms": [10.0, None, None]})
    requests = select_unseen_requests(experiment, VerificationOptions(router=tmp_path / "rules.json", rate=1), traces)
    assert [request.request_id for request in requests] == ["b", "c"]


def test_sorted_workload_is_sampled_from_every_task(tmp_path):
    tasks = ["code"] * 300 + ["chat"] * 100
    lines = [json.dumps({"prompt": str(index), "task": task, "max_tokens": 1}) for index, task in enumerate(tasks)]
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    experiment = create_experiment(tmp_path, MODES, workload={"file": "requests.jsonl"})
    options = VerificationOptions(router=tmp_path / "rules.json", rate=1, requests=40)
    requests = select_unseen_requests(experiment, options, pd.DataFrame(columns=["request_id", "latency_ms"]))
    assert [request.task for request in requests].count("chat") == 10
