"""The commands that inspect, score and export a given router."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from rrlab.cli import options
from rrlab.cli.help import format_examples
from rrlab.cli.options import get_keywords

app = Typer()


@app.command(epilog=format_examples("rrlab evaluate out/rules.json --traces traces.csv --baseline fp16"))
def evaluate(
    context: Context,
    router: options.Router,
    traces: options.Traces = None,
    columns: options.Columns = None,
    rename_modes: options.RenameModes = None,
    rename_tasks: options.RenameTasks = None,
    baseline: options.Baseline = None,
    lossless: options.Lossless = None,
    max_drop: options.MaxDrop = None,
    max_disagreement: options.MaxDisagreement = None,
    min_similarity: options.MinSimilarity = None,
    confidence: options.Confidence = None,
    per_task: options.PerTask = False,
    as_json: options.Json = False,
    out: Annotated[Path | None, Option(help="Write the router with this verdict, for export and serve.")] = None,
    force: options.Force = False,
) -> None:
    """Score one router's speed and quality on traces."""
    from rrlab.report.progress import show_progress
    from rrlab.report.router_evaluation import print_router_evaluation
    from rrlab.workflows.evaluate import evaluate_and_save
    from rrlab.workflows.options import parse_options

    run_options = parse_options(get_keywords(context, "router", "as_json", "out", "force"))
    with show_progress():
        evaluation = evaluate_and_save(router, run_options, out, force)
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_router_evaluation(router.name, evaluation)


@app.command(epilog=format_examples("rrlab compare old.json new.json --traces traces.csv --baseline fp16"))
def compare(
    context: Context,
    old: options.Router,
    new: options.Router,
    traces: options.Traces = None,
    columns: options.Columns = None,
    rename_modes: options.RenameModes = None,
    rename_tasks: options.RenameTasks = None,
    baseline: options.Baseline = None,
    lossless: options.Lossless = None,
    max_drop: options.MaxDrop = None,
    max_disagreement: options.MaxDisagreement = None,
    min_similarity: options.MinSimilarity = None,
    confidence: options.Confidence = None,
    per_task: options.PerTask = False,
    as_json: options.Json = False,
) -> None:
    """Show which requests two routers send to different modes.

    It also prints the resulting change in latency, energy and quality.
    """
    from rrlab.report.progress import show_progress
    from rrlab.report.router_evaluation import print_router_comparison
    from rrlab.workflows.compare import compare_routers
    from rrlab.workflows.options import parse_options

    run_options = parse_options(get_keywords(context, "old", "new", "as_json"))
    with show_progress():
        comparison = compare_routers(old, new, run_options)
    if as_json:
        print(json.dumps(comparison.to_dict(), indent=2))
    else:
        print_router_comparison(comparison)


@app.command(epilog=format_examples("rrlab explain out/rules.json task=chat prompt_tokens=900"))
def explain(
    router: options.Router,
    features: Annotated[list[str] | None, Argument(help="The request, as in: task=chat prompt_tokens=900")] = None,
) -> None:
    """Print the rule that matches a request, and its mode."""
    from rrlab.routers.io import read_rule_table

    table = read_rule_table(router)
    if table.metadata.is_edited:
        print(f"{router}: {table.metadata.describe_edit()}", file=sys.stderr)
    explanation = table.explain(**table.parse_features(features or []))
    rule_name = f"rule {explanation['rule']}" if explanation["rule"] else "the default"
    print(f"{explanation['mode']}: {rule_name}, {explanation['because']}")


@app.command(
    epilog=format_examples(
        "rrlab export out/rules.json --to python --out router.py",
        "rrlab export out/rules.json --to launch --out launch.sh \\",
        "  --experiment experiment/experiment.toml",
    )
)
def export(
    router: options.Router,
    to: Annotated[
        str,
        Option(
            help="python: one file that imports nothing. vllm: one `vllm serve` command. "
            "litellm: a hook and a configuration. launch: a script that starts a server for each mode."
        ),
    ],
    out: Annotated[Path, Option(help="The file to write.")],
    experiment: Annotated[Path | None, Option(help="The experiment, for its servers and its tokenizer.")] = None,
    allow_unproven: options.AllowUnproven = False,
    force: options.Force = False,
) -> None:
    """Convert a rule table to Python, LiteLLM or launch commands."""
    from rrlab.report.environment import format_required_variables
    from rrlab.workflows.export import export_router

    result = export_router(router, to, out, experiment, allow_unproven, force)
    print(*result.paths, *format_required_variables(result.required_env), sep="\n")
