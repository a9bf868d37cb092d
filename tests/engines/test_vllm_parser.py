"""Check presets and exported commands with vLLM's own argument parser and config classes."""

import json
import shutil
import subprocess
from pathlib import Path

from rrlab.config.presets import PRESETS
from rrlab.engines.launch import build_command
from tests.engines.support import MODEL, SMALL_VLLM_ARGS, create_experiment
from tests.export.vllm_support import export_table, run_script

PARSER_SCRIPT = """
import json, sys
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
namespaces = [parser.parse_args(args) for args in json.load(sys.stdin)]
for namespace in namespaces:
    validate_parsed_serve_args(namespace)
"""
SETTINGS_SCRIPT = """
print(json.dumps([{name: repr(value) for name, value in vars(namespace).items()} for namespace in namespaces]))
"""
# The draft lengths at batch sizes 1 to 6, as the scheduler computes them.
SCHEDULE_SCRIPT = """
from vllm.config import ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup
schedules = []
for namespace in namespaces:
    namespace.model = namespace.model_tag
    engine_args = EngineArgs.from_cli_args(namespace)
    config = engine_args.create_speculative_config(engine_args.create_model_config(), ParallelConfig())
    ranges = config.num_speculative_tokens_per_batch_size
    schedules.append(ranges and build_dynamic_sd_schedule_lookup(ranges, 6, config.num_speculative_tokens)[1:])
print(json.dumps(schedules))
"""
SHARED_ARGS = ["--enforce-eager", "--no-enable-chunked-prefill"]
CHECKPOINTS = {"int8": "int8", "awq": "awq", "gptq": "gptq", "draft": "draft"}
PREREQUISITE_PRESETS = {
    "batch_schedule": ["ngram"],
    "adaptive_verification": ["speculative", "cuda_graphs"],
    "drafts_on": ["ngram"],
    "drafts_off": ["ngram"],
}


def inspect_commands(script, serve_args):
    """Parse each list in `serve_args` in vLLM's environment, and return the JSON that `script` then prints."""
    command = [Path(shutil.which("vllm")).with_name("vllm-python"), "-c", PARSER_SCRIPT + script]
    result = subprocess.run(command, input=json.dumps(serve_args), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_each_preset_changes_exactly_its_claims(vllm, tmp_path):
    modes = {name: {"preset": [*PREREQUISITE_PRESETS.get(name, []), name]} for name in PRESETS}
    shared = {"engine": "vllm", "args": SHARED_ARGS}
    experiment = create_experiment(tmp_path, {"plain": {}} | modes, shared=shared, checkpoints=CHECKPOINTS)

    all_settings = inspect_commands(SETTINGS_SCRIPT, [build_command(experiment, name)[2:] for name in experiment.modes])
    settings_by_mode = dict(zip(experiment.modes, all_settings, strict=True))
    baseline_settings = settings_by_mode.pop("plain")
    for name, settings in settings_by_mode.items():
        mode = experiment.modes[name]
        expected_flags = set(mode.claims)
        if mode.model:
            expected_flags.add("model-tag")
        changed_flags = {key.replace("_", "-") for key, value in settings.items() if value != baseline_settings[key]}
        assert changed_flags == expected_flags, name


def test_exported_commands_have_the_tables_draft_lengths(vllm, tmp_path):
    tables = [
        ("scheduled",),
        ("plain", ({"concurrency": {"max": 1}}, "long"), ({"concurrency": {"max": 3}}, "short")),
        ("off", ({"task": ["copy"]}, "on")),
    ]
    serve_args = []
    for table in tables:
        export_table(tmp_path, *table, model=MODEL, args=SMALL_VLLM_ARGS)
        serve_args.append(run_script(tmp_path, "--port", "8000").args[1:])
    assert inspect_commands(SCHEDULE_SCRIPT, serve_args) == [[5, 5, 5, 5, 0, 0], [5, 2, 2, 0, 0, 0], None]
