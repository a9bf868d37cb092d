"""Declare the keywords that the Python functions share, and add them to each function's signature and docstring."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Literal, TypedDict, get_args, get_type_hints

import pandas as pd

from rrlab.config.arguments import validate_arguments
from rrlab.routers.io import RouterSource
from rrlab.storage.readers import PathLike
from rrlab.traces.column_mapping import MappingOption
from rrlab.workflows.options import ValidatedOptions

DOCSTRING_WIDTH = 100
_INDENT = "    "


class RunOptions(TypedDict, total=False):
    """The keywords of `rrlab.run`, each with its description. None selects the default of `ValidatedOptions`."""

    traces: Annotated[PathLike | pd.DataFrame | None, "The trace table, as a path or a DataFrame."]
    columns: Annotated[
        MappingOption,
        'The trace table\'s own header and unit for a standard column, as in `{"latency_ms": "e2e:s"}`.',
    ]
    rename_modes: Annotated[
        MappingOption,
        'New names for the trace table\'s modes, as in `{"fp16_baseline": "fp16"}`. Other options use the new names.',
    ]
    rename_tasks: Annotated[MappingOption, "New names for the trace table's tasks."]
    baseline: Annotated[str | None, "The mode that the others are compared with."]
    lossless: Annotated[Sequence[str] | None, "The modes that have the baseline's weights and output distribution."]
    rule: Annotated[
        RouterSource | None,
        "A hand-written rule table, as a path, a dict or a loaded router. It is scored as the policy `rule`.",
    ]
    routers: Annotated[
        Sequence[str] | None,
        'The routers to train: any of "rule-tuned", "tree", "gbm", "mlp" and plug-ins as "module:function". '
        "Default: those four.",
    ]
    features: Annotated[
        Sequence[str] | None, "The columns or plug-ins to route on. Default: every standard feature in the traces."
    ]
    objective: Annotated[Literal["latency", "energy"] | None, "The quantity to minimise."]
    energy_weight: Annotated[float | None, "A mix of both objectives, from 0 (latency) to 1 (energy)."]
    max_p95_ms: Annotated[float | None, "A limit on the 95th percentile of latency."]
    max_ttft_ms: Annotated[float | None, "A limit on the 95th percentile of first-token time."]
    max_tpot_ms: Annotated[float | None, "A limit on the 95th percentile of the time per output token."]
    load: Annotated[
        str | int | None, "The measured load to answer for. Default: the heaviest, with no loss under the lighter ones."
    ]
    rate: Annotated[float | None, "Answer for Poisson arrivals at this many requests a second, in place of `load`."]
    arrivals: Annotated[PathLike | None, "Answer for the arrival times in this file, in place of `load`."]
    arrivals_columns: Annotated[MappingOption, "As `columns`, for the file `arrivals`."]
    gpus: Annotated[int | None, "The number of GPUs that serve the load."]
    memory_mb: Annotated[float | None, "Use only modes that fit in this much memory together."]
    max_drop: Annotated[
        float | None, "The quality limit on scored requests: the points of mean score that may be lost."
    ]
    max_disagreement: Annotated[
        float | None,
        "The quality limit on requests without a score: the share of tokens at which a lossy mode may differ from the "
        "baseline. Default: 0.02, or 0.05 for a mode whose accuracy is certified.",
    ]
    min_similarity: Annotated[
        float | None,
        "The minimum mean similarity on requests without a score. Default: 0.8 for traces without token disagreement, "
        "and otherwise none.",
    ]
    confidence: Annotated[float | None, "The confidence level of the quality test."]
    per_task: Annotated[bool | None, "Apply the quality limits to every task, not only to the mean."]
    allow_unproven: Annotated[
        bool | None, "Export a policy whose observed loss is within the quality limits even if it is not certified."
    ]
    params: Annotated[
        PathLike | Mapping[str, Mapping[str, float]] | None,
        "The learners' hyperparameters, as a dict or the params.json of `tune`.",
    ]
    budget: Annotated[
        str | float | None,
        'The time budget for collecting timings and quality evidence, as in "90m", or in seconds. 0 uses the traces '
        "as they are.",
    ]
    seed: Annotated[int | None, "The seed of every random choice."]


def expand_run_options[**Parameters, Result](
    omit: Collection[str] = (),
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Return a decorator for a public function that takes `**options: Unpack[RunOptions]`.

    It applies `validate_arguments`, and lists each option in the signature and in the docstring's `Args`, unless that
    section already describes it. The options in `omit`, which the function ignores or refuses, are not listed.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        wrapper = validate_arguments(function)
        hints = get_type_hints(RunOptions, include_extras=True)
        descriptions = {name: get_args(hint)[1] for name, hint in hints.items() if name not in omit}
        signature = inspect.signature(wrapper)
        parameters = [
            parameter.replace(default=_get_default(name)) if name in hints else parameter
            for name, parameter in signature.parameters.items()
            if name not in omit
        ]
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapper.__doc__ = _extend_args_section(inspect.getdoc(function) or "", descriptions)
        return wrapper

    return decorate


def _get_default(name: str) -> object:
    default = ValidatedOptions.model_fields[name].default
    return default if isinstance(default, str | int | float) else None


def _extend_args_section(docstring: str, descriptions: Mapping[str, str]) -> str:
    sections = docstring.split("\n\n")
    for index, section in enumerate(sections):
        if section.startswith("Args:"):
            entries = [
                textwrap.fill(f"{name}: {text}", DOCSTRING_WIDTH, initial_indent=_INDENT, subsequent_indent=2 * _INDENT)
                for name, text in descriptions.items()
                if f"\n{_INDENT}{name}: " not in section
            ]
            sections[index] = "\n".join([section, *entries])
    return "\n\n".join(sections)
