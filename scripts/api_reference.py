"""Write docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import get_args, get_type_hints

import rrlab
from rrlab.config.arguments import format_annotation
from rrlab.routers.rule_table import RuleTable
from rrlab.workflows.keywords import RunOptions
from rrlab.workflows.result import ResultDict, ResultFrame

PAGE_PATH = Path(__file__).parents[1] / "docs/api.md"
FUNCTIONS_BY_JOB = {
    "Traces": ["collect_traces", "read_traces", "write_traces"],
    "Training and scoring": ["run", "tune", "ablate", "evaluate_router", "compare"],
    "Production": ["load", "export_router"],
    "Capacity": ["calibrate", "simulate", "pools"],
}
ROUTER_MEMBERS = ["route", "route_request", "route_batch", "explain", "modes", "features", "to_dict", "save"]
RESULT_MEMBERS = ["to_frame", "plot", "router", "routers"]
INTRODUCTION = """\
# Python API

<!-- Generated from the docstrings by `make docs`. -->

[examples/study.ipynb](../examples/study.ipynb) runs a whole study on the bundled traces. `help(rrlab.run)` shows what
this page does. Every function raises `rrlab.InputError`, a `ValueError`, for an invalid input, an unknown keyword or an
argument of the wrong type.

| Type | Is |
|---|---|
| `PathLike` | a `str` or a `pathlib.Path` |
| `ExperimentSource` | the path of an [experiment file](collecting.md), or its content as a dict, with paths \
relative to the working directory |
| `RouterSource` | the path of a [router file](routers.md), its content as a dict, or a [router](#routers) |
| `RouteFunction` | a [function](routers.md#any-function) from a request's features to a mode name |
| `MappingOption` | a dict of strings, or a list of `"KEY=VALUE"` |"""
RESULTS_INTRODUCTION = """\
A result is the dict that its command writes as JSON, or for `ablate` the DataFrame, with the members below. It displays
as a summary and a table: as HTML in a notebook, and as text elsewhere. `dict(result)`, a copy and a pickle are plain
data. `plot()` returns a matplotlib figure, which a notebook displays and `savefig` writes."""
ROUTERS_INTRODUCTION = """\
`rrlab.load` and a result's `router` return a router. `about` is a dict with its quality verdict and any other keys of
its file. Only a rule table has `explain`."""


def parse_docstring(function: object) -> tuple[list[str], dict[str, str]]:
    """Return the paragraphs of a docstring, each on one line, and the description of each argument."""
    paragraphs = []
    descriptions = {}
    for section in (inspect.getdoc(function) or "").split("\n\n"):
        if section.startswith("Args:"):
            entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
            descriptions = {name: " ".join(text.split()) for name, text in entries}
        else:
            paragraphs.append(re.sub(r"^(Returns|Raises):", r"**\1:**", " ".join(section.split())))
    return paragraphs, descriptions


def list_shared_descriptions() -> dict[str, str]:
    """Return the description of each option that several functions share."""
    return {name: get_args(hint)[1] for name, hint in get_type_hints(RunOptions, include_extras=True).items()}


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_parameters(parameters: list[inspect.Parameter], descriptions: dict[str, str]) -> str:
    rows = [
        [
            f"`{parameter.name}`",
            f"`{format_annotation(parameter.annotation)}`",
            "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`",
            descriptions[parameter.name],
        ]
        for parameter in parameters
    ]
    return format_table(["Argument", "Type", "Default", "Meaning"], rows)


def format_function(function: Callable[..., object]) -> list[str]:
    """Return the blocks that document a public function. The shared options are named, and described elsewhere."""
    signature = inspect.signature(function)
    paragraphs, descriptions = parse_docstring(function)
    shared_names = [name for name, _ in descriptions.items() & list_shared_descriptions().items()]
    own_parameters = [parameter for name, parameter in signature.parameters.items() if name not in shared_names]
    positional_names = [parameter.name for parameter in own_parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    if len(positional_names) < len(signature.parameters):
        positional_names += ["*", "..."]
    return_type = format_annotation(signature.return_annotation)
    blocks = [
        f"### `rrlab.{function.__name__}`",
        f"`{function.__name__}({', '.join(positional_names)}) -> {return_type}`",
        *(paragraph for paragraph in paragraphs if not paragraph.startswith("**")),
        format_parameters(own_parameters, descriptions),
    ]
    if shared_names:
        names = ", ".join(f"`{name}`" for name in signature.parameters if name in shared_names)
        blocks.append(f"It also takes these [shared options](#shared-options): {names}.")
    return [*blocks, *(paragraph for paragraph in paragraphs if paragraph.startswith("**"))]


def format_members(owner: type, names: list[str]) -> str:
    rows = []
    for name in filter(lambda name: hasattr(owner, name), names):
        member = getattr(owner, name)
        usage = name
        if inspect.isfunction(member):
            _, *parameters = inspect.signature(member, annotation_format=Format.STRING).parameters.values()
            usage += f"({', '.join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)})"
        rows.append([f"`{usage}`", " ".join(parse_docstring(member)[0])])
    return format_table(["Member", "Meaning"], rows)


def generate_page() -> str:
    """Return the content of docs/api.md."""
    blocks = [INTRODUCTION]
    result_types = []
    for job, names in FUNCTIONS_BY_JOB.items():
        blocks.append(f"## {job}")
        for function in (getattr(rrlab, name) for name in names):
            blocks += format_function(function)
            return_type = inspect.signature(function).return_annotation
            if isinstance(return_type, type) and issubclass(return_type, ResultDict | ResultFrame):
                result_types.append(return_type)

    descriptions = list_shared_descriptions()
    parameters = inspect.signature(rrlab.run).parameters
    blocks += ["## Shared options", "All are keywords, and `None` selects the default."]
    blocks.append(format_parameters([parameters[name] for name in descriptions], descriptions))
    blocks += ["## Results", RESULTS_INTRODUCTION]
    for result_type in result_types:
        blocks += [f"### `{result_type.__name__}`", *parse_docstring(result_type)[0]]
        own_names = [name for name in vars(result_type) if not name.startswith("_")]
        blocks.append(format_members(result_type, list(dict.fromkeys([*RESULT_MEMBERS, *own_names]))))
    blocks += ["## Routers", ROUTERS_INTRODUCTION, format_members(RuleTable, ROUTER_MEMBERS)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page())
