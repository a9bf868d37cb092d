import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import rrlab
from rrlab.workflows.drift import detect_drift
from tests.capacity.support import make_arrivals, make_profile, write_arrivals, write_profile
from tests.fake_server import make_answer_events, start_fake_server
from tests.serve.support import run_gateway

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATER_ARRIVALS = make_arrivals(3000, 150, seed=1, long_share=0.3)


@dataclass(frozen=True)
class PoolsRun:
    directory: Path
    stdout: str
    fleets: dict


@pytest.fixture(scope="module")
def two_pool_run(tmp_path_factory, run_cli):
    """Plan two pools with one mode that prefills fast and one that decodes fast, on traffic that grows."""
    directory = tmp_path_factory.mktemp("pools")
    write_profile(directory / "prefill.json", mode="prefill", prefill_token_ms=0.02, decode_seq_ms=4)
    write_profile(directory / "decode.json", mode="decode", prefill_token_ms=0.2, decode_seq_ms=0.1)
    arrivals = pd.concat([make_arrivals(2000, 100), LATER_ARRIVALS.assign(arrival_s=LATER_ARRIVALS.arrival_s + 20)])
    options = [f"--profile={directory / name}.json" for name in ("prefill", "decode")]
    options += ["--max-ttft-ms=400", "--ttft-ms-per-1k=300", "--max-tbt-ms=70", "--lossless=decode", "--most-pools=2"]
    process = run_cli("pools", write_arrivals(directory / "arrivals.csv", arrivals), *options, "--out", directory)
    assert process.returncode == 0, process.stderr
    return PoolsRun(directory, process.stdout, json.loads((directory / "pools.json").read_text())["fleets"])


def plan_single_pool(directory, arrivals, *profiles, **options):
    """Run `rrlab.pools` into `directory`/plan, and return its result."""
    profile_paths = [directory / f"{profile.mode}.json" for profile in profiles]
    for profile, path in zip(profiles, profile_paths, strict=True):
        profile.save(path)
    defaults = {
        "profiles": profile_paths,
        "max_ttft_ms": 2000,
        "max_tbt_ms": 100,
        "most_pools": 1,
        "out": directory / "plan",
    }
    return rrlab.pools(write_arrivals(directory / "arrivals.csv", arrivals), **defaults | options)


@pytest.fixture(scope="module")
def plan_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single-pool")
    plan_single_pool(directory, make_arrivals(1000, 2), make_profile())
    return directory / "plan"


def test_each_pool_gets_its_best_mode(two_pool_run):
    assert [pool["mode"] for pool in two_pool_run.fleets["searched"]["pools"]] == ["decode", "prefill"]


def test_plan_is_resized_for_later_traffic(two_pool_run):
    searched = two_pool_run.fleets["searched"]
    assert not searched["plan_holds"]
    assert searched["planned_gpus"] < searched["gpus"] < two_pool_run.fleets["unpooled"]["gpus"]


def test_scenarios_need_more_gpus(two_pool_run):
    searched = two_pool_run.fleets["searched"]
    scenarios = searched["what_if"]
    assert scenarios["more_long"]["gpus"] > scenarios["more_short"]["gpus"] >= searched["gpus"]
    assert scenarios["long_outputs"]["by_pool"][0] > searched["pools"][0]["gpus"]


@pytest.mark.parametrize("text", ["Simulated: 2 pools", "drifted", "arrivals were", "assumed profile", "both halves"])
def test_console_states_conclusion_and_caveats(two_pool_run, text):
    assert text in " ".join(two_pool_run.stdout.split())


def test_drift_command_fails_on_later_traffic(two_pool_run, run_cli, tmp_path):
    traces = LATER_ARRIVALS.assign(request_id=LATER_ARRIVALS.index, mode="m", latency_ms=1)
    rrlab.write_traces(traces, tmp_path / "recent.csv")
    process = run_cli("drift", two_pool_run.directory / "rules.json", "--traces", tmp_path / "recent.csv")
    assert process.returncode == 1
    assert "drifted" in process.stdout


def test_gateway_routes_to_pools_by_prompt_length(two_pool_run, tmp_path):
    shutil.copy(two_pool_run.directory / "rules.json", tmp_path)
    with start_fake_server(lambda _: make_answer_events("x")) as server:
        modes = "".join(f'modes.pool-{number}.url = "{server.url}"\n' for number in (1, 2))
        (tmp_path / "e.toml").write_text(f'model = "m"\ntokenizer = "{TOKENIZER}"\nbaseline = "pool-2"\n{modes}')
        with run_gateway(tmp_path) as gateway:
            served_modes = [
                gateway.request_mode("", [{"role": "user", "content": "word " * word_count}], stream=True)
                for word_count in (5, 5000)
            ]
    assert served_modes == ["pool-1", "pool-2"]


def test_unattainable_limits_are_refused(tmp_path):
    arrivals = make_arrivals(400, 5, long_share=1)
    with pytest.raises(rrlab.InputError, match="no fleet meets these limits"):
        plan_single_pool(tmp_path, arrivals, make_profile(), max_ttft_ms=20, max_tbt_ms=50, most_pools=4, out=None)


def test_requests_larger_than_their_pool_violate_slo(tmp_path):
    arrivals = make_arrivals(400, 1, long_share=0)
    arrivals.loc[300:, "prompt_tokens"] = 3000
    results = plan_single_pool(tmp_path, arrivals, make_profile(gpus=2), make_profile(mode="small", kv_tokens=1024))
    searched = results["fleets"]["searched"]
    assert not searched["plan_holds"]
    assert searched["gpus"] is None
    assert searched["unserved"] == 100


def test_scenario_that_exceeds_kv_cache_has_no_size(tmp_path):
    results = plan_single_pool(tmp_path, make_arrivals(400, 1, long_share=0)[:300], make_profile(kv_tokens=1024))
    searched = results["fleets"]["searched"]
    assert searched["plan_holds"]
    assert searched["what_if"]["long_outputs"]["gpus"] is None


def test_bursts_are_sized_for_peak_load(tmp_path):
    arrivals = pd.DataFrame({"arrival_s": [0, 1000, 2000, 3000] * 200, "prompt_tokens": 2000, "output_tokens": 2})
    results = plan_single_pool(tmp_path, arrivals, make_profile(), max_ttft_ms=300, max_tbt_ms=300, percentile=100)
    assert results["fleets"]["searched"]["gpus"] == 200


def test_pools_returns_content_of_pools_json(tmp_path):
    results = plan_single_pool(tmp_path, make_arrivals(400, 2), make_profile())
    # Comparing the reprs also finds NumPy scalars, enums and tuples.
    assert repr(dict(results)) == repr(json.loads((tmp_path / "plan/pools.json").read_text()))


def test_sampling_noise_is_not_drift(plan_directory, tmp_path):
    for seed in range(40):
        arrivals_path = write_arrivals(tmp_path / "recent.csv", make_arrivals(20, 2, seed))
        assert not detect_drift(plan_directory / "rules.json", arrivals_path)


def test_changed_arrival_rate_is_drift(plan_directory, tmp_path):
    arrivals_path = write_arrivals(tmp_path / "recent.csv", make_arrivals(500, 3, seed=1))
    assert detect_drift(plan_directory / "rules.json", arrivals_path)[0].startswith("arrivals were")


@pytest.mark.parametrize("command", ["run", "tune"])
def test_other_commands_refuse_plan_directory(plan_directory, command):
    with pytest.raises(rrlab.InputError, match="is not an unedited output of this command"):
        getattr(rrlab, command)(out=plan_directory)


def test_pools_refuses_to_replace_input_profile(plan_directory, tmp_path):
    profile_paths = [plan_directory / "profiles/pool-1.json"]
    with pytest.raises(rrlab.InputError, match="is an input"):
        plan_single_pool(tmp_path, make_arrivals(400, 2), profiles=profile_paths, out=plan_directory, force=True)


def test_pools_deletes_only_its_own_stale_profiles(two_pool_run, tmp_path):
    shutil.copytree(two_pool_run.directory, tmp_path / "plan")
    write_profile(tmp_path / "plan/profiles/pool-3.json")
    plan_single_pool(tmp_path, make_arrivals(400, 2), make_profile())
    assert {path.name for path in (tmp_path / "plan/profiles").iterdir()} == {"pool-1.json", "pool-3.json"}
