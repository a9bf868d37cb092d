"""Detection of a server that ends an output early although the request sets `ignore_eos`."""

import logging

from rrlab.collect.journal import WritableJournal
from rrlab.collect.journal_entries import RowEntry
from rrlab.features.extraction import JsonObject
from rrlab.traces.metadata import EarlyStopRecord
from rrlab.traces.metadata_checks import describe_early_stops

# With one of these fields, a server that obeys `ignore_eos` can still stop early.
_STOPPING_FIELDS = ("stop", "stop_token_ids", "stop_regex", "response_format", "structured_outputs", "grammar", "tools")

logger = logging.getLogger(__name__)


def record_early_stop(journal: WritableJournal, row: RowEntry, body: JsonObject) -> None:
    """Record and log the first `row` of each mode that ignores the `ignore_eos` of its request `body`."""
    if not body.get("ignore_eos") or any(body.get(name) for name in _STOPPING_FIELDS):
        return
    if row.status != "ok" or row.finish_reason != "stop" or (row.output_tokens or 0) >= body["max_tokens"]:
        return
    if any(record.mode == row.mode for record in journal.metadata.early_stops):
        return
    record = EarlyStopRecord(mode=row.mode, output_tokens=row.output_tokens, max_tokens=body["max_tokens"])
    journal.append_entries(record)
    logger.warning("%s", *describe_early_stops([record]))
