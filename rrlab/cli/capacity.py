"""The commands that plan capacity."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import rrlab
from rrlab.cli import options
from rrlab.cli.help import format_examples
from rrlab.cli.options import get_keywords

app = Typer()

Arrivals = Annotated[
    Path,
    Argument(
        help="A file with arrival_s, prompt_tokens and output_tokens, or an Azure, Mooncake, Qwen-Bailian or "
        "BurstGPT trace."
    ),
]
Profiles = Annotated[
    list[Path], Option("--profile", metavar="<path>", help="A mode's profile, as calibrate writes it. Repeat it.")
]
Speed = Annotated[float | None, Option(help="Replay the arrivals this many times as fast.", show_default="1")]


@app.command(
    epilog=format_examples("rrlab calibrate log.csv --max-seqs 256 --max-batch-tokens 8192 \\", "  --out fp16.json")
)
def calibrate(
    context: Context,
    log: Annotated[Path, Argument(help="One server's trace table, with lengths, latencies, and arrivals or loads.")],
    max_seqs: Annotated[int, Option(help="The server's --max-num-seqs.")],
    max_batch_tokens: Annotated[int, Option(help="The server's --max-num-batched-tokens.")],
    out: Annotated[Path, Option(help="The profile to write.")],
    kv_tokens: Annotated[int | None, Option(help="The size of its KV cache, which vLLM logs at start-up.")] = None,
    mode: Annotated[str | None, Option(help="The mode to fit, if the log has several.")] = None,
    reload_s: Annotated[float | None, Option(help="The time to load this mode.")] = None,
    gpus: Annotated[int | None, Option(help="The number of GPUs of one replica.", show_default="1")] = None,
    columns: options.Columns = None,
    force: options.Force = False,
) -> None:
    """Fit a mode's profile, for the simulator, to a serving log.

    A profile predicts the time of one engine step.
    """
    from rrlab.report.calibration import print_calibration

    profile = rrlab.calibrate(**get_keywords(context))
    print_calibration(profile, out, has_kv_tokens_option=kv_tokens is not None)


@app.command(epilog=format_examples("rrlab simulate arrivals.csv --profile fp16.json --out simulated.csv"))
def simulate(
    context: Context,
    arrivals: Arrivals,
    profiles: Profiles,
    out: Annotated[Path, Option(help="The trace table to write.")],
    router: Annotated[Path | None, Option(help="The router that chooses among the profiles' modes.")] = None,
    replicas: Annotated[
        list[int] | None,
        Option(metavar="COUNT", help="One count for all profiles, or repeated for each.", show_default="1"),
    ] = None,
    shared: Annotated[bool, Option("--shared", help="The modes are switched on the same replicas.")] = False,
    colocated: Annotated[bool, Option("--colocated", help="The modes' engines time-slice each GPU.")] = False,
    speed: Speed = None,
    columns: options.Columns = None,
    rename_tasks: options.RenameTasks = None,
    force: options.Force = False,
) -> None:
    """Simulate continuous batching for given request arrivals."""
    from rrlab.report.console import print_lines
    from rrlab.report.log_summary import print_log_summary
    from rrlab.serve.log_summary import summarize_log

    table, notes = rrlab.simulate(**get_keywords(context))
    print(f"{out}: {len(table):,} requests.")
    print_lines(*notes)
    print_log_summary(summarize_log(table))


@app.command(
    "pools",
    epilog=format_examples("rrlab pools arrivals.csv --profile fp16.json \\", "  --max-ttft-ms 1000 --max-tbt-ms 100"),
)
def plan_pools(
    context: Context,
    arrivals: Arrivals,
    profiles: Profiles,
    max_ttft_ms: Annotated[float, Option(help="A limit on the time to the first token.")],
    max_tbt_ms: Annotated[float, Option(help="A limit on the time between tokens.")],
    ttft_ms_per_1k: Annotated[float | None, Option(help="Extra first-token time for each 1,000 prompt tokens.")] = None,
    percentile: Annotated[float | None, Option(help="The percentile of the limits.", show_default="99")] = None,
    most_pools: Annotated[int | None, Option(help="The maximum number of pools.", show_default="4")] = None,
    lossless: options.Lossless = None,
    speed: Speed = None,
    columns: options.Columns = None,
    out: options.OutputDirectory = Path("out/pools"),
    force: options.Force = False,
) -> None:
    """Find the fewest GPUs that meet latency limits, by simulation.

    It compares one pool of GPUs with several pools that are split by prompt length.
    """
    from rrlab.report.pools import print_pools_result
    from rrlab.workflows import pools

    print_pools_result(pools.plan_pools(**get_keywords(context)))
    print(f"\nRule table: {out / 'rules.json'}")
    print(f"Report: {out / 'report.html'}")


@app.command("drift", epilog=format_examples("rrlab drift out/rules.json --traces log.jsonl"))
def detect_drift(
    router: options.Router,
    traces: Annotated[Path, Option(help="Recent traffic, such as the gateway's log.")],
    columns: options.Columns = None,
    rename_tasks: options.RenameTasks = None,
) -> None:
    """Check whether traffic differs from a router's training data.

    It also accepts the rule table of `rrlab pools`. Exits 1 if the traffic has drifted.
    """
    from rrlab.report.console import print_lines
    from rrlab.report.progress import show_progress
    from rrlab.workflows import drift

    with show_progress():
        changes = drift.detect_drift(router, traces, columns, rename_tasks)
    if changes:
        print_lines(f"The traffic has drifted: {'; '.join(changes)}.")
        raise Exit(1)
    print("No drift is detected.")
