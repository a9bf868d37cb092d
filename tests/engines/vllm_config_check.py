"""Run in vLLM's environment: parse each list of arguments on standard input, and build its engine configuration."""

import json
import sys

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from scripts.vllm_options import list_options

SPELLING_SETTINGS = ("model_tag", "config")


def parse_settings(parser, args):
    namespace = parser.parse_args(["serve", *args])
    namespace.model = namespace.model_tag or namespace.model
    validate_parsed_serve_args(namespace)
    return namespace


def describe_settings(parser, args):
    """Return the parsed settings, with --spec-method and its siblings merged as `EngineArgs` merges them."""
    settings = vars(parse_settings(parser, args))
    shorthands = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
    for name, key in shorthands.items():
        if value := settings.pop(name):
            settings["speculative_config"] = (settings["speculative_config"] or {}) | {key: value}
    return {name: repr(value) for name, value in settings.items() if name not in SPELLING_SETTINGS}


def find_config_error(parser, args):
    try:
        AsyncEngineArgs.from_cli_args(parse_settings(parser, args)).create_engine_config()
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None


def main():
    # The CPU's model runner refuses all speculation, which would hide the checks that follow. A GPU does not use it.
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    request = json.load(sys.stdin)
    parser = FlexibleArgumentParser()
    serve_parser = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    result = {
        "options": list_options(serve_parser),
        "settings": [describe_settings(parser, args) for args in request["spellings"]],
        "errors": {name: find_config_error(parser, args) for name, args in request["launches"].items()},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
