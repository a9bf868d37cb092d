"""The `init` command: create an experiment from a launch command and a log of requests."""

import json
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from rrlab.config.engine_args import get_flag
from rrlab.config.presets import ModeFields
from rrlab.engines.commands.baseline import Baseline, parse_baseline
from rrlab.engines.commands.proposals import propose_modes
from rrlab.engines.launch import VARIABLE_REFERENCE_PATTERN
from rrlab.engines.vllm import VllmEngine
from rrlab.engines.vllm_flags import parse_quantity
from rrlab.storage.atomic import write_text
from rrlab.storage.protection import check_output
from rrlab.workloads.readers import read_requests
from rrlab.workloads.requests import Request

EXPERIMENT_NAME = "experiment.toml"
REQUESTS_NAME = "requests.jsonl"
BASELINE_MODE = "current"
DEFAULT_MAX_TOKENS = 1024
UNSTATED_MAX_TOKENS = 2**31 - 2  # marks the requests that have no limit of their own
CONCURRENCY_LEVELS = (1, 8)
MAX_POOL_SIZE = 20_000
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f]")
LABEL_FIELDS = {"request_id", "task", "group", "answer", "scorer", "choices"}


@dataclass(frozen=True)
class InitResult:
    """The new experiment file, the variables that must be set to launch its modes, and what it assumes."""

    experiment_path: Path
    required_env: list[str]
    assumptions: list[str]


def create_experiment(
    command: str,
    requests_path: Path,
    output_directory: Path,
    sample_size: int = 1000,
    seed: int = 0,
    force: bool = False,
) -> InitResult:
    """Write experiment.toml and requests.jsonl into `output_directory`.

    Args:
        command: The shell command or script whose server becomes the baseline mode. Its secrets are not copied.
        requests_path: A log of OpenAI-format requests, or any workload file.
        output_directory: The directory to write into. It is created if necessary.
        sample_size: The number of requests to time. Up to `MAX_POOL_SIZE` others follow them, as untimed evidence.
        seed: The seed of the sample.
        force: Whether to replace existing files.

    Raises:
        InputError: `command` or `requests_path` is invalid.
        StorageError: An output file exists, or is `requests_path`.
    """
    experiment_path = output_directory / EXPERIMENT_NAME
    sample_path = output_directory / REQUESTS_NAME
    for output_path in (experiment_path, sample_path):
        check_output(output_path, inputs=[requests_path], force=force)
    baseline = parse_baseline(command)
    requests = read_requests(requests_path, UNSTATED_MAX_TOKENS)
    shuffled_indices = _shuffle_groups(requests, seed)
    # Each part keeps the log's order, so that conversations keep their shared prefixes.
    timed_indices = sorted(shuffled_indices[:sample_size])
    pool_indices = sorted(shuffled_indices[sample_size : sample_size + MAX_POOL_SIZE])
    sample = [requests[index] for index in [*timed_indices, *pool_indices]]

    max_tokens = _choose_max_tokens(baseline)
    proposal = propose_modes(baseline)
    assumptions = [*baseline.assumptions, *proposal.assumptions, *_list_workload_assumptions(sample, max_tokens)]
    write_text(sample_path, "".join(_format_request(request, max_tokens) for request in sample))
    experiment_text = _format_experiment(baseline, proposal.modes, sample_size if pool_indices else None)
    write_text(experiment_path, _format_header(baseline.required_env, assumptions) + experiment_text)
    return InitResult(experiment_path, baseline.required_env, assumptions)


def _choose_max_tokens(baseline: Baseline) -> int:
    """Return the limit for requests without one. vLLM rejects a request unless its prompt and limit fit the context."""
    context_tokens = parse_quantity(get_flag(baseline.args, "max-model-len"))
    return min(context_tokens // 4 or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS)


def _list_workload_assumptions(requests: list[Request], max_tokens: int) -> list[str]:
    assumptions = []
    unlimited_count = sum(request.max_tokens == UNSTATED_MAX_TOKENS for request in requests)
    if unlimited_count:
        assumptions.append(
            f"max_tokens is {max_tokens:,} where the log states none: {unlimited_count:,} of "
            f"{len(requests):,} requests."
        )
    greedy_count = sum("temperature" not in (request.model_extra or {}) for request in requests)
    if greedy_count:
        assumptions.append(
            f"temperature is 0, not the server's default, where the log states none: {greedy_count:,} of "
            f"{len(requests):,} requests."
        )
    levels = " and ".join(map(str, CONCURRENCY_LEVELS))
    assumptions.append(f"The loads are {levels} concurrent requests; set yours in collect.concurrency.")
    return assumptions


def _shuffle_groups(requests: list[Request], seed: int) -> list[int]:
    """Return the indices of `requests` group by group, with the groups in random order."""
    indices_by_group: dict[tuple[str, str], list[int]] = {}
    for index, request in enumerate(requests):
        key = ("group", request.group) if request.group else ("request", request.request_id)
        indices_by_group.setdefault(key, []).append(index)
    groups = list(indices_by_group.values())
    shuffled_groups = random.Random(seed).sample(groups, len(groups))
    return [index for group_indices in shuffled_groups for index in group_indices]


def _format_request(request: Request, default_max_tokens: int) -> str:
    if request.max_tokens == UNSTATED_MAX_TOKENS:
        request = request.model_copy(update={"max_tokens": default_max_tokens})
    labels = request.model_dump(include=LABEL_FIELDS, exclude_defaults=True)
    return json.dumps(labels | request.build_body()) + "\n"


def _format_header(required_env: list[str], assumptions: list[str]) -> str:
    lines = [f"Assumed: {assumption}" for assumption in assumptions]
    if required_env:
        names = ", ".join(required_env)
        lines.insert(0, f"These environment variables must be set, to their values in your launch command: {names}")
    # A TOML comment cannot hold a control character.
    return "".join(f"# {CONTROL_CHARACTER_PATTERN.sub(' ', line)}\n" for line in lines)


def _find_tokenizer(baseline: Baseline) -> str | None:
    """Return the launch's tokenizer, unless it is inside a GGUF file or is a variable, which would not be expanded."""
    tokenizer = get_flag(baseline.args, "tokenizer") or baseline.model
    if (
        baseline.engine != VllmEngine.name
        or tokenizer.endswith(".gguf")
        or VARIABLE_REFERENCE_PATTERN.search(tokenizer)
    ):
        return None
    return tokenizer


def _format_experiment(baseline: Baseline, modes: dict[str, ModeFields], workload_limit: int | None) -> str:
    shared_settings = {
        "engine": baseline.engine,
        "executable": baseline.executable,
        "args": baseline.args,
        "required_env": baseline.required_env,
        "env": baseline.env,
    }
    experiment = {
        "model": baseline.model,
        "tokenizer": _find_tokenizer(baseline),
        "baseline": BASELINE_MODE,
        "workload": _remove_empty_values({"file": REQUESTS_NAME, "limit": workload_limit}),
        "collect": {"concurrency": CONCURRENCY_LEVELS, "baseline_repeats": 20},
        "shared": _remove_empty_values(shared_settings),
        "modes": {BASELINE_MODE: {}, **modes},
    }
    return tomli_w.dumps(_remove_empty_values(experiment))


def _remove_empty_values(table: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in table.items() if value}
