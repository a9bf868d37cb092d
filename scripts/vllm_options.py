"""Print the arity and spellings of each option of `vllm serve`.

Usage: vllm-python scripts/vllm_options.py > rrlab/engines/vllm_options.txt
"""

import argparse
import contextlib
import sys


def list_options(parser: argparse.ArgumentParser) -> list[str]:
    """Return one line for each option of `parser`. The negated forms of a boolean follow from its name."""
    lines = []
    for action in parser._actions:
        spellings = sorted(action.option_strings, key=lambda spelling: not spelling.startswith("--"))
        arity = "1" if action.nargs is None else str(action.nargs)
        if isinstance(action, argparse.BooleanOptionalAction):
            arity = "bool"
            spellings[1:] = [spelling for spelling in spellings if not spelling.startswith("--")]
        if spellings:
            lines.append(" ".join([arity, *spellings]))
    return lines


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        from vllm.entrypoints.common.cli_args import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        serve_parser = make_arg_parser(FlexibleArgumentParser())
    print(*list_options(serve_parser), sep="\n")
