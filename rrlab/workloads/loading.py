"""Load and combine the request sources of a workload."""

from rrlab.config.workload import WorkloadConfig
from rrlab.errors import InputError
from rrlab.workloads.benchmarks import load_benchmark
from rrlab.workloads.fixed_length import LENGTH_COLUMNS, generate_from_arrivals, generate_from_shape
from rrlab.workloads.grouping import group_repeated_prompts
from rrlab.workloads.readers import read_requests
from rrlab.workloads.requests import Request
from rrlab.workloads.synthetic import generate_requests


def load_workload(config: WorkloadConfig) -> list[Request]:
    """Load the requests to time: the first `config.limit` of `load_whole_workload`."""
    return load_whole_workload(config)[: config.limit]


def load_whole_workload(config: WorkloadConfig) -> list[Request]:
    """Load the requests of every source in `config`, including those beyond `config.limit`.

    The sources are interleaved evenly, so that a collection that stops early has requests from each.

    Raises:
        InputError: If a source is invalid, or two sources have the same request ID.
    """
    requests = _interleave_sources(_load_sources(config))
    request_ids: set[str] = set()
    for request in requests:
        if request.request_id in request_ids:
            raise InputError(f"workload: two sources have the request_id {request.request_id!r}; make the IDs unique")
        request_ids.add(request.request_id)
    return group_repeated_prompts(requests)


def _load_sources(config: WorkloadConfig) -> list[list[Request]]:
    length_columns = {}
    if config.lengths:
        length_columns = {name: header for name, header in config.columns.items() if name in LENGTH_COLUMNS}
    file_columns = {name: header for name, header in config.columns.items() if name not in length_columns}
    sources = []
    if config.file:
        sources.append(read_requests(config.file, config.max_tokens, config.scorer, file_columns))
    if config.generate:
        sources.append(generate_requests(config.generate, config.seed))
    sources.extend(load_benchmark(benchmark, config.seed) for benchmark in config.benchmarks)
    sources.extend(generate_from_shape(shape, config.seed) for shape in config.shapes)
    if config.lengths:
        sources.append(generate_from_arrivals(config.lengths, config.limit, length_columns))
    return sources


def _interleave_sources(sources: list[list[Request]]) -> list[Request]:
    """Order the requests by their relative position in their source, and then by source."""
    positioned_requests = [(index / len(source), request) for source in sources for index, request in enumerate(source)]
    positioned_requests.sort(key=lambda pair: pair[0])
    return [request for _, request in positioned_requests]
