"""The server lifecycle, with a fake server for `url` modes and shell scripts for launched ones."""

import asyncio
import stat
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rrlab.engines.client import open_session
from rrlab.engines.launch import build_command, check_launchable
from rrlab.engines.server import ServerCapabilities, attach_server, start_server
from rrlab.errors import EngineError, InputError
from tests.engines.support import create_experiment, list_engine_processes, write_script
from tests.fake_server import make_answer_events, start_fake_server

PRESSURE_METRIC = 'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
NO_PREFIX_CACHE_METRIC = 'vllm:cache_config_info{enable_prefix_caching="False"} 1.0\n'


def call_attached_server(directory, method_name, response, metrics_page=None, **mode_fields):
    """Attach to a fake server that always sends `response`, and return the result of one `Server` method."""

    async def call_method(experiment):
        async with open_session() as session:
            return await getattr(attach_server(experiment, "a", session), method_name)()

    metrics = (lambda: metrics_page) if metrics_page else None
    with start_fake_server(lambda _: response, metrics) as fake_server:
        return asyncio.run(call_method(create_experiment(directory, {"a": {"url": fake_server.url, **mode_fields}})))


def create_script_experiment(directory, script_body, start_timeout_s=60, **mode_fields):
    mode = {"engine": "vllm", "executable": write_script(directory / "engine.sh", script_body), **mode_fields}
    return create_experiment(directory, {"a": mode}, collect={"start_timeout_s": start_timeout_s})


async def start_mode(experiment):
    async with open_session() as session:
        await start_server(experiment, "a", session, experiment.directory / "logs")


async def sleep_and_wake(directory, status_code):
    """Put a server that answers with `status_code` to sleep and wake it, and return the paths of its POST requests."""
    post_paths = []

    async def handle_request(request):
        if request.method == "POST":
            post_paths.append(request.path)
        return web.Response(status=status_code)

    async with RawTestServer(handle_request) as http_server, open_session() as session:
        experiment = create_experiment(directory, {"a": {"url": str(http_server.make_url("/v1")), "switch": "sleep"}})
        server = attach_server(experiment, "a", session)
        await server.sleep()
        await server.wake()
    return post_paths


def capture_start_error(experiment):
    with pytest.raises(EngineError) as error_info:
        asyncio.run(start_mode(experiment))
    return str(error_info.value)


@pytest.mark.parametrize(
    ("response", "status_code", "is_ok", "is_client_error"),
    [(make_answer_events("hi"), 200, True, False), (400, 400, False, True), (500, 500, False, False)],
)
def test_probe_reports_the_status_code(tmp_path, response, status_code, is_ok, is_client_error):
    probe = call_attached_server(tmp_path, "probe", response)
    assert (probe.status_code, probe.is_ok, probe.is_client_error) == (status_code, is_ok, is_client_error)


@pytest.mark.parametrize(
    ("metrics_page", "mode_fields", "expected"),
    [
        (None, {}, ServerCapabilities(False, True, None)),
        (None, {"prefix_cache": False}, ServerCapabilities(False, False, None)),
        (PRESSURE_METRIC, {}, ServerCapabilities(True, True, "cache_salt")),
        (PRESSURE_METRIC + NO_PREFIX_CACHE_METRIC, {}, ServerCapabilities(True, False, "cache_salt")),
        (NO_PREFIX_CACHE_METRIC, {}, ServerCapabilities(False, False, None)),
    ],
)
def test_capabilities_of_an_attached_server_are_detected(tmp_path, metrics_page, mode_fields, expected):
    assert call_attached_server(tmp_path, "detect_capabilities", 500, metrics_page, **mode_fields) == expected


def test_attached_server_reports_memory_pressure(tmp_path):
    assert call_attached_server(tmp_path, "read_memory_pressure", 500, PRESSURE_METRIC) == 0.25


def test_sleep_and_wake_call_the_engine_endpoints(tmp_path):
    assert asyncio.run(sleep_and_wake(tmp_path, 200)) == ["/sleep", "/wake_up"]


def test_sleep_error_names_the_missing_setting(tmp_path):
    with pytest.raises(EngineError, match=r"/sleep failed .*VLLM_SERVER_DEV_MODE=1"):
        asyncio.run(sleep_and_wake(tmp_path, 404))


def test_attached_server_that_does_not_generate_fails_to_start(tmp_path):
    with start_fake_server(lambda _: 500) as fake_server:
        message = capture_start_error(create_experiment(tmp_path, {"a": {"url": fake_server.url}}))
    assert "does not generate: HTTP 500" in message


def test_exit_cause_is_quoted_without_secrets(tmp_path):
    script_body = 'echo "cannot log in with $S3_PASS or $*"'
    experiment = create_script_experiment(tmp_path, script_body, env={"S3_PASS": "FAKE2"}, args=["--api-key", "FAKE1"])
    message = capture_start_error(experiment)
    assert "vllm exited while starting (cannot log in with *** or serve m" in message
    assert "FAKE" not in message


@pytest.mark.parametrize("log_exists", [False, True])
def test_engine_log_is_readable_only_by_its_owner(tmp_path, log_exists):
    log_path = tmp_path / "logs/a.log"
    if log_exists:
        log_path.parent.mkdir()
        log_path.touch(mode=0o644)
    capture_start_error(create_script_experiment(tmp_path, "true"))
    assert stat.S_IMODE(log_path.stat().st_mode) == 0o600


def test_start_timeout_stops_the_engine(tmp_path):
    message = capture_start_error(create_script_experiment(tmp_path, "exec sleep 60", start_timeout_s=0.3))
    assert "did not become ready" in message
    assert not list_engine_processes(tmp_path)


def test_cancelled_start_stops_the_engine(tmp_path):
    experiment = create_script_experiment(tmp_path, "exec sleep 60")

    async def cancel_start():
        with suppress(TimeoutError):
            await asyncio.wait_for(start_mode(experiment), 0.3)
        return list_engine_processes(tmp_path)

    assert not asyncio.run(cancel_start())


def test_only_required_variables_are_expanded_and_only_at_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDPOINT", "FAKE8")
    monkeypatch.setenv("OTHER", "other")
    args = ["--endpoint=${ENDPOINT}", "${OTHER}"]
    experiment = create_script_experiment(tmp_path, 'echo "$@" | tee args.txt', args=args, required_env=["ENDPOINT"])
    message = capture_start_error(experiment)
    assert "--endpoint=FAKE8 ${OTHER}" in (tmp_path / "args.txt").read_text()
    assert "FAKE8" not in message
    assert build_command(experiment, "a")[-2:] == args


def test_missing_required_variables_are_named_in_one_error(tmp_path, monkeypatch):
    monkeypatch.delenv("FIRST", raising=False)
    monkeypatch.setenv("SECOND", "")
    experiment = create_script_experiment(tmp_path, "touch launched", required_env=["FIRST", "SECOND"])
    with pytest.raises(InputError, match=r"mode 'a': required_env: .*FIRST.*SECOND.* must be set"):
        check_launchable(experiment, "a")
    with pytest.raises(InputError, match="required_env"):
        asyncio.run(start_mode(experiment))
    assert not (tmp_path / "launched").exists()
