"""Build small trace tables and router files for tests."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.collect.strata import StratifiedWorkload
from tests.scenarios import build_traces

ROOT = Path(__file__).parents[1]
LLAMACPP_WEIGHTS_PATH = ROOT / ".engines/llamacpp/models/smollm2-135M-q8_0.gguf"
SPECIAL_CHARACTER_NAMES = [
    'say "hi"',
    "<script>alert(1)</script>",
    "two\nlines",
    "=1+1",
    "NA",
    "007",
    "it's",
    "数学",
    "$x_{",
    "a\\b",
    "_u",
]


def write_rule_table(path, default_mode, *rules):
    """Write a rule table from (conditions, mode) pairs, and return `path`."""
    rule_records = [{"when": conditions, "mode": mode} for conditions, mode in rules]
    path.write_text(json.dumps({"format": 1, "kind": "rules", "default": default_mode, "rules": rule_records}))
    return path


def make_traces(request_count, latency_function, seed=0, noise=0.05, tasks=("chat", "math"), **outcome_functions):
    """Make a trace table whose requests have a random `task` and `prompt_tokens`.

    Args:
        request_count: The number of requests.
        latency_function: Takes the features and returns {mode: latency_ms}.
        seed: The seed of the features, the outcomes and the noise.
        noise: The sigma of the log-normal noise on each latency.
        tasks: The task labels.
        **outcome_functions: For each further column, a function of the features and a random generator that
            returns {mode: values}.
    """
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(
        {
            "task": rng.choice(np.array(tasks, object), request_count),
            "prompt_tokens": rng.integers(10, 2000, request_count),
        }
    )
    latency = pd.DataFrame(latency_function(features), features.index)
    outcomes = {
        column: pd.DataFrame(function(features, rng), features.index) for column, function in outcome_functions.items()
    }
    return build_traces(features, latency * rng.lognormal(0, noise, latency.shape), **outcomes)


def compute_twice_as_fast_latency(features):
    """Return latencies for which `fast` is twice as fast as `base` on every request."""
    return {"base": 100.0, "fast": 50.0}


def compute_crossover_latency(features):
    """Return latencies for which `short` is fastest up to 800 prompt tokens, and `long` above that."""
    is_short = features.prompt_tokens <= 800
    return {"base": 100.0, "short": np.where(is_short, 50, 120), "long": np.where(is_short, 120, 60)}


def make_score_function(**regression_rate_by_task):
    """Make a `score` function for `make_traces`: `base` always scores 1, and `fast` scores 0 at the task's rate."""

    def sample_scores(features, rng):
        regression_rates = features.task.map(regression_rate_by_task).fillna(0)
        is_correct = rng.random(len(features)) >= regression_rates
        return {"base": 1.0, "fast": is_correct.astype(float)}

    return sample_scores


def add_disagreement(traces, output_tokens=100, seed=0, **rate_by_mode):
    """Add free-running token counts, for modes whose tokens each differ from the baseline's at the mode's rate."""
    rates = traces["mode"].map(rate_by_mode).astype(float)
    first_differences = np.random.default_rng(seed).geometric(rates.fillna(1))
    return traces.assign(
        compared_tokens=np.where(rates.notna(), np.minimum(first_differences, output_tokens), np.nan),
        disagreeing_tokens=np.where(rates.notna(), first_differences <= output_tokens, np.nan),
    )


def build_inputs(traces, baseline="base", **options):
    """Return the `PreparedInputs` that `rrlab.run` would train on, given `options` as its keywords."""
    # Imported here, so that tests and benchmarks that train nothing do not load the workflows.
    from rrlab.workflows.inputs import prepare_inputs
    from rrlab.workflows.options import parse_options

    return prepare_inputs(parse_options({"traces": traces, "baseline": baseline, **options}), None)


def write_word_tokenizer(directory, chat_template):
    """Write a tokenizer that counts words to a new subdirectory of `directory`, and return the subdirectory's name."""
    tokenizer_directory = directory / "tokenizer"
    tokenizer_directory.mkdir()
    model = {"type": "WordLevel", "vocab": {"[UNK]": 0}, "unk_token": "[UNK]"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tokenizer_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tokenizer_directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat_template}))
    return tokenizer_directory.name


def stratify_table(table):
    """Return the workload whose requests are those of the trace table `table`."""
    return StratifiedWorkload(table.drop_duplicates("request_id"))
