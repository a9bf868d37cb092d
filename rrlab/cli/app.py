"""The application, which joins the groups of commands."""

from typing import Annotated

from typer import Exit, Option, Typer

import rrlab
from rrlab.cli import capacity, collection, routers, serving, training
from rrlab.cli.help import GroupedCommands

app = Typer(
    cls=GroupedCommands,
    help=(
        f"{rrlab.__doc__}\n\nA mode is one way to serve the model, such as INT8 weights or prefix caching. Traces are "
        "measurements of requests in each mode. A router picks a mode for each request, and a rule table is a router "
        "made of if-then rules."
    ),
    epilog="Start with `rrlab run`, which needs no GPU. `rrlab COMMAND --help` shows a command's options and examples.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
    rich_markup_mode=None,  # Rich markup doubles the time that --help takes.
)
app.add_typer(training.app)
app.add_typer(routers.app)
app.add_typer(collection.app)
app.add_typer(serving.app)
app.add_typer(capacity.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rrlab {rrlab.__version__}")
        raise Exit


@app.callback()
def declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
