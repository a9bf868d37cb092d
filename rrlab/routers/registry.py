"""Map the `kind` of a router file to its parser. To add a kind, write its module and add one entry here."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from rrlab.routers.base import Router

# Takes the file's JSON object and its name for error messages. Raises InputError if the object is invalid.
type RouterParser = Callable[[dict[str, Any], str], Router]

# The parsers are import paths, so that loading a rule table imports neither NumPy nor numba.
ROUTER_KINDS = {
    "rules": "rrlab.routers.rule_table:parse_rule_table",
    "gbm": "rrlab.routers.gbm:parse_gbm_router",
    "mlp": "rrlab.routers.mlp:parse_mlp_router",
}


def get_router_parser(kind: object) -> RouterParser | None:
    """Import and return the parser for `kind`, or return None if `kind` is not in `ROUTER_KINDS`."""
    if not isinstance(kind, str) or kind not in ROUTER_KINDS:
        return None
    return resolve_name(ROUTER_KINDS[kind])
