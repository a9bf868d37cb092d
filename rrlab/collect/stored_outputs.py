"""The outputs in a journal, and which two of them are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerEntry, AnswerKey, GenerationEntry, RowEntry
from rrlab.collect.sampling import is_greedy_request
from rrlab.storage.hashing import hash_value
from rrlab.traces.schema import OutputDefect
from rrlab.workloads.defects import detect_output_defect
from rrlab.workloads.disagreement import TokenCounts, Tokenize, compare_outputs
from rrlab.workloads.outputs import Output
from rrlab.workloads.requests import Request


@dataclass(frozen=True)
class StoredOutput:
    """One generation in a journal. `digest` is the hash of its reasoning and text, and a failed one has no `defect`."""

    status: str
    output: Output
    defect: OutputDefect | None
    digest: str


@dataclass(frozen=True)
class OutputPair:
    """The outputs of the baseline and of `mode` for one request.

    Attributes:
        counts: The free-running comparison. It is None if either failed, or is not known to be greedy.
    """

    request_id: str
    mode: str
    task: str | None
    baseline: StoredOutput
    candidate: StoredOutput
    counts: TokenCounts | None


@dataclass(frozen=True)
class EntryPair:
    """A generation, and the baseline's generation that it is compared with. Neither is known to be sampled."""

    candidate: GenerationEntry
    reference: GenerationEntry

    @property
    def is_successful(self) -> bool:
        return self.candidate.status == "ok" and self.reference.status == "ok"


def get_output(entry: GenerationEntry) -> Output:
    """Return what `entry` generated."""
    return Output(entry.output, entry.output_tokens, entry.finish_reason, entry.reasoning, entry.tool_calls)


class OutputIndex:
    """Pairs and compares the outputs of `journal`.

    Args:
        journal: The outputs.
        baseline: The mode to compare with.
        requests: The workload. It gives each request's expected format, and its temperature if an entry lacks it.
        tokenize: The model's tokenizer, if there is one.
    """

    def __init__(
        self, journal: Journal, baseline: str, requests: Sequence[Request], tokenize: Tokenize | None = None
    ) -> None:
        self._journal = journal
        self._baseline = baseline
        self._tokenize = tokenize
        self._bodies = {request.request_id: request.build_body() for request in requests}
        self._mode_fields = {name: mode.settings.request for name, mode in journal.metadata.get_modes().items()}

    def is_greedy(self, entry: GenerationEntry) -> bool | None:
        """Return whether `entry` was decoded greedily, or None if neither it nor the workload says."""
        if entry.is_greedy is not None or entry.request_id not in self._bodies:
            return entry.is_greedy
        return is_greedy_request(self._bodies[entry.request_id], self._mode_fields.get(entry.mode, {}))

    def find_pair(self, entry: GenerationEntry) -> EntryPair | None:
        """Return the generations whose comparison belongs in the row of `entry`, or None if there are none.

        A timed row is compared with the baseline's first row under the same load. The answers of the greedy pass
        replace sampled rows.
        """
        if entry.mode == self._baseline and entry.repeat == 0:
            return None
        reference: GenerationEntry | None
        if isinstance(entry, RowEntry):
            reference = self._journal.rows.get(entry.key._replace(mode=self._baseline, repeat=0))
        else:
            reference = self._journal.answers.get(AnswerKey(entry.request_id, self._baseline))
        if reference is None:
            return None
        candidate = self._replace_sampled(entry)
        reference = self._replace_sampled(reference)
        return EntryPair(candidate, reference) if candidate and reference else None

    def select_pairs(self) -> dict[tuple[str, str], EntryPair]:
        """Return one pair for each (request_id, mode) other than the baseline's.

        It is the first successful one, if there is any. Answers precede timed rows, so that timing a request later
        does not replace a pair that has been labelled.
        """
        pairs: dict[tuple[str, str], EntryPair] = {}
        entries: list[GenerationEntry] = [*self._journal.answers.values(), *self._journal.rows.values()]
        for entry in entries:
            key = (entry.request_id, entry.mode)
            if entry.mode == self._baseline or (key in pairs and pairs[key].is_successful):
                continue
            pair = self.find_pair(entry)
            if pair is not None:
                pairs[key] = pair
        return pairs

    def is_comparable(self, pair: EntryPair) -> bool:
        """Return whether both generations of `pair` succeeded and are known to be greedy."""
        return pair.is_successful and all((self.is_greedy(pair.candidate), self.is_greedy(pair.reference)))

    def count_tokens(self, pair: EntryPair) -> TokenCounts | None:
        """Return the free-running comparison of `pair`, or None if it is not comparable."""
        if not self.is_comparable(pair):
            return None
        return compare_outputs(get_output(pair.candidate), get_output(pair.reference), self._tokenize)

    def detect_defect(self, entry: GenerationEntry) -> OutputDefect | None:
        """Return the defect of a successful `entry`, or None."""
        if entry.status != "ok":
            return None
        body = self._bodies.get(entry.request_id, {}) | self._mode_fields.get(entry.mode, {})
        return detect_output_defect(get_output(entry), body)

    def _replace_sampled(self, entry: GenerationEntry) -> GenerationEntry | None:
        if self.is_greedy(entry) is not False:
            return entry
        if isinstance(entry, AnswerEntry):
            return None
        answer = self._journal.answers.get(AnswerKey(entry.request_id, entry.mode, entry.repeat))
        return answer if answer and self.is_greedy(answer) else None


def list_output_pairs(journal: Journal, baseline: str, requests: Sequence[Request] = ()) -> list[OutputPair]:
    """Return one pair of outputs for each request and each mode other than `baseline`, omitting sampled outputs."""
    index = OutputIndex(journal, baseline, requests)

    def describe_entry(entry: GenerationEntry) -> StoredOutput:
        output = get_output(entry)
        return StoredOutput(entry.status, output, index.detect_defect(entry), hash_value(output.generated_text))

    return [
        OutputPair(
            request_id=request_id,
            mode=mode,
            task=pair.candidate.task,
            baseline=describe_entry(pair.reference),
            candidate=describe_entry(pair.candidate),
            counts=index.count_tokens(pair),
        )
        for (request_id, mode), pair in index.select_pairs().items()
    ]
