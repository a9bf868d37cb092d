"""Make the scheduler plug-in usable in vLLM's own Python environment, where rrlab is not installed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rrlab.config.speculation import PLUGIN_MODULE, uses_scheduler_plugin

PLUGIN_PATH = Path(__file__).with_name("vllm_plugin") / f"{PLUGIN_MODULE}.py"
# On a GPU, vLLM defaults to a model runner that the plug-in is not tested with.
PLUGIN_VARIABLES = {"VLLM_USE_V2_MODEL_RUNNER": "0"}


def add_plugin_environment(args: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the variables that the plug-in needs, if `args` select it."""
    if not uses_scheduler_plugin(args):
        return dict(env)
    search_paths = [str(PLUGIN_PATH.parent)]
    if env.get("PYTHONPATH"):
        search_paths.append(env["PYTHONPATH"])
    return {**PLUGIN_VARIABLES, **env, "PYTHONPATH": os.pathsep.join(search_paths)}
