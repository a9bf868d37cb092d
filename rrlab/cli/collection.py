"""The commands that set up an experiment, measure it, and assemble trace tables."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from rrlab.cli import options
from rrlab.cli.help import format_examples
from rrlab.errors import InputError

app = Typer()

OUTPUT_TABLE_HELP = "The trace table to write: .csv, .tsv, .jsonl or .parquet."
OutputTable = Annotated[Path, Option(help=OUTPUT_TABLE_HELP)]


@app.command(epilog=format_examples('rrlab init --command "vllm serve Qwen/Qwen3-8B" --requests log.jsonl'))
def init(
    command: Annotated[str, Option(help="Your `vllm serve`, `llama-server` or `docker run` command, in quotes.")],
    requests: Annotated[Path, Option(help="A log of OpenAI-format requests, or any workload file.")],
    sample: Annotated[int, Option(min=1, help="The number of requests to sample.")] = 1000,
    seed: Annotated[int, Option(help="The seed of the sample.")] = 0,
    out: Annotated[Path, Option(help="The directory for the experiment.")] = Path("experiment"),
    force: options.Force = False,
) -> None:
    """Write an experiment from your server command and requests.

    The experiment has a sample of the requests and a few candidate modes.
    """
    from rrlab.report.console import print_lines
    from rrlab.report.environment import format_required_variables
    from rrlab.workflows.init import create_experiment

    result = create_experiment(command, requests, out, sample, seed, force=force)
    print(result.experiment_path, *format_required_variables(result.required_env), sep="\n")
    print_lines(*(f"Assumed: {assumption}" for assumption in result.assumptions))
    print(f"See what it would do: rrlab collect {result.experiment_path} --dry-run")
    print(f"Measure and report: rrlab run {result.experiment_path}")


@app.command("doctor", epilog=format_examples("rrlab doctor", "rrlab doctor --energy"))
def inspect_system(
    energy: Annotated[bool, Option("--energy", help="Also check the energy meter under load.")] = False,
) -> None:
    """Print which GPUs, engines and energy meters are available."""
    from rrlab.report.doctor import format_system_report
    from rrlab.workflows import doctor

    print(*format_system_report(doctor.inspect_system()), sep="\n")
    if energy:
        check_result = doctor.check_energy_meter()
        print(*check_result.format_lines(), sep="\n")
        if not check_result.passed:
            raise Exit(1)


@app.command(
    epilog=format_examples(
        "rrlab collect experiment/experiment.toml --dry-run",
        "rrlab collect experiment/experiment.toml --out traces.csv --budget 2h",
    )
)
def collect(
    experiment: options.Experiment,
    out: Annotated[Path | None, Option(help=OUTPUT_TABLE_HELP)] = None,
    budget: options.Budget = None,
    top_up: Annotated[
        list[str] | None,
        Option(metavar="MODE", help="Collect only this mode's answers, batched and untimed, to test its quality."),
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Measure one of N shards; `merge` joins them.")] = None,
    ray: options.Ray = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the launch commands and the size of the job.")] = False,
    force: options.Force = False,
) -> None:
    """Measure every request in every mode, and write the traces.

    The same command resumes after any stop.
    """
    from rrlab.report.dry_run import print_dry_run
    from rrlab.report.progress import show_progress
    from rrlab.report.table_summary import format_table_summary
    from rrlab.workflows.collect import CollectOptions, preview_collection, run_collection

    collect_options = CollectOptions(
        experiment=experiment, out=out, budget=budget, top_up=top_up or (), shard=shard, ray=ray, force=force
    )
    if dry_run:
        print_dry_run(preview_collection(collect_options))
        return
    with show_progress():
        summary = run_collection(collect_options)
    print(*format_table_summary(summary), sep="\n")


@app.command(epilog=format_examples("rrlab merge shard1.csv shard2.csv --out traces.csv"))
def merge(
    tables: Annotated[list[Path], Argument(help="Trace tables, such as a collection's shards.")],
    out: OutputTable,
    columns: options.Columns = None,
    rename_modes: options.RenameModes = None,
    rename_tasks: options.RenameTasks = None,
    force: options.Force = False,
) -> None:
    """Join trace tables into one."""
    from rrlab.report.progress import show_progress
    from rrlab.report.table_summary import format_table_summary
    from rrlab.workflows.merge import merge_tables

    with show_progress():
        summary = merge_tables(
            tables, out, columns=columns, rename_modes=rename_modes, rename_tasks=rename_tasks, force=force
        )
    print(*format_table_summary(summary), sep="\n")


@app.command("import", epilog=format_examples("rrlab import fp16=fp16.json int8=int8.json --out traces.csv"))
def import_files(
    files: Annotated[list[str], Argument(metavar="MODE=FILE...", help="Each file, after the mode that it measured.")],
    out: OutputTable,
    baseline: Annotated[str | None, Option(help="Compare the other modes' outputs with this one's.")] = None,
    load: Annotated[str | None, Option(help="One name for the load that all the timings were under.")] = None,
    metric: Annotated[
        list[str] | None, Option(metavar="METRIC[,FILTER]", help="lm-evaluation-harness's score to import. Repeat it.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Convert the output of other benchmark tools to traces.

    It reads AIPerf, GuideLLM, vllm bench serve, SGLang and lm-evaluation-harness.
    """
    from rrlab.collect.table_summary import summarize_table
    from rrlab.report.console import print_lines
    from rrlab.report.table_summary import format_table_summary
    from rrlab.workflows.import_traces import import_traces

    mode_files = [_parse_mode_file(argument) for argument in files]
    result = import_traces(mode_files, out, baseline=baseline, load=load, metrics=metric or (), force=force)
    summary = summarize_table(out, result.table)
    print(*format_table_summary(summary), sep="\n")
    print_lines(*result.notes)


@app.command(epilog=format_examples("rrlab rescore experiment.toml --traces traces.csv --out rescored.csv"))
def rescore(
    experiment: options.Experiment,
    traces: Annotated[Path, Option(help="Collected traces, with their journal in the same directory.")],
    out: OutputTable,
    force: options.Force = False,
) -> None:
    """Score the stored outputs again, without an engine.

    It uses the workload's current answers and scorers.
    """
    from rrlab.report.table_summary import format_table_summary
    from rrlab.workflows.rescore import rescore_table

    summary = rescore_table(experiment, traces, out, force=force)
    print(*format_table_summary(summary), sep="\n")


@app.command(
    "diff",
    epilog=format_examples(
        "rrlab diff experiment.toml --mode int8", "rrlab diff experiment.toml --mode int8 --out pairs.csv --sample 100"
    ),
)
def diff_outputs(
    experiment: Annotated[Path | None, Argument(help="The experiment file, which holds the prompts.")] = None,
    traces: Annotated[
        Path | None,
        Option(help="Collected traces, with their journal in the same directory.", show_default="where run keeps it"),
    ] = None,
    baseline: options.Baseline = None,
    mode: Annotated[str | None, Option(help="The mode to compare.", show_default="all")] = None,
    limit: Annotated[int, Option(min=0, help="The number of pairs to show for each mode.")] = 5,
    full: Annotated[bool, Option("--full", help="Show whole prompts and outputs.")] = False,
    out: Annotated[Path | None, Option(help="Write blind pairs to score, as .csv or .jsonl.")] = None,
    sample: Annotated[
        int | None, Option(min=1, help="With --out, the number of requests to sample.", show_default="all")
    ] = None,
    labels: Annotated[Path | None, Option(help="Read the scored pairs back as accuracy evidence.")] = None,
) -> None:
    """Show where a mode's outputs differ from the baseline's.

    The largest differences come first. With --out, it writes blind pairs for you to score.
    """
    from rrlab.report.diff import format_diffs, format_label_export, format_label_import
    from rrlab.workflows import diff

    if out and labels:
        raise InputError("give either --out, to write pairs, or --labels, to read their scores")
    if sample and not out:
        raise InputError("--sample: applies only with --out; --limit sets the number of pairs shown")
    diff_options = diff.DiffOptions(experiment=experiment, traces=traces, baseline=baseline, mode=mode)
    if out:
        lines = format_label_export(diff.export_pairs(diff_options, out, sample))
    elif labels:
        lines = format_label_import(diff.record_labels(diff_options, labels))
    else:
        width = shutil.get_terminal_size().columns
        lines = format_diffs(diff.diff_outputs(diff_options), max_pairs=limit, width=width, is_full=full)
    print(*lines, sep="\n")


def _parse_mode_file(argument: str) -> tuple[str, Path]:
    mode, _, file_name = argument.partition("=")
    if not mode.strip() or not file_name:
        example_file_name = argument.strip("=") or "FILE"
        raise InputError(f"{argument}: name the mode that it measured, as in fp16={example_file_name}")
    return mode.strip(), Path(file_name).expanduser()
