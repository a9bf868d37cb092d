"""A collected experiment whose mode b answers as each test specifies."""

import pandas as pd

from rrlab.collect.collector import collect_traces
from rrlab.workflows.diff import DiffOptions
from rrlab.workflows.experiment import load_experiment
from tests.collect.support import get_prompt, write_json_lines
from tests.fake_server import make_answer_events, start_fake_server

GOOD_OUTPUT = "a good answer"
BAD_OUTPUT = "a bad answer"


def collect_outputs(directory, outputs, request_fields=None):
    """Collect request `r<index>` for each tuple of `outputs`, which holds the outputs of modes a, b and optionally c.

    `request_fields(index)` returns further fields of a request. Return the options that select mode b.
    """
    modes = "abc"[: len(outputs[0])]
    requests = [{"request_id": f"r{index}", "prompt": f"question {index}"} for index in range(len(outputs))]
    if request_fields:
        requests = [request | request_fields(index) for index, request in enumerate(requests)]
    write_json_lines(directory / "requests.jsonl", requests)
    outputs_by_prompt = {request["prompt"]: texts for request, texts in zip(requests, outputs, strict=True)}

    def answer(body):
        texts = outputs_by_prompt.get(get_prompt(body))
        return make_answer_events(texts[modes.index(body["model"])] if texts else "warm-up", completion_tokens=3)

    experiment_path = directory / "e.toml"
    with start_fake_server(answer) as server:
        experiment_path.write_text(
            'model = "a"\nbaseline = "a"\ntraces = "t.csv"\n[workload]\nfile = "requests.jsonl"\nmax_tokens = 50\n'
            + "".join(f'[modes.{mode}]\nmodel = "{mode}"\nurl = "{server.url}"\n' for mode in modes)
        )
        collect_traces(load_experiment(experiment_path), directory / "t.csv")
    return DiffOptions(experiment=experiment_path, mode="b")


def score_pairs(path):
    """Return the label file `path` as a table in which only `GOOD_OUTPUT` scores 1."""
    table = pd.read_json(path, lines=True) if path.suffix == ".jsonl" else pd.read_csv(path)
    return table.assign(score_a=1 * table.output_a.eq(GOOD_OUTPUT), score_b=1 * table.output_b.eq(GOOD_OUTPUT))
