"""The commands that train routers."""

import gc
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from rrlab.cli import options
from rrlab.cli.help import format_examples
from rrlab.cli.options import get_keywords

GC_THRESHOLD = 100_000  # allocations

app = Typer()


def _raise_gc_threshold() -> None:
    """Collect less often. At the default, the collector rescans the training libraries while they are imported."""
    gc.set_threshold(GC_THRESHOLD)


def _preload_pytorch(router_names: list[str] | None) -> AbstractContextManager[None]:
    """Import PyTorch in a fork server if the MLP is trained. That takes as long as all other imports together."""
    from rrlab.fork_server import run_fork_server

    if router_names and "mlp" not in router_names:
        return nullcontext()
    return run_fork_server("rrlab.learn.models.mlp_training:warm_up_training")


@app.command(
    epilog=format_examples(
        "rrlab run",
        "rrlab run --traces traces.csv --baseline fp16 --max-drop 1",
        "rrlab run experiment/experiment.toml --budget 2h",
    )
)
def run(
    context: Context,
    experiment: options.OptionalExperiment = None,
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
    allow_unproven: options.AllowUnproven = False,
    rule: options.Rule = None,
    routers: options.Routers = None,
    features: options.Features = None,
    objective: options.Objective = None,
    energy_weight: options.EnergyWeight = None,
    max_p95_ms: options.MaxP95 = None,
    max_ttft_ms: options.MaxTtft = None,
    max_tpot_ms: options.MaxTpot = None,
    load: options.Load = None,
    rate: options.Rate = None,
    arrivals: options.Arrivals = None,
    arrivals_columns: options.ArrivalsColumns = None,
    gpus: options.Gpus = None,
    memory_mb: Annotated[float | None, Option(help="Use only modes that fit in this much memory together.")] = None,
    params: options.Params = None,
    budget: options.Budget = None,
    seed: options.Seed = None,
    out: options.OutputDirectory = Path("out"),
    force: options.Force = False,
) -> None:
    """Train routers, compare them, and export a rule table.

    Without an experiment or --traces, it runs the bundled experiment, which needs no GPU.
    """
    _raise_gc_threshold()
    # An experiment may collect first, and an import on another core would disturb its timings.
    with _preload_pytorch(routers) if experiment is None else nullcontext():
        from rrlab.report.progress import show_progress
        from rrlab.report.run_summary import print_run_summary
        from rrlab.workflows.options import parse_options
        from rrlab.workflows.run import execute_run

        run_options = parse_options(get_keywords(context, "out", "force"))
        with show_progress():
            result = execute_run(run_options, out, force)
    print_run_summary(result.summary, result.evaluation)
    print(f"\nRule table: {out / 'rules.json'}")
    print(f"Report: {out / 'report.html'}")


@app.command(
    epilog=format_examples(
        "rrlab tune --traces traces.csv --baseline fp16 --rule rule.json", "rrlab tune --trials 50 --freeze '*.mode'"
    )
)
def tune(
    context: Context,
    experiment: options.OptionalExperiment = None,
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
    allow_unproven: options.AllowUnproven = False,
    rule: options.Rule = None,
    routers: Annotated[
        list[str] | None,
        Option("--router", metavar="NAME", help="Tune a trainer's hyperparameters instead: tree, gbm, mlp or table."),
    ] = None,
    features: options.Features = None,
    objective: options.Objective = None,
    energy_weight: options.EnergyWeight = None,
    max_p95_ms: options.MaxP95 = None,
    max_ttft_ms: options.MaxTtft = None,
    max_tpot_ms: options.MaxTpot = None,
    load: options.Load = None,
    rate: options.Rate = None,
    arrivals: options.Arrivals = None,
    arrivals_columns: options.ArrivalsColumns = None,
    trials: Annotated[
        int | None, Option(help="The total number of trials.", show_default="200 for a rule table, 30 for a trainer")
    ] = None,
    freeze: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Keep a threshold or mode as written: rule1.prompt_tokens.max, rule2 or '*.mode'. Repeat it.",
        ),
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option(
            "--bound",
            metavar="NAME=VALUES",
            help="Restrict a threshold or mode: rule1.prompt_tokens.max=100:500, or default.mode=fp16,int8. Repeat it.",
        ),
    ] = None,
    front: Annotated[bool, Option("--front", help="Also find the latency-energy-quality Pareto front.")] = False,
    seed: options.Seed = None,
    ray: options.Ray = None,
    out: options.OutputDirectory = Path("out/tune"),
    force: options.Force = False,
) -> None:
    """Optimise the thresholds and modes of a rule table.

    The rules keep their structure. The same command resumes a stopped study.
    """
    _raise_gc_threshold()
    from rrlab.report.progress import show_progress
    from rrlab.report.tuning import print_tuning_result
    from rrlab.workflows.options import parse_options
    from rrlab.workflows.tune import execute_tuning

    run_options = parse_options(get_keywords(context, "out", "trials", "freeze", "bounds", "front", "ray", "force"))
    with show_progress():
        result = execute_tuning(
            run_options, out=out, trials=trials, freeze=freeze, bounds=bounds, front=front, ray=ray, force=force
        ).typed_result
    print_tuning_result(result)
    print()
    if result.rule is not None:
        print(f"Rule table: {out / 'tuned.json'}")
    if result.learners:
        print(f"Hyperparameters for --params: {out / 'params.json'}")
    print(f"Report: {out / 'report.html'}")


@app.command(epilog=format_examples("rrlab ablate ablations.toml --out out/ablations"))
def ablate(
    plan: Annotated[Path, Argument(help="A TOML file that names the traces and what to vary.")],
    ray: options.Ray = None,
    out: options.OutputDirectory = Path("out/ablations"),
    force: options.Force = False,
) -> None:
    """Vary one setting at a time, for a paper's tables and figures.

    It writes CSV files, LaTeX tables, PDF figures and a report.
    """
    _raise_gc_threshold()
    from rrlab.report.ablation import print_ablations
    from rrlab.report.progress import show_progress
    from rrlab.workflows.ablate import execute_plan

    with show_progress():
        result = execute_plan(plan, out, ray, force=force)
    print_ablations(result.ablations)
    print(f"\nResults: {out / 'ablations.csv'}")
    print(f"Report: {out / 'report.html'}")


@app.command(
    epilog=format_examples(
        "rrlab reproduce experiments/study.toml --budget 2h",
        "rrlab reproduce --traces traces.csv --rename-mode base=fp16_eager",
    )
)
def reproduce(
    context: Context,
    experiment: Annotated[
        Path | None, Argument(help="An experiment such as experiments/study.toml. Omit it to use --traces alone.")
    ] = None,
    traces: options.Traces = None,
    columns: options.Columns = None,
    rename_modes: options.RenameModes = None,
    rename_tasks: options.RenameTasks = None,
    baseline: Annotated[
        str | None, Option(help="The fair baseline; the study's own is fp16_eager.", show_default="fp16, or fp16_eager")
    ] = None,
    lossless: options.Lossless = None,
    budget: options.Budget = None,
    out: options.OutputDirectory = Path("out/study"),
    force: options.Force = False,
) -> None:
    """Repeat the RequestRouter study, and check its claims.

    RequestRouter is a published hand-written router. Its protocol is followed, then corrected step by step.
    """
    _raise_gc_threshold()
    from rrlab.report.progress import show_progress
    from rrlab.report.study import print_reproduction
    from rrlab.workflows.reproduce import reproduce_study

    with show_progress():
        reproduction = reproduce_study(**get_keywords(context))
    print_reproduction(reproduction)
