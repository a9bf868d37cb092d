"""Format the reproduction of the RequestRouter study for the console."""

from rrlab.ablation.reproduction import Reproduction
from rrlab.report.console import print_section, print_table
from rrlab.report.formatting import TextTable, format_number, format_ratio


def print_reproduction(reproduction: Reproduction) -> None:
    """Print the claimed figures beside the reproduced ones, the corrections and the notes."""
    figure_rows = [[row.figure, f"{row.claimed:,g}", format_number(row.reproduced)] for row in reproduction.figures]
    figure_headers = [f"Relative to {reproduction.study_baseline}", "Claimed, on an A100", "Reproduced"]
    print_table(TextTable(figure_headers, figure_rows))
    correction_rows = [
        [row.step, format_ratio(row.rule), format_ratio(row.learned), row.reference] for row in reproduction.corrections
    ]
    correction_headers = ["Each correction is added to those above", "Final rule", "Learned", "Speed-up over"]
    print_table(TextTable(correction_headers, correction_rows))
    print_section("Notes", reproduction.notes)
