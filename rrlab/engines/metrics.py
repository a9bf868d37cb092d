"""Read samples from a server's Prometheus page."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def parse_samples(metrics_page: bytes, metric_name: str) -> list[Sample]:
    """Return the samples of `metric_name` on `metrics_page`, or an empty list if they are malformed."""
    # A page has hundreds of histogram lines and is polled several times a second, so only matching lines are parsed.
    prefix = metric_name.encode()
    matching_lines = [line for line in metrics_page.splitlines() if line.startswith(prefix)]
    samples = []
    try:
        for family in text_string_to_metric_families(b"\n".join(matching_lines).decode()):
            samples += [sample for sample in family.samples if sample.name == metric_name]
    except ValueError:
        return []
    return samples
