"""Bind a router's quality verdict to the decision logic that was tested.

This module imports only the standard library, because `rrlab.load` needs it.
"""

import json
from collections.abc import Mapping
from typing import Any

from rrlab.routers.metadata import DIGEST_KEY, QUALITY_BEFORE_EDIT_KEY, VERDICT_KEYS, RouterMetadata, parse_metadata
from rrlab.storage.hashing import hash_value


def compute_decision_digest(decision_logic: Mapping[str, Any]) -> str:
    """Return the digest of a `Router.to_dict` result. Notes, key order and the spelling of numbers do not affect it."""
    canonical_logic = json.loads(json.dumps(decision_logic), parse_int=float)
    for rule in canonical_logic.get("rules", ()):
        rule.pop("note", None)
    return hash_value(canonical_logic)


def remove_stale_verdict(about: dict[str, Any], decision_logic: Mapping[str, Any]) -> dict[str, Any]:
    """Return `about`, or a copy without its verdict if `decision_logic` was edited after the quality test."""
    metadata = parse_metadata(about)
    if metadata.quality is None or not _is_edited(metadata, decision_logic):
        return about
    remaining_keys = {key: value for key, value in about.items() if key not in (*VERDICT_KEYS, DIGEST_KEY)}
    return {QUALITY_BEFORE_EDIT_KEY: metadata.quality} | remaining_keys


def _is_edited(metadata: RouterMetadata, decision_logic: Mapping[str, Any]) -> bool:
    if metadata.decision_digest is not None:
        return metadata.decision_digest != compute_decision_digest(decision_logic)
    # Without a digest, the only visible edit is a lossy mode in a table whose test covered none.
    if not metadata.is_certified or not metadata.fitted_on or "rules" not in decision_logic:
        return False
    if metadata.has_quality_bound:
        return False
    mode_names = {decision_logic["default"], *(rule["mode"] for rule in decision_logic["rules"])}
    return not mode_names <= {metadata.baseline, *metadata.lossless}
