"""Read routers from files and dicts."""

import json
import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from rrlab.errors import InputError
from rrlab.routers.base import ROUTER_FORMAT_VERSION, Router
from rrlab.routers.certificate import remove_stale_verdict
from rrlab.routers.registry import get_router_parser
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.readers import PathLike, parse_json, read_text

# A router file, the content of one, or a router that is already loaded.
type RouterSource = PathLike | Mapping[str, Any] | Router


def load(path: RouterSource, *, tokenizer: PathLike | None = None) -> Router:
    """Load a router and compile it, so that the first call of `route` is as fast as the rest.

    `load("out/rules.json").route(task="chat", prompt_tokens=900)` returns a mode name.

    Args:
        path: A router file, or its content as a dict, in which a rule table may omit `format` and `kind`. A loaded
            router is returned as it is, or as a copy with `tokenizer`.
        tokenizer: The experiment's `tokenizer`, a directory or a Hugging Face model, with which `route_request` counts
            tokens. Only a router that reads `prompt_tokens` or `prefix_tokens` needs it.

    Returns:
        The router.

    Raises:
        InputError: The file or the tokenizer cannot be read, or the router is invalid.
    """
    router = read_router(path)
    router.route()
    if tokenizer is None:
        return router
    if not isinstance(tokenizer, str | os.PathLike):
        raise InputError(f"tokenizer: expected a directory or a model's name, got {type(tokenizer).__name__}")
    from rrlab.features.tokenizer import load_tokenizer

    return router.copy_with_tokenizer(load_tokenizer(os.fspath(tokenizer), Path()))


def read_router(source: RouterSource, name: str = "router") -> Router:
    """Read a router of any kind, without compiling it. A router that was edited after its test loses its verdict.

    Raises:
        InputError: If `source` cannot be read or is not a valid router. The message starts with its path, or `name`.
    """
    if isinstance(source, Router):
        return source
    if isinstance(source, Mapping):
        return _parse_document(_copy_as_json(source, name), name)
    # validate_arguments is not used, because loading a rule table imports only the standard library.
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name}: expected a path, a dict or a loaded router, got {type(source).__name__}")
    return _parse_document(parse_json(read_text(source), source), str(source))


def get_router_path(source: object) -> PathLike | None:
    """Return `source` if it names a router file, and otherwise None."""
    return source if isinstance(source, str | os.PathLike) else None


def read_rule_table(source: RouterSource, name: str = "rule") -> RuleTable:
    """Read a router that must be a rule table.

    Raises:
        InputError: If `read_router` does, or the router is of another kind.
    """
    router = read_router(source, name)
    if not isinstance(router, RuleTable):
        location = get_router_path(source) or name
        raise InputError(f"{location}: a {router.to_dict()['kind']} router, where a rule table is needed")
    return router


def _copy_as_json(data: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return `data` as it would be read from a file, so that a dict and a file follow the same rules."""
    defaults: dict[str, object] = {"format": ROUTER_FORMAT_VERSION}
    if data.keys() & {"default", "rules"}:
        defaults["kind"] = "rules"
    try:
        return json.loads(json.dumps({**defaults, **data}, default=_convert_to_json_type))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: must hold only JSON values: {error}") from error


def _convert_to_json_type(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return list(value)
    if hasattr(value, "tolist"):  # a numpy scalar or array
        return value.tolist()
    raise TypeError(f"got a value of type {type(value).__name__}")


def _parse_document(data: Any, location: str) -> Router:
    parse_router = get_router_parser(data.get("kind")) if isinstance(data, dict) else None
    if parse_router is None:
        raise InputError(f'{location}: not a router file; a rule table starts {{"format": 1, "kind": "rules", ...}}')
    if data.get("format") != ROUTER_FORMAT_VERSION:
        raise InputError(
            f"{location}: `format` is {data.get('format')!r}, and this rrlab reads format {ROUTER_FORMAT_VERSION}"
        )
    router = parse_router(data, location)
    decision_logic = router.to_dict()
    about = {key: value for key, value in data.items() if key != "format" and key not in decision_logic}
    router.about = remove_stale_verdict(about, decision_logic)
    return router


def read_production_router(source: RouterSource, allow_unproven: bool) -> Router:
    """Read a router that is to serve traffic, and log a warning if it was edited after its quality test.

    Raises:
        InputError: If `read_router` does, or `allow_unproven` is false and the router's quality, before any edit,
            is other than "certified".
    """
    import logging  # `load` does not need it.

    router = read_router(source)
    location = get_router_path(source) or "router"
    metadata = router.metadata
    if metadata.is_edited:
        if metadata.quality_before_edit != "certified" and not allow_unproven:
            raise InputError(f"{location}: {metadata.describe_edit()} Pass --allow-unproven to use it anyway")
        logging.getLogger(__name__).warning("%s: %s", location, metadata.describe_edit())
    # A table that states no quality is hand-written, so its author is responsible for it.
    if metadata.quality is None or metadata.is_certified or allow_unproven:
        return router
    raise InputError(
        f"{location}: its quality is {metadata.quality}, not certified; pass --allow-unproven to use it anyway"
    )
