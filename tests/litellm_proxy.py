"""Run the LiteLLM proxy on loopback, with its telemetry and downloads disabled."""

import os
import shutil
import socket
import time
from contextlib import contextmanager

from rrlab.engines.process import build_listen_args, find_free_port, spawn_supervised

MASTER_KEY = "sk-local-test-key"


def wait_until_listening(port, process=None):
    """Wait until the loopback `port` accepts connections. Raise `RuntimeError` if `process` exits first."""
    while True:
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)) == 0:
                return
        if process and process.poll() is not None:
            raise RuntimeError(f"{process.args} exited with status {process.returncode} before it listened on {port}")
        time.sleep(0.1)


@contextmanager
def start_litellm_proxy(config_path):
    """Run the proxy and yield its base URL. Its log is `config_path` with the suffix .log."""
    port = find_free_port()
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": MASTER_KEY}
    command = [shutil.which("litellm"), "--config", str(config_path), "--telemetry", "False", *build_listen_args(port)]
    with spawn_supervised(command, config_path.with_suffix(".log"), env=env, cwd=config_path.parent) as process:
        wait_until_listening(port, process)
        yield f"http://127.0.0.1:{port}/v1"
