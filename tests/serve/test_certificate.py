"""A certificate covers only the modes that were tested, and only fallbacks that add no quality risk."""

import shutil

import pytest

from rrlab.collect.provenance import describe_mode
from rrlab.engines.fingerprints import compute_weights_fingerprint
from rrlab.errors import InputError
from rrlab.routers.io import read_router
from rrlab.routers.metadata import RouterMetadata
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.serve.certificate import CertificateCoverage
from rrlab.serve.mode_identity import build_mode_identity
from rrlab.workflows.export import export_router
from rrlab.workflows.serve import serve_experiment
from rrlab.workflows.verify import verify_router
from tests.engines.support import create_experiment

MODES = {
    "f16": {"engine": "llamacpp", "model": "f16.gguf"},
    "f16_prefix": {"engine": "llamacpp", "model": "f16.gguf", "args": ["--cache-prompt"], "lossless": True},
    "q8": {"engine": "llamacpp", "model": "q8.gguf", "args": ["--lora", "/adapters/a.gguf"]},
    "q8_prefix": {"engine": "llamacpp", "model": "q8.gguf", "args": ["--lora", "/adapters/a.gguf", "--cache-prompt"]},
    "q4": {"engine": "llamacpp", "model": "q4.gguf"},
}


@pytest.fixture
def directory(tmp_path):
    """A directory with weights, and a rules.json that is certified for f16 and q8 as a collection records them."""
    for name in ("f16", "q8", "q4"):
        (tmp_path / f"{name}.gguf").write_text(name)
    experiment = create_experiment(tmp_path, MODES)
    tested_modes = {
        name: build_mode_identity(
            describe_mode(experiment, name).settings, compute_weights_fingerprint(experiment, name)
        )
        for name in MODES
    }
    table = RuleTable([Rule({"task": frozenset("a")}, "q8")], "f16")
    table.set_metadata(
        RouterMetadata(
            "certified", 1.0, baseline="f16", lossless=("f16_prefix",), fitted_on=(1,), tested_modes=tested_modes
        )
    )
    table.save(tmp_path / "rules.json")
    return tmp_path


def change_modes(directory, **changes):
    return create_experiment(directory, {name: mode | changes.get(name, {}) for name, mode in MODES.items()})


def check_coverage(directory, allow_unproven=False, **changes):
    coverage = CertificateCoverage(read_router(directory / "rules.json"), change_modes(directory, **changes))
    coverage.check_modes("rules.json", allow_unproven)
    return coverage


@pytest.mark.parametrize(
    "changes",
    [
        {"q8": {"args": ["--lora", "moved/a.gguf", "-t", "8", "--spec-type", "ngram-simple", "--api-key", "k"]}},
        {"q8": {"env": {"CUDA_VISIBLE_DEVICES": "1", "S3_SECRET": "s"}, "request": {"cache_prompt": True}}},
        {"q8": {"model": "/on/another/machine/q8.gguf"}},
        {"q8": {"fallback": "q8_prefix"}, "f16": {"fallback": "f16_prefix"}},
        {"q8": {"fallback": "f16"}},
        {"q4": {"args": ["-ctk", "q4_0"]}},
    ],
)
def test_harmless_change_is_covered(directory, changes):
    check_coverage(directory, **changes)


def test_moved_weights_are_covered(directory):
    (directory / "models").mkdir()
    shutil.move(directory / "q8.gguf", directory / "models" / "renamed.gguf")
    check_coverage(directory, q8={"model": "models/renamed.gguf"})


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"q8": {"model": "q4.gguf"}}, "mode 'q8': its weights"),
        ({"q8": {"model": "/on/another/machine/q4.gguf"}}, "mode 'q8': its model"),
        ({"q8": {"args": []}}, "mode 'q8': its setting .*--lora"),
        ({"f16": {"args": ["-ctk", "q4_0"]}}, "mode 'f16': its setting .*--ctk"),
        ({"f16": {"args": ["--spec-synth-len", "3"]}}, "mode 'f16': its setting .*lossy speculation"),
        ({"f16": {"request": {"max_tokens": 8}}}, "mode 'f16': its setting .*request.max_tokens"),
        ({"f16": {"fallback": "q8"}}, "mode 'f16' falls back to 'q8'"),
        ({"q8": {"fallback": "q4"}, "q4": {"lossless": True}}, "mode 'q8' falls back to 'q4'"),
        ({"f16": {"fallback": "f16_prefix"}, "f16_prefix": {"model": "q4.gguf"}}, "to 'f16_prefix': its weights"),
    ],
)
def test_output_changing_change_is_refused(directory, changes, expected_message):
    with pytest.raises(InputError, match=expected_message):
        check_coverage(directory, **changes)


def test_allow_unproven_accepts_lossy_fallback(directory):
    check_coverage(directory, allow_unproven=True, f16={"fallback": "q4"})


def test_conversation_does_not_stay_on_changed_lossless_mode(directory):
    assert check_coverage(directory).is_safe_substitute("f16_prefix", "q8")
    assert not check_coverage(directory, f16_prefix={"model": "q4.gguf"}).is_safe_substitute("f16_prefix", "q8")


@pytest.mark.parametrize("command", ["export", "serve", "verify"])
def test_command_refuses_overwritten_weights(directory, command):
    (directory / "q8.gguf").write_text("other weights")
    experiment_path = directory / "experiment.toml"
    router_path = directory / "rules.json"
    commands = {
        "export": lambda: export_router(router_path, "launch", directory / "launch.sh", experiment_path),
        "serve": lambda: serve_experiment(experiment_path, router_path, port=0, lazy=True),
        "verify": lambda: verify_router(
            experiment_path, router=router_path, traces=directory / "traces.csv", out=directory / "out", rate=1
        ),
    }
    with pytest.raises(InputError, match="mode 'q8': its weights"):
        commands[command]()
