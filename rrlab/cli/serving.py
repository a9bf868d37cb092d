"""The commands that serve a router and check it on live engines."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from rrlab.cli import options
from rrlab.cli.help import format_examples
from rrlab.cli.options import get_keywords

app = Typer()

RouterOption = Annotated[Path, Option(help="A router file, such as out/rules.json.")]


@app.command(epilog=format_examples("rrlab serve experiment.toml --router out/rules.json --log log.jsonl"))
def serve(
    experiment: options.Experiment,
    router: RouterOption,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8080,
    host: Annotated[str, Option(help="Any host but loopback needs a key in RRLAB_API_KEY.")] = "127.0.0.1",
    log: Annotated[Path | None, Option(help="A .jsonl trace table that gains a row for each request.")] = None,
    lazy: Annotated[bool, Option("--lazy", help="Launch no mode until a request needs it.")] = False,
    fallbacks: Annotated[bool, Option(help="Use the modes' fallbacks.")] = True,
    allow_unproven: options.AllowUnproven = False,
) -> None:
    """Run the gateway: an OpenAI API that routes each request.

    It serves the experiment's modes, and chooses among them with the router.
    """
    from rrlab.workflows.serve import serve_experiment

    serve_experiment(
        experiment,
        router,
        host=host,
        port=port,
        log_path=log,
        allow_unproven=allow_unproven,
        lazy=lazy,
        use_fallbacks=fallbacks,
        on_listening=lambda url: print(f"Serving {router} at {url}", flush=True),
    )


@app.command("summary", epilog=format_examples("rrlab summary log.jsonl"))
def summarize_log(
    log: Annotated[Path, Argument(help="The gateway's log.")],
    columns: options.Columns = None,
    as_json: options.Json = False,
) -> None:
    """Summarise the latencies and failures in the gateway's log.

    Warm, cold and overflow requests are shown separately.
    """
    from rrlab.report.log_summary import print_log_summary
    from rrlab.workflows.summary import summarize_log_file

    summaries = summarize_log_file(log, columns)
    if as_json:
        print(json.dumps([summary.to_dict() for summary in summaries], indent=2))
    else:
        print_log_summary(summaries)


@app.command(epilog=format_examples("rrlab verify experiment.toml --router out/rules.json --rate 2"))
def verify(
    context: Context,
    experiment: options.Experiment,
    router: RouterOption,
    rate: Annotated[float | None, Option(help="Your arrival rate, in requests a second.")] = None,
    concurrency: Annotated[int | None, Option(help="A fixed number of requests in flight, instead of a rate.")] = None,
    traces: options.Traces = None,
    columns: options.Columns = None,
    rename_modes: options.RenameModes = None,
    rename_tasks: options.RenameTasks = None,
    workload: Annotated[Path | None, Option(help="A file of requests that the traces lack.")] = None,
    requests: Annotated[int | None, Option(help="The number of requests to replay.", show_default="200")] = None,
    max_ttft_ms: options.MaxTtft = None,
    max_tpot_ms: Annotated[float | None, Option(help="A limit on p95 time for each token after the first.")] = None,
    allow_unproven: options.AllowUnproven = False,
    out: options.OutputDirectory = Path("out/verify"),
    force: options.Force = False,
) -> None:
    """Measure a router's predicted gain on live engines.

    It replays unseen requests through the gateway, and through the best single mode.
    """
    from rrlab.report.verification import print_verification
    from rrlab.workflows.verify import verify_router

    print_verification(verify_router(**get_keywords(context)))
    print(f"\nReport: {out / 'report.html'}")


@app.command("gate", epilog=format_examples("rrlab gate experiment.toml", "rrlab gate experiment.toml --status"))
def run_gate(
    experiment: options.Experiment,
    status: Annotated[bool, Option("--status", help="Only check whether the last decision is still valid.")] = False,
    out: options.OutputDirectory = Path("out/gate"),
    force: options.Force = False,
) -> None:
    """Test a primary and a fallback mode against service limits.

    It replays the same concurrent requests on both, and records which to use. Exits 1 unless that one passes.
    """
    from rrlab.report.gate import print_decision
    from rrlab.workflows import gate

    gate_status = gate.run_gate(experiment, out=out, measure=not status, force=force)
    print_decision(gate_status)
    print(f"\nWorksheet: {out / gate.WORKSHEET_NAME}")
    if not gate_status.is_passing:
        raise Exit(1)
