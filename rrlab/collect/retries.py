"""Which failed rows and answers a resumed collection measures again."""

import re
from collections.abc import Collection
from http import HTTPStatus

from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerKey, GenerationEntry
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.schedule import Step, iterate_steps

MAX_ATTEMPTS = 3
# A journal stores a response's status code only at the start of the `error` field.
_STATUS_CODE_PATTERN = re.compile(r"HTTP (\d{3})\b")
_TRANSIENT_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def find_steps_to_retry(plan: CollectionPlan, journal: Journal, device: str | None) -> set[Step]:
    """Return the steps whose rows are to be measured again on `device`.

    Under an open-loop load a retry would run on an almost idle server, so the failure remains that load's result.
    """
    dropped_modes = journal.metadata.get_dropped_modes()
    keys = {key for key, row in journal.rows.items() if row.device == device and should_retry(row, journal)}
    if not keys:
        return set()
    return {
        step
        for step in iterate_steps(plan.passes)
        if step.load.is_closed_loop and step.mode not in dropped_modes and plan.get_row_key(step) in keys
    }


def find_answers_to_retry(plan: CollectionPlan, journal: Journal, modes: Collection[str]) -> list[AnswerKey]:
    """Return the answers of `modes` that are to be collected again."""
    request_ids = {request.request_id for request in plan.all_requests}
    return [
        key
        for key, answer in journal.answers.items()
        if key.mode in modes and key.request_id in request_ids and should_retry(answer, journal)
    ]


def should_retry(entry: GenerationEntry, journal: Journal) -> bool:
    """Return whether `entry` is a transient failure that has had fewer than MAX_ATTEMPTS attempts."""
    if entry.status == "ok" or journal.failure_counts[entry.key] >= MAX_ATTEMPTS:
        return False
    if entry.status == "rejected":
        return True
    # A request that has repeatedly stopped its server would stop every resumption too.
    if entry.key in journal.server_failure_keys or entry.finish_reason == "content_filter":
        return False
    match = _STATUS_CODE_PATTERN.match(entry.error or "")
    if match is None:
        return True
    status_code = int(match[1])
    return status_code >= HTTPStatus.INTERNAL_SERVER_ERROR or status_code in _TRANSIENT_CLIENT_ERRORS
