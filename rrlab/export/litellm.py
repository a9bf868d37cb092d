"""Export a rule table as a pre-call hook of the LiteLLM proxy, with the proxy's configuration."""

import json
from collections.abc import Mapping
from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.config.secrets import externalize_request_fields, list_secret_values, mask_url_credentials
from rrlab.engines.launch import VARIABLE_REFERENCE_PATTERN, get_served_model_name
from rrlab.errors import InputError
from rrlab.export.base import ExportBundle, ExportFile, assign_ports, format_comment
from rrlab.export.inlining import join_sources, read_inlined_source
from rrlab.export.python import (
    ROUTE_ARGUMENTS,
    TOKEN_ENCODER_MODULES,
    generate_python_source,
    generate_request_routes_source,
)
from rrlab.export.variables import VariableTable
from rrlab.features import extraction, request_routing, responses_api
from rrlab.features.names import TOKEN_LENGTHS, find_unavailable_features
from rrlab.features.tokenizer import find_tokenizer
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.readers import read_text

DEFAULT_MODEL_NAME = "rrlab"
VARIABLE_MARKER = "os.environ/"
INLINED_MODULE_PATHS = (
    Path(extraction.__file__),
    *(Path(str(module.__file__)) for module in TOKEN_ENCODER_MODULES),
    Path(responses_api.__file__),
    Path(request_routing.__file__),
    Path(__file__).with_name("litellm_hook.py"),
)


def export_litellm(table: RuleTable, output_path: Path, experiment: Experiment | None) -> ExportBundle:
    """Generate the hook, the configuration and, if `table` reads token counts, a copy of the tokenizer.

    `output_path` names either the hook or the configuration. The other files have the same stem.
    """
    _check_output_name(output_path)
    _check_features(table, experiment)
    module_name = output_path.stem
    model_name = DEFAULT_MODEL_NAME
    if experiment:
        model_name = experiment.model
        _check_model_name(model_name, f"{experiment.path}: model", "make it a plain name, and set each mode's `model`")
    # The proxy puts deployment names in response headers.
    deployment_names = {mode: extraction.encode_header_value(f"{model_name}@{mode}") for mode in table.modes}

    tokenizer_files = []
    tokenizer_settings = None
    if experiment and set(table.features) & set(TOKEN_LENGTHS):
        tokenizer = find_tokenizer(str(experiment.tokenizer), experiment.directory)
        vocabulary_name = f"{module_name}.tokenizer.json"
        tokenizer_files.append(ExportFile(vocabulary_name, read_text(tokenizer.vocabulary_path)))
        tokenizer_settings = {
            "file": vocabulary_name,
            "template": tokenizer.chat_template,
            "tool_template": tokenizer.tool_template,
            "special": tokenizer.special_tokens,
        }
    constants = {"MODEL": model_name, "DEPLOYMENTS": deployment_names, "TOKENIZER": tokenizer_settings}
    hook_file = ExportFile(f"{module_name}.py", _generate_hook_source(table, constants), is_source=True)

    variables = VariableTable()
    parameters_by_mode = _build_deployment_parameters(table, experiment, variables)
    # The proxy lists, and grants keys for, only names that have a deployment, so `model_name` gets one too.
    parameters_by_name = {model_name: parameters_by_mode[table.default]}
    for mode_name, deployment_name in deployment_names.items():
        parameters_by_name[deployment_name] = parameters_by_mode[mode_name]
    config_name = f"{module_name}.yaml" if output_path.suffix == ".py" else output_path.name
    config_file = ExportFile(config_name, _format_config(parameters_by_name, module_name, variables))
    return ExportBundle([hook_file, config_file, *tokenizer_files], variables.names)


def _check_output_name(output_path: Path) -> None:
    is_importable = output_path.stem.isidentifier() and output_path.stem != "litellm"
    if output_path.suffix not in (".py", ".yaml", ".yml") or not is_importable:
        raise InputError(f"{output_path}: the proxy imports the hook by its name; give one such as rrlab_hook.py")


def _check_features(table: RuleTable, experiment: Experiment | None) -> None:
    if "memory_pressure" in table.features:
        raise InputError("the rule table reads 'memory_pressure', which LiteLLM does not know; use `rrlab serve`")
    unavailable_features = find_unavailable_features(table.features, bool(experiment and experiment.tokenizer))
    if unavailable_features:
        message = f"the rule table {unavailable_features.describe()}"
        if unavailable_features.needs_tokenizer and experiment is None:
            message += "; name it with --experiment"
        raise InputError(message)


def _check_model_name(model_name: str, location: str, remedy: str) -> None:
    """Reject a name that has a credential or a variable, because the export must contain the name literally."""
    masked_name = mask_url_credentials(model_name)
    if masked_name != model_name or VARIABLE_REFERENCE_PATTERN.search(model_name):
        raise InputError(
            f"{location}: {masked_name!r} has a credential or a variable, and cannot be exported; {remedy}"
        )


def _generate_hook_source(table: RuleTable, constants: Mapping[str, object]) -> str:
    """Return a self-contained module: the router, the feature extraction, the hook's class and its instance."""
    sections = [generate_python_source(table), generate_request_routes_source(table)]
    sections.extend(map(read_inlined_source, INLINED_MODULE_PATHS))
    sections.append("\n".join(f"{name} = {value!r}" for name, value in constants.items()))
    sections.append(f"hook = Hook({ROUTE_ARGUMENTS}, {table.features!r}, MODEL, DEPLOYMENTS, TOKENIZER)")
    return join_sources(sections)


def _build_deployment_parameters(
    table: RuleTable, experiment: Experiment | None, variables: VariableTable
) -> dict[str, dict[str, object]]:
    """Return each mode's `litellm_params`, and add the variables that they read to `variables`."""
    parameters_by_mode: dict[str, dict[str, object]] = {}
    for mode_name, port in assign_ports(table, experiment).items():
        parameters_by_mode[mode_name] = {
            "model": f"openai/{mode_name}",
            "api_base": f"http://127.0.0.1:{port}/v1",
            "api_key": "none",
        }
    if experiment is None:
        return parameters_by_mode

    for mode_name, parameters in parameters_by_mode.items():
        mode = experiment.modes[mode_name]
        served_name = get_served_model_name(experiment, mode_name)
        _check_model_name(
            served_name, f"{experiment.path}: mode {mode_name!r}", "add --served-model-name to its `args`"
        )
        parameters["model"] = f"openai/{served_name}"
        if mode.url:
            parameters["api_base"] = mode.url
        if mode.api_key_env:
            variable_name = variables.add_variable(mode.api_key_env, None, f"the API key of mode {mode_name!r}")
            parameters["api_key"] = VARIABLE_MARKER + variable_name
    # These come second, so that the variables that the experiment names keep their names.
    for mode_name, parameters in parameters_by_mode.items():
        if experiment.modes[mode_name].request:
            parameters["extra_body"] = _externalize_request(experiment, mode_name, variables)
    return parameters_by_mode


def _externalize_request(experiment: Experiment, mode_name: str, variables: VariableTable) -> dict[str, object]:
    """Return a mode's request fields, with each secret replaced by a reference that the proxy resolves."""
    request_fields = experiment.modes[mode_name].request
    secret_values = iter(list_secret_values({}, [], request_fields))  # They are listed in the order of replacement.

    def make_reference(preferred_name: str) -> str:
        description = f"the value that it replaces in `request` of mode {mode_name!r}"
        return VARIABLE_MARKER + variables.add_variable(preferred_name, next(secret_values), description)

    public_fields, _ = externalize_request_fields(request_fields, make_reference)
    for field_name, value in public_fields.items():
        if _has_unresolvable_reference(value):
            raise InputError(
                f"{experiment.path}: mode {mode_name!r}: request.{field_name}: has text in a list that may be secret, "
                "and LiteLLM does not read list items from the environment; remove the field, export, and add it to "
                "`extra_body` in the configuration"
            )
    return public_fields


def _has_unresolvable_reference(value: object, is_resolved: bool = True) -> bool:
    """Return whether `value` has a reference that the proxy would send as literal text.

    The proxy resolves the values of mappings, including mappings that are items of a list, and no other list items.
    """
    if isinstance(value, dict):
        return any(_has_unresolvable_reference(item, is_resolved) for item in value.values())
    if isinstance(value, list):
        return any(_has_unresolvable_reference(item, is_resolved and isinstance(item, dict)) for item in value)
    return isinstance(value, str) and value.startswith(VARIABLE_MARKER) and not is_resolved


def _format_config(parameters_by_name: dict[str, dict[str, object]], module_name: str, variables: VariableTable) -> str:
    model_list = [{"model_name": name, "litellm_params": parameters} for name, parameters in parameters_by_name.items()]
    config = {"model_list": model_list, "litellm_settings": {"callbacks": [f"{module_name}.hook"]}}
    lines = [format_comment(line) for line in variables.describe_variables()]
    lines.append(json.dumps(config, indent=2, ensure_ascii=False))  # JSON is valid YAML, and quotes every name.
    return "\n".join(lines) + "\n"
