"""The exported plug-in on a stub of vLLM's scheduler. tests/engines/test_real_speculation.py runs it on vLLM."""

import ast
import sys
from types import SimpleNamespace

import pytest

from rrlab.config.draft_control import PLUGIN_METHODS
from rrlab.config.speculation import DRAFT_LIMIT_KEY
from tests.export.vllm_support import export_table

DRAFT_LENGTH = 5
MAX_MODEL_LEN = 100
RULES = [
    ({"task": ["copy"]}, "long"),
    ({"prefix_tokens": {"min": 4}}, "short"),
    ({"max_tokens": {"min": 50}}, "long"),
    ({"concurrency": {"min": 3}}, "short"),
]


class StubRequest:
    def __init__(self, prompt_token_ids=(1,), max_tokens=10, **extra_args):
        self.prompt_token_ids = prompt_token_ids
        self.num_prompt_tokens = len(prompt_token_ids)
        self.max_tokens = max_tokens
        self.sampling_params = SimpleNamespace(extra_args=extra_args or None)
        self.spec_token_ids = list(range(DRAFT_LENGTH))


class StubScheduler:
    """Runs every request at once."""

    num_spec_tokens = DRAFT_LENGTH
    max_model_len = MAX_MODEL_LEN

    def __init__(self, vllm_config):
        self.vllm_config = vllm_config
        self.requests = {}
        self.running = []

    def add_request(self, request):
        self.requests[len(self.requests)] = request
        self.running.append(request)

    def get_request_counts(self):
        return len(self.running), 0

    def get_kv_cache_usage(self):
        return 0.0

    def schedule(self):
        return SimpleNamespace(num_scheduled_tokens=self.requests, num_spec_tokens_to_schedule=DRAFT_LENGTH)


@pytest.fixture
def config():
    speculation = SimpleNamespace(
        method="ngram",
        rejection_sample_method="standard",
        draft_sample_method="greedy",
        parallel_drafting=False,
        num_speculative_tokens_per_batch_size=None,
        enable_adaptive_verification=False,
    )
    return SimpleNamespace(
        speculative_config=speculation,
        scheduler_config=SimpleNamespace(async_scheduling=False),
        parallel_config=SimpleNamespace(world_size=1, data_parallel_size=1),
        model_config=SimpleNamespace(is_hybrid=False, is_attention_free=False, get_diff_sampling_param=dict),
        use_v2_model_runner=False,
        lora_config=None,
        kv_transfer_config=None,
    )


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    _, path = export_table(tmp_path_factory.mktemp("export"), "plain", *RULES).paths
    return path


@pytest.fixture
def plugin(plugin_path, monkeypatch):
    """Return the globals of the exported plug-in."""
    stub = SimpleNamespace(
        __version__="0.32.0+cpu",
        VllmConfig=object,
        SchedulerOutput=object,
        Scheduler=StubScheduler,
        Request=StubRequest,
    )
    for suffix in ("", ".config", ".v1.core.sched.output", ".v1.core.sched.scheduler", ".v1.request"):
        monkeypatch.setitem(sys.modules, f"vllm{suffix}", stub)
    namespace = {}
    exec(plugin_path.read_text(), namespace)
    return namespace


def schedule_requests(scheduler, *requests):
    """Return the number of draft tokens that each request keeps, and the number that the drafter is asked for."""
    for request in requests:
        scheduler.add_request(request)
    output = scheduler.schedule()
    return [len(request.spec_token_ids) for request in requests], output.num_spec_tokens_to_schedule


@pytest.mark.parametrize(
    ("requests", "expected_lengths"),
    [
        ([{"rrlab_task": "copy"}, {"rrlab_task": "chat"}], [5, 0]),
        ([{"prompt_token_ids": [1, 2, 3, 4, 5]}, {"prompt_token_ids": [1, 2, 3, 4, 6]}], [0, 2]),
        ([{"max_tokens": 50}, {"max_tokens": MAX_MODEL_LEN - 1}], [5, 0]),
        ([{}, {}, {}], [0, 0, 2]),
        ([{"rrlab_task": "copy", DRAFT_LIMIT_KEY: 0}, {"rrlab_task": ["copy"]}], [0, 0]),
    ],
)
def test_table_chooses_each_draft_length(plugin, config, requests, expected_lengths):
    scheduler = plugin["ExportedScheduler"](config)
    lengths, proposal_length = schedule_requests(scheduler, *(StubRequest(**fields) for fields in requests))
    assert lengths == expected_lengths
    assert proposal_length == max(expected_lengths)


@pytest.mark.parametrize(("limit", "expected"), [(0, 0), (2, 2), (9, 5), (-1, 5), ("0", 5), ([0], 5), (None, 5)])
def test_request_field_limits_the_draft_length(plugin, config, limit, expected):
    scheduler = plugin["SpeculationScheduler"](config)
    assert schedule_requests(scheduler, StubRequest(**{DRAFT_LIMIT_KEY: limit})) == ([expected], expected)


def test_untested_version_is_refused(plugin, config):
    plugin["vllm"].__version__ = "0.36.0"
    with pytest.raises(RuntimeError, match=r"tested on vLLM 0\.32\.0 only, got 0\.36\.0"):
        plugin["ExportedScheduler"](config)


@pytest.mark.parametrize(
    ("section", "name", "value", "cause"),
    [
        ("scheduler_config", "async_scheduling", True, "--no-async-scheduling"),
        ("speculative_config", "method", "eagle3", "'eagle3'"),
        ("speculative_config", "rejection_sample_method", "block", "'block'"),
        ("parallel_config", "world_size", 2, "parallelism"),
        ("model_config", "is_hybrid", True, "recurrent state"),
    ],
)
def test_untested_setting_is_refused(plugin, config, section, name, value, cause):
    setattr(getattr(config, section), name, value)
    with pytest.raises(RuntimeError, match=f"not tested with .*{cause}"):
        plugin["ExportedScheduler"](config)


def test_presets_accept_the_methods_that_the_plugin_accepts(plugin):
    assert plugin["TESTED_METHODS"] == PLUGIN_METHODS


def test_plugin_imports_only_vllm_and_the_standard_library_of_python_3_10(plugin_path):
    module_names = []
    for node in ast.walk(ast.parse(plugin_path.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names.append(node.module)
    assert {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names == {"vllm"}
