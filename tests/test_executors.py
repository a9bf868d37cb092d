"""Test jobs on a real Ray cluster of two nodes, bound to loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import rrlab
from rrlab.collect.distributed import collect_on_ray
from rrlab.engines.process import spawn_supervised
from rrlab.errors import ExecutorError
from rrlab.executors import connect_ray_cluster
from tests.collect.support import echo_prompt, list_measured_requests, write_experiment
from tests.engines.support import list_engine_processes
from tests.fake_server import start_fake_server
from tests.serve.support import wait_until
from tests.support import compute_crossover_latency, make_traces, write_rule_table

CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=10**8)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
ABLATION_PLAN = """
traces = "t.csv"
baseline = "base"
lossless = ["short", "long"]
routers = ["tree"]
rule = "rule.json"

[vary]
tree_depth = [0, 2]
delay_ms = [1]
"""


@pytest.fixture(scope="module", autouse=True)
def _require_ray(require_program):
    require_program("Ray", find_spec("ray"), "install rrlab[ray] under Python 3.14")


@pytest.fixture(scope="module")
def ray_address():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as ray_directory:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this restricts Ray to loopback
        patch.setenv("RAY_TMPDIR", ray_directory)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        # Without this file Ray queries the cloud providers' metadata addresses, even with usage statistics disabled.
        Path(ray_directory, "ray_bootstrap_config.yaml").write_text("{}")
        with subprocess.Popen(
            [sys.executable, "-c", CLUSTER_SCRIPT],
            env=os.environ | {"HOME": ray_directory},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as cluster_process:
            address = cluster_process.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:")
            yield address


def kill_worker_during_collection(driver, journal_path):
    """Wait until `journal_path` has ten rows, and then kill the worker that writes it."""
    while not journal_path.exists() or journal_path.read_text().count('"kind": "row"') < 10:
        assert driver.poll() is None
        time.sleep(0.02)
    [worker] = [
        process
        for process in psutil.process_iter(["open_files"])
        if any(file.path == str(journal_path) for file in process.info["open_files"] or ())
    ]
    worker.kill()


@pytest.fixture(scope="module")
def interrupted_collection(tmp_path_factory, ray_address):
    """Collect 48 requests in two modes on the cluster, killing one worker. The server stays up for the tests."""
    directory = tmp_path_factory.mktemp("collection")
    traces_path = directory / "t.csv"
    with start_fake_server(lambda body: [0.05, *echo_prompt(body)]) as server:
        experiment = write_experiment(directory, server.url, request_count=48)
        args = ["collect", experiment.path, "--out", traces_path, "--ray", ray_address]
        with subprocess.Popen([sys.executable, "-m", "rrlab", *args]) as driver:
            kill_worker_during_collection(driver, directory / "t.csv.shards/1-of-2.csv.journal")
        yield SimpleNamespace(args=args, traces_path=traces_path, server=server, exit_status=driver.returncode)


def test_collection_completes_after_worker_is_killed(interrupted_collection):
    table = rrlab.read_traces(interrupted_collection.traces_path)
    assert interrupted_collection.exit_status == 0
    assert len(table) == 96
    assert set(table.status) == {"ok"}


def test_retried_shard_resumes_from_journal(interrupted_collection):
    metadata = json.loads(interrupted_collection.traces_path.with_name("t.csv.meta.json").read_text())
    assert [start["shard"] for start in metadata["starts"]] == ["1/2", "1/2", "2/2"]
    assert len(list_measured_requests(interrupted_collection.server)) <= 97


def test_complete_collection_sends_no_more_requests(interrupted_collection, run_cli):
    request_count = len(list_measured_requests(interrupted_collection.server))
    assert run_cli(*interrupted_collection.args).returncode == 0
    assert len(list_measured_requests(interrupted_collection.server)) == request_count


@pytest.fixture
def refusing_address():
    """Return a loopback address that is bound but not listening, so that a connection to it is refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


def assert_single_error(result, message):
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1, result.stderr
    assert message in result.stderr


def test_engine_error_on_worker_is_reported_in_one_line(tmp_path, ray_address, refusing_address, run_cli):
    experiment = write_experiment(tmp_path, f"http://{refusing_address}/v1")
    result = run_cli("collect", experiment.path, "--out", tmp_path / "t.csv", "--ray", ray_address)
    assert_single_error(result, "does not generate")


def test_unreachable_cluster_is_reported_in_one_line(tmp_path, refusing_address, run_cli):
    experiment = write_experiment(tmp_path, f"http://{refusing_address}/v1")
    result = run_cli("collect", experiment.path, "--out", tmp_path / "t.csv", "--ray", refusing_address)
    assert_single_error(result, "cannot join a cluster")


def test_engine_does_not_outlive_its_ray_job(tmp_path, ray_address):
    def start_engine():
        sys.open_engine = spawn_supervised(["sleep", "60"], tmp_path / "a.log", cwd=tmp_path)
        sys.open_engine.__enter__()

    with connect_ray_cluster(ray_address) as executor:
        list(executor.run_jobs([start_engine]))
        wait_until(lambda: "sleep" in [process.name() for process in list_engine_processes(tmp_path)])
    wait_until(lambda: not list_engine_processes(tmp_path), timeout_s=30)


def test_driver_keeps_its_sigterm_handler(ray_address):
    handler = signal.getsignal(signal.SIGTERM)
    with connect_ray_cluster(ray_address):
        assert signal.getsignal(signal.SIGTERM) == handler


def test_cluster_whose_gpu_nodes_are_scaled_to_zero_is_refused(tmp_path, ray_address, refusing_address):
    from ray._raylet import GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, GCS_AUTOSCALER_STATE_NAMESPACE
    from ray.core.generated.autoscaler_pb2 import ClusterConfig
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

    config = ClusterConfig(node_group_configs=[{"resources": {"GPU": 1}, "max_count": 2}]).SerializeToString()
    experiment = write_experiment(tmp_path, f"http://{refusing_address}/v1")
    with connect_ray_cluster(ray_address):
        _internal_kv_put(GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, config, namespace=GCS_AUTOSCALER_STATE_NAMESPACE)
        try:
            with pytest.raises(ExecutorError, match="no GPU node running"):
                collect_on_ray(experiment, tmp_path / "t.csv", ray_address)
        finally:
            _internal_kv_del(GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, namespace=GCS_AUTOSCALER_STATE_NAMESPACE)


def test_client_address_names_the_missing_extra(ray_address):
    if find_spec("grpc"):
        pytest.skip("ray[client] is installed")
    with pytest.raises(ExecutorError, match=r"ray\[client\]"), connect_ray_cluster(f"ray://{ray_address}"):
        pass


def test_malformed_address_raises_executor_error():
    with pytest.raises(ExecutorError, match="neither HOST:PORT nor auto"), connect_ray_cluster("8265"):
        pass


@pytest.fixture
def run_locally_and_on_cluster(tmp_path, ray_address, run_cli):
    """Write t.csv, and return a function that runs a command on each executor and returns both output directories."""
    rrlab.write_traces(make_traces(200, compute_crossover_latency), tmp_path / "t.csv")

    def run_command(*args):
        for name, executor_args in (("local", []), ("cluster", ["--ray", ray_address])):
            result = run_cli(*args, "--out", tmp_path / name, *executor_args)
            assert result.returncode == 0, result.stderr
        return tmp_path / "local", tmp_path / "cluster"

    return run_command


def test_tuning_on_cluster_matches_local_tuning(tmp_path, run_locally_and_on_cluster):
    args = ["tune", "--traces", tmp_path / "t.csv", "--baseline=base", "--lossless=short", "--lossless=long"]
    args += ["--router=rule-tuned", "--router=tree", "--trials=20"]
    local_directory, cluster_directory = run_locally_and_on_cluster(*args)
    for name in ("tuned.json", "params.json"):
        assert (cluster_directory / name).read_text() == (local_directory / name).read_text()


def read_ablation_speedups(directory):
    return pd.read_csv(directory / "ablations.csv").set_index(["ablation", "setting", "policy"]).speedup.to_dict()


def test_ablation_on_cluster_matches_local_ablation(tmp_path, run_locally_and_on_cluster):
    write_rule_table(tmp_path / "rule.json", "base")
    (tmp_path / "plan.toml").write_text(ABLATION_PLAN)
    local_directory, cluster_directory = run_locally_and_on_cluster("ablate", tmp_path / "plan.toml")
    # A speed-up includes the decision time, which each process measures separately.
    assert read_ablation_speedups(cluster_directory) == pytest.approx(read_ablation_speedups(local_directory), rel=1e-3)
