"""Assign requests to groups, the independent units of every split and test."""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd

from rrlab.traces.schema import PROMPT_COLUMNS


class Grouping(NamedTuple):
    """The groups of a table."""

    groups: np.ndarray  # per request_id code
    repeated_prompt_count: int  # the groups that were merged into another because they share a prompt with it


def assign_groups(table: pd.DataFrame, id_codes: np.ndarray) -> Grouping:
    """Group the requests that share a `group` label or a value of `PROMPT_COLUMNS`, directly or through others.

    Args:
        table: The traces.
        id_codes: The index of each row's request_id among the sorted ids.
    """
    labelled_groups = _assign_labelled_groups(id_codes, table.get("group"))
    groups = labelled_groups
    for column_name in table.columns:
        if str(column_name).lower() in PROMPT_COLUMNS:
            prompts = table[column_name].map(_normalize_prompt, na_action="ignore").astype("str")
            has_prompt = prompts.notna().to_numpy()
            groups = _connect_groups(groups, groups[id_codes[has_prompt]], pd.factorize(prompts[has_prompt])[0])
    return Grouping(groups, int(labelled_groups.max() - groups.max()))


def _assign_labelled_groups(id_codes: np.ndarray, group_labels: pd.Series | None) -> np.ndarray:
    """Return the group index of each request_id code, so that a request is in the same group under every load.

    A request belongs to the lowest group label among its rows. Without a label, it forms a group by itself.
    """
    id_count = id_codes.max() + 1
    group_codes = np.arange(id_count)
    if group_labels is not None:
        label_codes = pd.factorize(group_labels, sort=True)[0]
        labelled_mask = label_codes >= 0
        no_label_code = len(group_labels)
        min_label_codes = np.full(id_count, no_label_code)
        np.minimum.at(min_label_codes, id_codes[labelled_mask], label_codes[labelled_mask])
        group_codes = np.where(min_label_codes < no_label_code, id_count + min_label_codes, group_codes)
    return np.unique(group_codes, return_inverse=True)[1]


def _normalize_prompt(prompt: object) -> str | None:
    """Return a hashable form of a text or a list of messages, or None if it is blank."""
    if isinstance(prompt, np.ndarray):
        prompt = prompt.tolist()
    if isinstance(prompt, list | dict):
        return json.dumps(prompt, sort_keys=True, default=str) if prompt else None
    return str(prompt).strip() or None


def _connect_groups(groups: np.ndarray, row_groups: np.ndarray, row_prompts: np.ndarray) -> np.ndarray:
    """Renumber `groups` by connected component of the graph in which each row joins its group to its prompt."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    group_count = groups.max() + 1
    node_count = group_count + row_prompts.max(initial=0) + 1
    edges = coo_array((np.ones(len(row_groups)), (row_groups, group_count + row_prompts)), (node_count, node_count))
    _, components = connected_components(edges, directed=False)
    return pd.factorize(components[:group_count])[0][groups]
