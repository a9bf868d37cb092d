import json

import pandas as pd
import pytest

import rrlab
from tests.capacity.support import make_arrivals, make_profile, write_arrivals, write_profile
from tests.support import write_rule_table


@pytest.fixture
def options(tmp_path):
    """Return the arguments of a simulation that routes between the modes `short` and `long`."""
    return {
        "arrivals": write_arrivals(tmp_path / "arrivals.csv", make_arrivals(400, 2)),
        "profiles": [
            write_profile(tmp_path / "short.json", mode="short", reload_s=3, kv_tokens=1000),
            write_profile(tmp_path / "long.json", mode="long", reload_s=3, kv_tokens=5000),
        ],
        "router": write_rule_table(tmp_path / "router.json", "long", ({"prompt_tokens": {"max": 400}}, "short")),
    }


def test_each_mode_has_its_own_replicas(options):
    table, _ = rrlab.simulate(replicas=[1, 2], **options)
    served = table.query("status == 'ok'")
    assert served.groupby("mode").replica.agg(set).to_dict() == {"short": {0}, "long": {1, 2}}
    assert table.reload_ms.max() == 0


def test_request_larger_than_kv_cache_is_rejected(options):
    table, notes = rrlab.simulate(**options)
    assert table.status.eq("rejected").equals(table.prompt_tokens + table.output_tokens > 4993)
    assert "rejected" in notes[-1]


def test_shared_replicas_charge_reload_time(options, tmp_path):
    rrlab.simulate(shared=True, out=tmp_path / "simulated.parquet", **options)
    served = rrlab.read_traces(tmp_path / "simulated.parquet").query("status == 'ok'")
    assert served.reload_ms.max() == 3000
    assert set(served.device) == {"simulated"}
    total_ms = served[["queue_ms", "reload_ms", "prefill_ms", "decode_ms"]].sum(axis=1)
    assert total_ms.tolist() == pytest.approx(served.latency_ms, abs=0.01)


def test_invalid_profile_is_refused(options, tmp_path):
    (tmp_path / "long.json").write_text(json.dumps(make_profile().model_dump() | {"step_ms": -1}))
    with pytest.raises(rrlab.InputError, match=r"long\.json: step_ms"):
        rrlab.simulate(**options)


def test_simulate_refuses_its_input_even_with_force(options):
    with pytest.raises(rrlab.InputError, match="is an input"):
        rrlab.simulate(out=options["arrivals"], force=True, **options)


@pytest.mark.parametrize("content", ["request_id,mode,latency_ms\n1,m,10\n", "notes\n"])
def test_simulate_refuses_file_that_is_not_simulated(options, tmp_path, content):
    (tmp_path / "mine.csv").write_text(content)
    with pytest.raises(rrlab.InputError, match=r"mine\.csv: already exists"):
        rrlab.simulate(out=tmp_path / "mine.csv", **options)


def test_simulate_replaces_simulated_table_without_manifest(options, tmp_path):
    table, _ = rrlab.simulate(**options)
    rrlab.write_traces(table[:10], tmp_path / "simulated.csv")
    rrlab.simulate(out=tmp_path / "simulated.csv", **options)
    assert len(rrlab.read_traces(tmp_path / "simulated.csv")) == 400


def test_failed_requests_count_as_demand_if_they_have_lengths(tmp_path):
    arrivals = make_arrivals(42, 2).assign(status=["ok", "timeout", "rejected"] * 14, request_id=None, mode=None)
    arrivals["output_tokens"] = arrivals.output_tokens.mask(arrivals.index == 2)
    arrivals_path = write_arrivals(tmp_path / "arrivals.csv", arrivals)
    table, notes = rrlab.simulate(arrivals_path, profiles=[write_profile(tmp_path / "profile.json")])
    assert len(table) == 41
    assert notes[-1].startswith("1 failed")


def test_run_warns_about_simulated_rows(tmp_path):
    arrivals_path = write_arrivals(tmp_path / "arrivals.csv", make_arrivals(42, 2))
    table, _ = rrlab.simulate(arrivals_path, profiles=[write_profile(tmp_path / "profile.json")])
    traces = pd.concat([table, table.assign(mode="other")], ignore_index=True)
    results = rrlab.run(traces=traces, baseline="m", routers=["tree"], out=None)
    assert "rows are simulated" in results["answer"][1]


def test_colocated_engines_are_slower_than_separate_ones(options):
    separate, _ = rrlab.simulate(**options)
    colocated, _ = rrlab.simulate(colocated=True, **options)
    assert colocated.status.equals(separate.status)
    assert colocated.latency_ms.mean() > 1.1 * separate.latency_ms.mean()


def test_colocated_router_reads_simulated_concurrency(options, tmp_path):
    options["router"] = write_rule_table(tmp_path / "router.json", "short", ({"concurrency": {"min": 4}}, "long"))
    table, notes = rrlab.simulate(colocated=True, **options)
    assert table["mode"].eq("long").equals(table.concurrency >= 4)
    assert table["mode"].nunique() == 2
    assert not any("concurrency" in note for note in notes)


def test_colocated_and_shared_are_exclusive(options):
    with pytest.raises(rrlab.InputError, match="give only one"):
        rrlab.simulate(colocated=True, shared=True, **options)
