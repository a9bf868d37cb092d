"""Fingerprint the weights that a launch loads, so that rows measured on different weights never share a table."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rrlab.config.engine_args import get_flag, parse_flag_groups
from rrlab.config.experiment import Experiment
from rrlab.config.speculation import CONFIG_FLAG, list_draft_models
from rrlab.engines.checkpoints import list_shard_paths, select_weight_files
from rrlab.engines.launch import expand_variables, get_model
from rrlab.storage.huggingface import find_cached_snapshot, list_directory_sizes
from rrlab.storage.readers import wrap_os_errors

SAMPLE_COUNT = 1024
SAMPLE_BYTES = 4096
FLAG_FILE_SUFFIXES = (".gguf", ".jinja")


def compute_weights_fingerprint(experiment: Experiment, mode_name: str) -> str | None:
    """Return a digest of a mode's weights, or None if they are not local.

    Stored journals, certificates and gate decisions hold this digest, so its list of files must not change.
    """
    path = experiment.directory / expand_variables(get_model(experiment, mode_name), experiment.modes[mode_name])
    return compute_files_fingerprint([path] if path.is_file() else sorted(path.glob("*.safetensors")))


def compute_launch_fingerprints(experiment: Experiment, mode_name: str) -> dict[str, str]:
    """Return a digest of the model, the draft model, and each GGUF or template file in the flags of a launched mode.

    A hub model counts with its cached revision, and is omitted if its weights are not cached. The keys are the
    names that an error message gives them.
    """
    mode = experiment.modes[mode_name]
    args = [expand_variables(argument, mode) for argument in mode.args]
    cache_directory = _find_cache_directory(args, os.environ | mode.env, experiment.directory)

    def compute_model_fingerprint(model: str, revision: str | None = None) -> str | None:
        path = experiment.directory / model
        if not path.exists():
            path = find_cached_snapshot(model, revision, cache_directory) or path
        return compute_files_fingerprint(_list_weight_paths(path))

    model = expand_variables(get_model(experiment, mode_name), mode)
    digests = {"weights": compute_model_fingerprint(model, get_flag(args, "revision"))}
    speculative_config = get_flag(args, CONFIG_FLAG) or "null"
    with suppress(json.JSONDecodeError):  # The configuration may be a variable that is not set.
        for draft_model in list_draft_models(speculative_config):
            digests["draft model"] = compute_model_fingerprint(
                draft_model, json.loads(speculative_config).get("revision")
            )
    for group in parse_flag_groups(args):
        if group.value.endswith(FLAG_FILE_SUFFIXES):
            digests[f"file of --{group.name}"] = compute_files_fingerprint(
                _list_weight_paths(experiment.directory / group.value)
            )
    return {name: digest for name, digest in digests.items() if digest}


def compute_files_fingerprint(paths: Sequence[Path]) -> str | None:
    """Return a digest of samples of `paths`, or None if there are none. Weights are too large to read at each start."""
    if not paths:
        return None
    digest = hashlib.sha256()
    for path in paths:
        with wrap_os_errors(path), path.open("rb") as file:
            size_bytes = path.stat().st_size
            for sample_index in range(SAMPLE_COUNT):
                file.seek(size_bytes * sample_index // SAMPLE_COUNT)
                digest.update(b"%d%b" % (size_bytes, file.read(SAMPLE_BYTES)))
    return digest.hexdigest()[:16]


def _list_weight_paths(path: Path) -> list[Path]:
    if not path.is_dir():
        return list_shard_paths(path) if path.is_file() else []
    file_names = select_weight_files(list_directory_sizes(path))
    return sorted([path / name for name in file_names] or path.glob("pytorch_model*.bin"))


def _find_cache_directory(args: list[str], env: Mapping[str, str], base_directory: Path) -> Path | None:
    """Return the directory that an engine downloads weights into, or None for the default."""
    directory = get_flag(args, "download-dir") or env.get("HF_HUB_CACHE")
    if not directory and env.get("HF_HOME"):
        directory = f"{env['HF_HOME']}/hub"
    return base_directory / Path(directory).expanduser() if directory else None
