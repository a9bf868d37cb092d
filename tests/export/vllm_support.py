"""Export tables to vLLM, and record the command that an exported script runs."""

import json
import os
import subprocess
from typing import NamedTuple

from rrlab.workflows.export import export_router
from tests.engines.support import create_experiment, write_script
from tests.support import write_rule_table


def build_ngram_mode(draft_length, **options):
    config = {"method": "ngram", "prompt_lookup_max": 4, "num_speculative_tokens": draft_length} | options
    return {"args": ["--speculative-config", json.dumps(config)]}


MODES = {
    "plain": {},
    "long": build_ngram_mode(5),
    "short": build_ngram_mode(2),
    "scheduled": {"preset": ["ngram", "batch_schedule"]},
    "on": {"preset": ["ngram", "drafts_on"]},
    "off": {"preset": ["ngram", "drafts_off"]},
}


class Launch(NamedTuple):
    args: list[str]
    env: dict[str, str]


def export_table(directory, default_mode, *rules, modes=None, model="m", force=False, **shared):
    """Export serve.sh for an experiment with `MODES` and `modes`, and return the `ExportResult`."""
    experiment = create_experiment(directory, MODES | (modes or {}), model=model, shared={"engine": "vllm"} | shared)
    table_path = write_rule_table(directory / "rules.json", default_mode, *rules)
    return export_router(table_path, "vllm", directory / "serve.sh", experiment.path, force=force)


def run_script(directory, *args, **env):
    """Run serve.sh from another directory, with a stub for vllm, and return the stub's `Launch`."""
    stub_directory = directory / "bin"
    stub_directory.mkdir(exist_ok=True)
    write_script(stub_directory / "vllm", 'env -0 >&2; printf "%s\\0" "$@"')
    env["PATH"] = f"{stub_directory}:{os.defpath}"
    command = [directory / "serve.sh", *args]
    process = subprocess.run(command, cwd=stub_directory, env=env, capture_output=True, text=True, check=True)
    variables = dict(entry.split("=", 1) for entry in process.stderr.split("\0")[:-1])
    return Launch(process.stdout.split("\0")[:-1], variables)
