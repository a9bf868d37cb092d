"""Export a rule table as one Python file that imports nothing."""

from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.errors import format_names
from rrlab.export.base import ExportBundle, ExportFile, format_comment
from rrlab.export.inlining import join_sources, read_inlined_definitions, read_inlined_source
from rrlab.features import (
    append_only,
    bounded_cache,
    chat_template,
    extraction,
    request_routing,
    responses_api,
    template_sandbox,
    token_cache,
    token_encoder,
    tokenizer,
)
from rrlab.features.names import TOKEN_LENGTHS
from rrlab.routers import argument_checks
from rrlab.routers.codegen import CHAT_ROUTE_NAME
from rrlab.routers.rule_table import EARLY_ROUTE_NAME, RuleTable
from rrlab.storage.readers import read_text

# The first line identifies a file as an export; see rrlab.storage.signatures.
HEADER = '''"""An inference-mode router, exported by rrlab.

`route(task="chat", prompt_tokens=900)` returns a mode's name. Any feature may be left out or None.
"""
'''
CONSTANTS = """NAN = float("nan")  # a missing number fails every comparison
InputError = ValueError"""
REQUEST_ROUTE_COMMENT = (
    '# `route_request(body, task="chat")` takes an OpenAI request, and computes its features as rrlab\'s gateway does.'
)
EARLY_ROUTE_COMMENT = (
    "# `route_early` decides before the prompt is measured. It returns None if a rule needs the length."
)
CHAT_ROUTE_COMMENT = "# `route_chat` reads only as many of a chat's messages as its decision needs."
ROUTE_ARGUMENTS = f"route, {EARLY_ROUTE_NAME}, {CHAT_ROUTE_NAME}"
TOKEN_ENCODER_MODULES = (template_sandbox, append_only, chat_template, bounded_cache, token_cache, token_encoder)
MISSING_TOKENIZER_SOURCE = """def load_token_encoder():
    raise InputError({message!r})"""
TOKENIZER_LOADER_SOURCE = """def load_token_encoder():
    import pathlib
    import runpy

    return runpy.run_path(str(pathlib.Path(__file__).with_name({file_name!r})))["encode_tokens"]"""
TOKENIZER_HEADER = '''"""An inference-mode router, exported by rrlab.

This file counts tokens for `route_request`. It needs jinja2, and tokenizers 1.0 or later.
"""

from pathlib import Path'''
TOKEN_ENCODER_SOURCE = """encode_tokens = make_token_encoder(
    read_vocabulary(Path(__file__).with_name({file_name!r})),
    {files.chat_template!r},
    {files.special_tokens!r},
    {files.tool_template!r},
)"""


def export_python(table: RuleTable, output_path: Path, experiment: Experiment | None) -> ExportBundle:
    """Generate a module with `route` and `route_request`.

    If `table` reads token counts and `experiment` has a tokenizer, two more files hold the tokenizer. The module loads
    them at the first call of `route_request` that needs them.
    """
    token_features = [name for name in table.features if name in TOKEN_LENGTHS]
    tokenizer_files = []
    if token_features and experiment and experiment.tokenizer:
        files = tokenizer.find_tokenizer(experiment.tokenizer, experiment.directory)
        tokenizer_files = _generate_tokenizer_files(files, output_path.stem)
        loader_source = TOKENIZER_LOADER_SOURCE.format(file_name=tokenizer_files[0].name)
    else:
        loader_source = MISSING_TOKENIZER_SOURCE.format(
            message=f"route_request: the rule table reads {format_names(token_features)}; give each as a keyword, or "
            "export it with an --experiment that has a `tokenizer`"
        )
    module_paths = [Path(str(module.__file__)) for module in (extraction, responses_api, request_routing)]
    sections = [
        generate_python_source(table),
        generate_request_routes_source(table),
        REQUEST_ROUTE_COMMENT,
        read_inlined_definitions(module_paths, ["create_request_route"]),
        loader_source if token_features else "load_token_encoder = None",
        f"route_request = create_request_route({ROUTE_ARGUMENTS}, {table.features!r}, load_token_encoder)",
    ]
    return ExportBundle([ExportFile(output_path.name, join_sources(sections), is_source=True), *tokenizer_files])


def generate_python_source(table: RuleTable) -> str:
    """Return a module that lists the rules of `table` in a comment, and implements them as `route(**features)`."""
    lines = [*table.describe_decisions(), "`route` makes the same choices with fewer tests."]
    comments = "\n".join(map(format_comment, lines))
    checks = read_inlined_definitions([Path(argument_checks.__file__)], ["check_feature_names", "create_type_error"])
    return join_sources([f"{HEADER}\n{comments}\n\n{CONSTANTS}\n{table.generate_source()}", checks])


def generate_request_routes_source(table: RuleTable) -> str:
    """Return the definitions of `route_early` and `route_chat`, which follow the result of `generate_python_source`."""
    early_source = table.generate_early_source()
    chat_source = table.generate_chat_source()
    return join_sources(
        [
            f"{EARLY_ROUTE_COMMENT}\n{early_source}" if early_source else f"{EARLY_ROUTE_NAME} = None",
            f"{CHAT_ROUTE_COMMENT}\n{chat_source}" if chat_source else f"{CHAT_ROUTE_NAME} = None",
        ]
    )


def _generate_tokenizer_files(files: tokenizer.TokenizerFiles, stem: str) -> list[ExportFile]:
    """Return the module that defines `encode_tokens`, and its vocabulary."""
    vocabulary_name = f"{stem}.tokenizer.json"
    sections = [
        TOKENIZER_HEADER,
        *(read_inlined_source(Path(str(module.__file__))) for module in (extraction, *TOKEN_ENCODER_MODULES)),
        read_inlined_definitions([Path(tokenizer.__file__)], ["read_vocabulary"]),
        TOKEN_ENCODER_SOURCE.format(file_name=vocabulary_name, files=files),
    ]
    return [
        ExportFile(f"{stem}.tokenizer.py", join_sources(sections), is_source=True),
        ExportFile(vocabulary_name, read_text(files.vocabulary_path)),
    ]
