"""Import AIPerf's profile_export.jsonl, using the inputs.json and the summary in its directory if they exist."""

from collections.abc import Sequence
from pathlib import Path

from rrlab.errors import format_names
from rrlab.features.extraction import JsonObject, get_max_tokens, get_prompt
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues, build_load_columns
from rrlab.storage.hashing import hash_value
from rrlab.storage.readers import MAX_DATA_MB, read_json, strip_compression_suffix
from rrlab.traces.status import STATUS_BY_HTTP_ERROR

PAIRING_HINT = (
    "AIPerf's requests are identified by their prompts in the inputs.json in the same directory, or else by "
    "conversation ids, which may change between runs, or else by their order and lengths; keep each run's directory "
    "intact, and use the same data and --random-seed"
)
MILLISECONDS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1, "s": 1000, "sec": 1000, "seconds": 1000}


class AiperfImporter:
    """Read AIPerf's per-request export. Where two keys are tried for a value, the later one is a pre-release's."""

    tool_name = "AIPerf"
    file_description = "AIPerf's profile_export.jsonl"

    def can_read(self, first_record: JsonObject) -> bool:
        return "metadata" in first_record and "metrics" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        bodies_by_conversation = _read_request_bodies(path.with_name("inputs.json"))
        load_by_phase = _read_phase_loads(path.with_name(f"{strip_compression_suffix(path).stem}_aiperf.json"))
        requests = []
        # The file is in order of completion, which differs between modes.
        measured_records = sorted(
            (record for record in records if not _is_warmup(record["metadata"])), key=_get_start_ns
        )
        for start_index, record in enumerate(measured_records):
            metadata = record["metadata"]
            columns = _extract_measurements(record) | load_by_phase.get(metadata.get("phase_name"), {})
            requests.append(_build_request(columns, metadata, start_index, bodies_by_conversation))

        notes = []
        anonymous_count = sum(not record["metadata"].get("conversation_id") for record in measured_records)
        if anonymous_count:
            notes.append(
                f"{anonymous_count:,} requests have no conversation id, so they are paired by their order, and "
                "repeats of a prompt are not recognised"
            )
        cancelled_count = sum(request.columns["status"] == "cancelled" for request in requests)
        if cancelled_count:
            notes.append(
                f"AIPerf cancelled {cancelled_count:,} requests; they count as the mode's failures unless you delete "
                "their rows"
            )
        return ImportedFile(requests, PAIRING_HINT, notes=notes)


def _read_optional_json(path: Path) -> JsonObject:
    return read_json(path, MAX_DATA_MB) if path.exists() else {}


def _read_request_bodies(inputs_path: Path) -> dict[str, list[JsonObject]]:
    """Map each conversation id to the request body of each of its turns."""
    sessions = _read_optional_json(inputs_path).get("data", ())
    return {session["session_id"]: session["payloads"] for session in sessions}


def _read_phase_loads(summary_path: Path) -> dict[str, TraceValues]:
    phases = _read_optional_json(summary_path).get("input_config", {}).get("phases", ())
    return {
        phase["name"]: build_load_columns(phase.get("concurrency"), phase.get("rate"), phase["type"])
        for phase in phases
    }


def _is_warmup(metadata: JsonObject) -> bool:
    phase = metadata.get("phase_kind") or metadata.get("benchmark_phase") or metadata.get("credit_phase")
    return phase == "warmup"


def _get_start_ns(record: JsonObject) -> int:
    return record["metadata"].get("request_start_ns") or record["metadata"]["timestamp_ns"]


def _extract_measurements(record: JsonObject) -> TraceValues:
    metadata = record["metadata"]
    metrics = record["metrics"]
    error = record.get("error")
    start_ns = _get_start_ns(record)
    if error or metadata.get("was_cancelled"):
        status = STATUS_BY_HTTP_ERROR.get(error.get("code"), "error") if error else "cancelled"
        end_ns = metadata.get("request_end_ns")
        latency_ms = (end_ns - start_ns) / 1e6 if end_ns else None
    else:
        status = "ok"
        latency_ms = _get_duration_ms(metrics, "request_latency")
    return {
        "status": status,
        "arrival_s": start_ns / 1e9,
        "latency_ms": latency_ms,
        "ttft_ms": _get_duration_ms(metrics, "time_to_first_token") or _get_duration_ms(metrics, "ttft"),
        # The server's counts take precedence, because AIPerf's own counts exclude the chat template.
        "prompt_tokens": _get_metric(metrics, "usage_prompt_tokens") or _get_metric(metrics, "input_sequence_length"),
        "output_tokens": (
            _get_metric(metrics, "usage_completion_tokens") or _get_metric(metrics, "output_sequence_length")
        ),
    }


def _get_metric(metrics: JsonObject, name: str) -> float | None:
    return (metrics.get(name) or {}).get("value")


def _get_duration_ms(metrics: JsonObject, name: str) -> float | None:
    """Return the metric `name` in milliseconds, or None if it is absent. Raise a ValueError for an unknown unit."""
    value = _get_metric(metrics, name)
    if value is None:
        return None
    unit = metrics[name]["unit"]
    if unit not in MILLISECONDS_PER_UNIT:
        raise ValueError(f"`{name}` has the unit {unit!r}, expected one of {format_names(MILLISECONDS_PER_UNIT)}")
    return value * MILLISECONDS_PER_UNIT[unit]


def _build_request(
    columns: TraceValues, metadata: JsonObject, start_index: int, bodies_by_conversation: dict[str, list[JsonObject]]
) -> ImportedRequest:
    """Return one request. `start_index` is its rank by start time, which identifies it if nothing else does."""
    turn_index = metadata.get("turn_index") or 0
    conversation_id = metadata.get("conversation_id")
    if not conversation_id:
        # `session_num` numbers the conversations in the order in which they were issued.
        session_number = metadata.get("session_num")
        group = f"request-{start_index}" if session_number is None else f"session-{session_number}"
        return ImportedRequest(columns | {"group": group}, label=f"{group}-{turn_index}")
    bodies = bodies_by_conversation.get(conversation_id)
    if bodies:
        columns = columns | {"max_tokens": get_max_tokens(bodies[turn_index])}
        if len(bodies) == 1:
            return ImportedRequest(columns, get_prompt(bodies[0]))
        # A later turn's prompt also contains the server's replies, which are not stored. So the turn is identified
        # by its index and a hash of the whole conversation.
        conversation_id = hash_value([get_prompt(body) for body in bodies])
    return ImportedRequest(columns | {"group": conversation_id}, label=f"{conversation_id}-{turn_index}")
