"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

Experiment = Annotated[Path, Argument(help="An experiment file.")]
OptionalExperiment = Annotated[
    Path | None, Argument(help="An experiment file. Missing measurements are collected first.")
]
Router = Annotated[Path, Argument(help="A router file.")]
Traces = Annotated[Path | None, Option(help="A trace table: CSV, TSV, JSON Lines, Parquet or .xlsx.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column", metavar="NAME=HEADER", help="Your header and unit for a column, as in latency_ms=e2e:s. Repeat it."
    ),
]
RenameModes = Annotated[
    list[str] | None,
    Option("--rename-mode", metavar="OLD=NEW", help="Read the mode OLD in the traces as NEW. Repeat it."),
]
RenameTasks = Annotated[
    list[str] | None,
    Option("--rename-task", metavar="OLD=NEW", help="Read the task OLD in the traces as NEW. Repeat it."),
]
Baseline = Annotated[str | None, Option(metavar="MODE", help="The mode that the others are compared with.")]
Lossless = Annotated[
    list[str] | None,
    Option(metavar="MODE", help="A mode with the baseline's weights and output distribution. Repeat it."),
]
MaxDrop = Annotated[
    float | None,
    Option(help="The quality limit: the accuracy that may be lost, in percentage points.", show_default="1.5"),
]
MaxDisagreement = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="The quality limit on requests without a right answer: the share of greedy tokens at which a lossy mode "
        "may differ from the baseline.",
        show_default="0.02; 0.05 if the mode's accuracy is certified",
    ),
]
MinSimilarity = Annotated[
    float | None,
    Option(
        help="Minimum mean similarity to the baseline's output, on unscored requests.",
        show_default="0.8, only for traces without token disagreement",
    ),
]
Confidence = Annotated[float | None, Option(help="The confidence level of the quality guarantee.", show_default="0.95")]
PerTask = Annotated[bool, Option("--per-task", help="Apply the quality limit to each task separately.")]
AllowUnproven = Annotated[
    bool,
    Option(
        "--allow-unproven", help="Accept quality that is not certified, also from a changed mode or a lossy fallback."
    ),
]
Rule = Annotated[Path | None, Option(help="A hand-written rule table.")]
Routers = Annotated[
    list[str] | None,
    Option(
        "--router", metavar="NAME", help="A router to train: rule-tuned, tree, gbm, mlp or module:function. Repeat it."
    ),
]
Features = Annotated[
    list[str] | None,
    Option("--feature", metavar="NAME", help="A column to route on, or module:function. Repeat it."),
]
Objective = Annotated[str | None, Option(help="What to minimise: latency or energy.", show_default="latency")]
EnergyWeight = Annotated[float | None, Option(help="Mix the objectives: 0 is latency alone, 1 energy alone.")]
MaxP95 = Annotated[float | None, Option("--max-p95-ms", help="A limit on p95 latency.")]
MaxTtft = Annotated[float | None, Option(help="A limit on p95 first-token time.")]
MaxTpot = Annotated[float | None, Option(help="A limit on p95 time per output token.")]
Load = Annotated[
    str | None,
    Option(metavar="NAME", help="The measured load that the deployment is for.", show_default="the heaviest"),
]
Rate = Annotated[float | None, Option(help="Optimise for Poisson arrivals at this many requests a second.")]
Arrivals = Annotated[Path | None, Option(help="Optimise for the arrival times in this file.")]
ArrivalsColumns = Annotated[
    list[str] | None,
    Option(
        "--arrivals-column",
        metavar="NAME=HEADER",
        help="As --column, for the file of arrivals: arrival_s=time:ms. Repeat it.",
    ),
]
Gpus = Annotated[int | None, Option(help="The number of GPUs that serve the load.", show_default="1")]
Params = Annotated[Path | None, Option(help="The trainers' hyperparameters, as tune writes them.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same decisions.", show_default="0")]
Budget = Annotated[
    str | None,
    Option(metavar="DURATION", help="The time budget for collecting measurements: 2h, 90m or 45s. 0 collects nothing."),
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over a Ray cluster: HOST:PORT or auto.")]
OutputDirectory = Annotated[Path, Option(help="The directory for the results.")]
Force = Annotated[
    bool, Option("--force", help="Overwrite files that rrlab did not write, or that were edited. Never an input.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def get_keywords(context: Context, *excluded_names: str) -> dict[str, Any]:
    """Return the command's parameters as keywords of its workflow, which has the same parameter names.

    Omitted options are left out, so that defaults are defined only in the workflow.
    """
    keywords = {}
    for name, value in context.params.items():
        if name not in excluded_names and value not in (None, (), []):
            keywords[name] = value
    return keywords
