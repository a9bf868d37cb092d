"""Read a user's requests: JSON Lines, a log of requests, a table of prompts, or conversations."""

import logging
import re
from collections import Counter

from rrlab.config.base import validate_model
from rrlab.config.plugins import import_function
from rrlab.errors import InputError, format_names
from rrlab.features.extraction import JsonObject
from rrlab.storage.hashing import hash_value
from rrlab.storage.readers import PathLike, get_content_suffix
from rrlab.workloads import conversations, request_logs
from rrlab.workloads.generation_fields import (
    MAX_TOKENS_KEYS,
    PASSED_THROUGH,
    convert_generation_fields,
    parse_structure,
    remove_unset_fields,
)
from rrlab.workloads.records import TEXT_TABLE_SUFFIXES, SourceRecord, read_records
from rrlab.workloads.request_logs import SkipReason
from rrlab.workloads.requests import Request
from rrlab.workloads.scorers import DEFAULT_SCORER

# GSM8K's answers are worked solutions, which no output contains.
_WORKED_ANSWER_PATTERN = re.compile(r"\n#### -?[\d,.]+\s*\Z")
_MAPPABLE_FIELDS = (
    "request_id", "prompt", "question", "messages", "conversations", "system", "answer", "choices", "scorer",
    "max_tokens", "task", "group",
)  # fmt: skip
_KNOWN_COLUMNS = (
    *_MAPPABLE_FIELDS,
    *MAX_TOKENS_KEYS,
    *PASSED_THROUGH,
    *conversations.CONVERSATION_KEYS,
    *conversations.SYSTEM_KEYS,
    *request_logs.NESTING_KEYS,
    "instruction",
    "input",
    "output",
    "history",
)

logger = logging.getLogger(__name__)


class _RecordConverter:
    """Converts the records of the file at `path` to request fields, and counts what it omits."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._has_text_cells = get_content_suffix(path) in TEXT_TABLE_SUFFIXES
        self._skip_counts: Counter[SkipReason] = Counter()
        self._unsent_fields: set[str] = set()
        self._reply_count = 0
        self._multiple_completion_count = 0

    def convert_record(self, record: SourceRecord, location: str) -> list[JsonObject]:
        """Return the fields of each request in `record`: none, one, or one for each user turn of a conversation."""
        fields = request_logs.flatten_logged_request(record.fields)
        skip_reason = request_logs.find_skip_reason(fields)
        if skip_reason:
            self._skip_counts[skip_reason] += 1
            return []
        if request_logs.is_responses_request(fields):
            fields = request_logs.convert_responses_fields(fields)
        fields = self._convert_settings(fields, location)
        id_candidates = (fields[key] for key in ("request_id", "custom_id", "id") if key in fields)
        request_id = next(id_candidates, str(record.number))

        turns = _find_conversation(fields)
        if turns is None:
            requests = self._build_single_request(request_id, fields, location)
        else:
            requests = _build_turn_requests(request_id, conversations.convert_conversation(turns, location), fields)
        if not requests:
            self._skip_counts[SkipReason.NO_USER_TURN] += 1
        return requests

    def describe_skipped_records(self) -> str:
        """Return the number of skipped records for each reason, or "" if there are none."""
        return "; ".join(f"records that {reason.value}: {count:,}" for reason, count in self._skip_counts.items())

    def log_omissions(self) -> None:
        """Warn about each way in which the requests differ from the file."""
        if self._skip_counts:
            logger.warning("%s: skipped %s.", self._path, self.describe_skipped_records())
        if self._unsent_fields:
            logger.warning(
                "%s: the text in %s is not sent. If the model needs it, write it into the prompt.",
                self._path,
                format_names(sorted(self._unsent_fields)),
            )
        if self._reply_count:
            logger.warning(
                "%s: the assistant's final reply is not sent, in %d of the records. To have the model continue it, "
                "give such a record continue_final_message: true and add_generation_prompt: false.",
                self._path,
                self._reply_count,
            )
        if self._multiple_completion_count:
            logger.warning(
                "%s: n is above 1 in %d of the records, and one completion of each is measured.",
                self._path,
                self._multiple_completion_count,
            )

    def _convert_settings(self, fields: JsonObject, location: str) -> JsonObject:
        """Return `fields` with typed generation settings, and with the output limit, if any, in `max_tokens`."""
        fields = remove_unset_fields(fields)
        settings = convert_generation_fields(fields, location, has_text_cells=self._has_text_cells)
        if "tools" in settings:
            settings["tools"] = conversations.convert_tools(settings["tools"])
        if "choices" in fields:
            settings["choices"] = parse_structure(fields["choices"])
        # llama.cpp reads -1 as no limit.
        limits = [fields[key] for key in MAX_TOKENS_KEYS if key in fields and fields[key] not in (-1, "-1")]
        if limits:
            settings["max_tokens"] = limits[0]
        if str(fields.get("n")).isdecimal() and int(fields["n"]) > 1:
            self._multiple_completion_count += 1
        return {key: value for key, value in fields.items() if key != "max_tokens"} | settings

    def _build_single_request(self, request_id: object, fields: JsonObject, location: str) -> list[JsonObject]:
        if "messages" in fields:
            messages = conversations.convert_messages(fields["messages"], location)
        else:
            messages = conversations.build_prompt_messages(fields, location)
            self._unsent_fields.update(conversations.list_unsent_fields(fields, messages))
        prompt_messages = conversations.remove_final_reply(messages, fields)
        if not prompt_messages:
            return []
        if len(prompt_messages) < len(messages):
            self._reply_count += 1
        messages = conversations.add_system_message(prompt_messages, fields)
        return [fields | {"request_id": request_id, "messages": messages}]


def _find_conversation(fields: JsonObject) -> list[object] | None:
    if "messages" in fields:
        return None
    candidates = (parse_structure(fields.get(key)) for key in conversations.CONVERSATION_KEYS)
    return next((turns for turns in candidates if isinstance(turns, list)), None)


def _build_turn_requests(request_id: object, turns: list[JsonObject], fields: JsonObject) -> list[JsonObject]:
    """Return the fields of one request for each user turn, in one group."""
    requests = []
    for turn_number, turn in enumerate(turns, 1):
        if turn["role"] == "user":
            messages = conversations.add_system_message(turns[:turn_number], fields)
            turn_fields = {"request_id": f"{request_id}-{turn_number}", "messages": messages}
            requests.append({"group": request_id} | fields | turn_fields)
    return requests


def read_requests(
    path: PathLike, max_tokens: int | None = None, scorer: str = DEFAULT_SCORER, columns: dict[str, str] | None = None
) -> list[Request]:
    """Read the requests in the file at `path`. docs/workloads.md describes the formats.

    Args:
        path: The workload file.
        max_tokens: The limit for requests that have none.
        scorer: The scorer for requests that have none. Only this one may be a `module:function`.
        columns: The file's column name for each request field that it names differently.

    Raises:
        InputError: If the file has no requests, an invalid one, or a duplicate request ID.
    """
    records = _read_mapped_records(path, columns or {})
    custom_scorer = import_function(scorer) if ":" in scorer else None
    defaults: JsonObject = {"scorer": DEFAULT_SCORER if custom_scorer else scorer}
    if max_tokens:
        defaults["max_tokens"] = max_tokens

    converter = _RecordConverter(path)
    requests = []
    positions_by_request_id: dict[str, str] = {}
    for record in records:
        location = f"{path}, {record.position}"
        for fields in converter.convert_record(record, location):
            if "max_tokens" not in fields and not max_tokens:
                raise InputError(f"{location}: has no max_tokens; add it, or set `workload.max_tokens`")
            if scorer == DEFAULT_SCORER and _WORKED_ANSWER_PATTERN.search(str(fields.get("answer"))):
                fields.setdefault("scorer", "numeric")
            request = validate_model(Request, defaults | fields, location)
            first_position = positions_by_request_id.setdefault(request.request_id, record.position)
            if first_position != record.position:
                raise InputError(f"{location}: request_id {request.request_id!r} is already on {first_position}")
            if custom_scorer and "scorer" not in fields:
                request.set_custom_scorer(custom_scorer)
            requests.append(request)
    if not requests:
        skipped_records = converter.describe_skipped_records()
        raise InputError(f"{path}: holds no requests" + (f", only {skipped_records}" if skipped_records else ""))
    converter.log_omissions()
    return _group_by_opening_messages(requests)


def _read_mapped_records(path: PathLike, columns: dict[str, str]) -> list[SourceRecord]:
    """Read the records of `path`, and copy each column in `columns` to the request field that it maps to."""
    unknown_fields = [field for field in columns if field not in (*_MAPPABLE_FIELDS, *PASSED_THROUGH)]
    if unknown_fields:
        raise InputError(
            f"workload.columns: no field {format_names(unknown_fields)}; choose from {format_names(_MAPPABLE_FIELDS)}, "
            "or a generation setting such as 'temperature'"
        )
    records = read_records(path, (*_KNOWN_COLUMNS, *columns.values()))
    file_columns = dict.fromkeys(name for record in records for name in record.fields)
    missing_columns = [column for column in columns.values() if column not in file_columns]
    if missing_columns:
        raise InputError(
            f"{path}: has no column {format_names(missing_columns)} for `workload.columns`; "
            f"it has {format_names(file_columns)}"
        )
    for record in records:
        mapped_fields = {field: record.fields.get(column) for field, column in columns.items()}
        # A mapped column may have the name of a generation setting, as in `answer = "regex"`.
        for column in PASSED_THROUGH.keys() & columns.values():
            record.fields.pop(column, None)
        record.fields.update(mapped_fields)
    return records


def _hash_opening_messages(request: Request) -> str:
    """Hash the messages up to and including the first user turn."""
    roles = [message["role"] for message in request.messages]
    message_count = roles.index("user") + 1 if "user" in roles else len(roles)
    return hash_value(request.messages[:message_count])


def _group_by_opening_messages(requests: list[Request]) -> list[Request]:
    """Assign a group to each ungrouped request whose opening messages another request has too.

    Repeats of a prompt and turns of a conversation are not independent, even if the file gives them no group.
    """
    opening_hashes = [_hash_opening_messages(request) for request in requests]
    request_counts = Counter(opening_hashes)
    grouped_requests = []
    for request, opening_hash in zip(requests, opening_hashes, strict=True):
        if request_counts[opening_hash] > 1 and not request.group:
            grouped_requests.append(request.model_copy(update={"group": opening_hash}))
        else:
            grouped_requests.append(request)
    return grouped_requests
