"""Teacher-forced comparisons of lossy modes with the baseline's greedy outputs, where the engine offers them."""

import asyncio
from collections import deque
from collections.abc import Collection

from rrlab.collect.distributions import group_lossy_modes
from rrlab.collect.journal import Journal, WritableJournal
from rrlab.collect.journal_entries import ForcedComparisonEntry, GenerationEntry
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.sampling import GREEDY_FIELDS
from rrlab.collect.stored_outputs import OutputIndex
from rrlab.engines.launch import supports_teacher_forcing
from rrlab.engines.server import Server

# Log-probabilities for a whole prompt take memory that the engine has not reserved.
FORCING_CONCURRENCY = 2


def find_unforced_references(
    plan: CollectionPlan, journal: Journal, modes: Collection[str]
) -> dict[str, list[GenerationEntry]]:
    """Return, for those of `modes` that have any, the baseline's outputs that are yet to be forced on them.

    Only unscored requests are forced, because the score decides on the others.
    """
    forceable_modes = {
        mode
        for distribution in group_lossy_modes(plan.experiment)
        for mode in distribution
        if mode in modes and supports_teacher_forcing(plan.experiment, mode)
    }
    if not forceable_modes:
        return {}
    unscored_requests = [request for request in plan.all_requests if request.answer is None]
    unscored_ids = {request.request_id for request in unscored_requests}
    index = OutputIndex(journal, plan.baseline, unscored_requests)
    references_by_mode: dict[str, list[GenerationEntry]] = {}
    for (request_id, mode), pair in index.select_pairs().items():
        is_pending = request_id in unscored_ids and (request_id, mode) not in journal.forced_comparisons
        if is_pending and mode in forceable_modes and index.is_comparable(pair):
            references_by_mode.setdefault(mode, []).append(pair.reference)
    return references_by_mode


async def force_references(
    server: Server, references: list[GenerationEntry], plan: CollectionPlan, journal: WritableJournal
) -> None:
    """Force each of the baseline's outputs `references` on `server`, and append the comparisons to `journal`."""
    requests_by_id = {request.request_id: request for request in plan.all_requests}
    queue = deque(references)

    async def run_concurrent_slot() -> None:
        while queue:
            reference = queue.popleft()
            body = requests_by_id[reference.request_id].build_body() | GREEDY_FIELDS
            token_count = int(reference.output_tokens or 0)
            comparison = await server.compare_forced_output(
                body, reference.output, token_count, reference.finish_reason
            )
            entry = ForcedComparisonEntry(
                request_id=reference.request_id,
                mode=server.mode_name,
                compared_tokens=comparison.compared_tokens if comparison else None,
                disagreeing_tokens=comparison.disagreeing_tokens if comparison else None,
            )
            journal.append_entries(entry)

    await asyncio.gather(*(run_concurrent_slot() for _ in range(FORCING_CONCURRENCY)))
