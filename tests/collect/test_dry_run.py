import pytest

from rrlab.report.dry_run import format_dry_run
from rrlab.workflows.collect import CollectOptions, preview_collection
from tests.collect.support import write_experiment

pytestmark = pytest.mark.usefixtures("offline_hub")

EXPERIMENT_TOML = 'model = "m"\nbaseline = "a"\n[workload]\ngenerate = 10\n[shared]\nengine = "vllm"\n[modes]\n'


def preview_modes(directory, modes_toml):
    (directory / "e.toml").write_text(EXPERIMENT_TOML + modes_toml)
    return preview_collection(CollectOptions(directory / "e.toml"))


def format_preview(directory, modes_toml):
    return "\n".join(format_dry_run(preview_modes(directory, modes_toml)))


def test_launch_command_is_shell_quoted(tmp_path):
    text = format_preview(tmp_path, 'a = {}\nb = {args = ["--x", "$(echo y)"]}')
    assert "b: vllm serve m --enable-prompt-tokens-details --no-enable-prefix-caching --x '$(echo y)'" in text


def test_api_key_is_masked(tmp_path):
    assert "sk-1" not in format_preview(tmp_path, 'a = {args = ["--api-key", "sk-1"]}')


def test_row_count_is_stated(tmp_path):
    assert "10 requests x 2 modes under load 1: 20 rows" in format_preview(tmp_path, "a = {}\nb = {}")


def test_missing_executable_is_reported_without_error(tmp_path):
    text = format_preview(tmp_path, 'a = {executable = "./absent"}')
    assert text.splitlines()[-1].startswith("Cannot launch here: ")


@pytest.mark.parametrize(
    ("modes_toml", "is_confounded"),
    [
        ('a = {args = ["--enforce-eager"]}\nb = {model = "q"}\nc = {preset = "prefix"}', True),
        ('a = {}\nb = {args = ["--no-enforce-eager"]}\nc = {args = ["--no-enforce-eager", "--x"]}', True),
        ('a = {args = ["--enforce-eager"]}\nb = {preset = "cuda_graphs"}', False),
        ('a = {args = ["--enforce-eager"]}\nb = {claims = "enforce-eager"}', False),
        ('a = {}\nb = {args = ["--enforce-eager"]}', False),
    ],
)
def test_unclaimed_baseline_difference_is_reported(tmp_path, modes_toml, is_confounded):
    has_warning = "differs from every other mode in enforce-eager" in format_preview(tmp_path, modes_toml)
    assert has_warning == is_confounded


def test_sample_size_grows_with_share_of_changed_answers(tmp_path):
    sample_sizes = preview_modes(tmp_path, "a = {}").sample_sizes
    # The test needs about 5 nats of evidence: log(1 / alpha), plus the cost of its mixture over bets.
    assert sample_sizes[0.0] == pytest.approx(5 / 0.015 / 0.7, rel=0.2)
    assert sample_sizes[0.05] == pytest.approx(5 * 2 * 0.05 / 0.015**2 / 0.7, rel=0.3)


def test_requests_beyond_limit_count_as_evidence(tmp_path):
    write_experiment(tmp_path, "http://127.0.0.1:1/v1", 40, limit=8)
    dry_run = preview_collection(CollectOptions(tmp_path / "e.toml"))
    assert (dry_run.request_count, dry_run.pool_request_count, dry_run.scored_group_count) == (8, 32, 10)


def preview_shapes(directory, collect_toml):
    shapes_toml = 'shapes = [{ task = "t", count = 600, prompt = 8, output = 100 }]'
    modes_toml = f'a = {{}}\nb = {{model = "q"}}\n[collect]\ntogether = false\n{collect_toml}'
    (directory / "e.toml").write_text(EXPERIMENT_TOML.replace("generate = 10", shapes_toml) + modes_toml)
    return preview_collection(CollectOptions(directory / "e.toml"))


def test_full_grid_estimate_counts_every_row_and_launch(tmp_path):
    estimate = preview_shapes(tmp_path, "halving = false").expected_time
    assert estimate.timing.engine_s == pytest.approx(2 * 600 * 100 * 0.015, rel=0.01)
    # Four rounds in the order ab ba ab ba, after a check of b.
    assert (estimate.launch_count, estimate.answering.row_count) == (6, 0)


def test_halving_estimate_batches_requests_that_are_not_timed(tmp_path):
    dry_run = preview_shapes(tmp_path, "")
    estimate = dry_run.expected_time
    assert (estimate.timing.row_count, estimate.answering.row_count) == (2 * 256, 2 * 344)
    assert "Assumes that 256 requests settle the ranking" in "\n".join(format_dry_run(dry_run))
