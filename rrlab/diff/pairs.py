"""Compare each mode's stored outputs with the baseline's, and rank the differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from rrlab.collect.journal import Journal
from rrlab.collect.stored_outputs import OutputPair, StoredOutput, list_output_pairs
from rrlab.features.extraction import get_message_text
from rrlab.storage.hashing import hash_value
from rrlab.workloads.disagreement import count_shared_prefix
from rrlab.workloads.outputs import Output
from rrlab.workloads.requests import Request

CUT_OFF_DEFECT = "cut off"


@dataclass(frozen=True)
class OutputView:
    """One output as it is shown. `text` includes its reasoning, and `defect` a failure or cut-off."""

    text: str
    defect: str | None
    score: float | None


@dataclass(frozen=True)
class PairView:
    """The outputs of the baseline and of one mode for a request, which is None if the workload lacks it."""

    stored: OutputPair
    request: Request | None
    group: str
    baseline: OutputView
    mode: OutputView

    @property
    def request_id(self) -> str:
        return self.stored.request_id

    @property
    def digest(self) -> str:
        """Return a hash that changes if either output does."""
        return hash_value([self.stored.baseline.digest, self.stored.candidate.digest])

    @property
    def prompt(self) -> str | None:
        if self.request is None:
            return None
        messages = self.request.messages
        if len(messages) == 1:
            return get_message_text(messages[0])
        return "\n".join(f"{message['role']}: {get_message_text(message)}" for message in messages)

    @property
    def is_equal(self) -> bool:
        return self.baseline.text == self.mode.text and self.stored.baseline.status == self.stored.candidate.status

    @property
    def score_drop(self) -> float:
        """Return the baseline's score minus the mode's, or 0 if either is unknown."""
        if self.baseline.score is None or self.mode.score is None:
            return 0.0
        return self.baseline.score - self.mode.score

    @property
    def has_new_defect(self) -> bool:
        return self.mode.defect not in (None, self.baseline.defect)

    @cached_property
    def common_prefix_chars(self) -> int:
        return count_shared_prefix(self.baseline.text, self.mode.text)


@dataclass(frozen=True)
class ModeDiff:
    """Every request that both `mode` and `baseline` have an output for, where the baseline's did not fail."""

    mode: str
    baseline: str
    pairs: list[PairView]

    @cached_property
    def differing_pairs(self) -> list[PairView]:
        """Return the unequal pairs, worst first: by lost score, then by a defect, then by the earliest difference."""
        return sorted(
            (pair for pair in self.pairs if not pair.is_equal),
            key=lambda pair: (
                -max(pair.score_drop, 0),
                not pair.has_new_defect,
                pair.common_prefix_chars,
                pair.request_id,
            ),
        )


def compare_stored_outputs(
    journal: Journal, table: pd.DataFrame, baseline: str, requests: Sequence[Request] = ()
) -> dict[str, ModeDiff]:
    """Compare the outputs in `journal` with those of `baseline`, and return the result by mode, sorted by name.

    Args:
        journal: The source of the outputs.
        table: Its trace table, which supplies the scores and groups.
        baseline: The mode that the others are compared with.
        requests: The workload, which supplies the prompts.
    """
    requests_by_id = {request.request_id: request for request in requests}
    scores = _get_first_values(table, "score")
    groups = _get_first_values(table, "group")
    pairs_by_mode: dict[str, list[PairView]] = {}
    for stored in list_output_pairs(journal, baseline, requests):
        if stored.baseline.status != "ok":
            continue
        baseline_key = (stored.request_id, baseline)
        pair = PairView(
            stored=stored,
            request=requests_by_id.get(stored.request_id),
            group=groups.get(baseline_key, stored.request_id),
            baseline=_build_output_view(stored.baseline, scores.get(baseline_key)),
            mode=_build_output_view(stored.candidate, scores.get((stored.request_id, stored.mode))),
        )
        pairs_by_mode.setdefault(stored.mode, []).append(pair)
    return {mode: ModeDiff(mode, baseline, pairs) for mode, pairs in sorted(pairs_by_mode.items())}


def _get_first_values(table: pd.DataFrame, column: str) -> dict[tuple[str, str], Any]:
    """Return the first non-blank value of `column` by (request_id, mode)."""
    if column not in table:
        return {}
    return table.groupby(["request_id", "mode"])[column].first().dropna().to_dict()


def _build_output_view(stored: StoredOutput, score: float | None) -> OutputView:
    defect = None
    if stored.status != "ok":
        defect = f"failed ({stored.status})"
    elif stored.defect:
        defect = str(stored.defect)
    elif stored.output.finish_reason == "length":
        defect = CUT_OFF_DEFECT
    return OutputView(_get_displayed_text(stored.output), defect, score)


def _get_displayed_text(output: Output) -> str:
    return f"<think>{output.reasoning}</think>{output.text}" if output.reasoning else output.text
