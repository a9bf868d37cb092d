"""Compute the `similarity` column of a trace table."""

from rrlab.workloads.answer_text import strip_reasoning
from rrlab.workloads.scorers import score_rouge_l

_PRECISION = 10_000


def compute_similarity(output: str, reference_output: str) -> float | None:
    """Return the ROUGE-L of `output` against the baseline's `reference_output`, rounded to four decimals.

    Reasoning is not compared. Two empty outputs have no similarity, because they could not show harm.
    """
    output = strip_reasoning(output)
    reference_output = strip_reasoning(reference_output)
    if not output.strip() and not reference_output.strip():
        return None
    # Scaling first rounds ties as NumPy and pandas do, which keeps a table rebuilt from its journal identical.
    return round(score_rouge_l(output, reference_output) * _PRECISION) / _PRECISION
