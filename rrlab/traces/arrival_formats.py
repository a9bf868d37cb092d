"""Recognise the published traces of LLM traffic, whose headers and units differ from the schema's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.traces.schema import normalize_column_name

MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class ArrivalFormat:
    """Describe one publisher's files.

    Attributes:
        signature: The headers that identify the format, in lower case.
        length_headers: Maps `prompt_tokens` and `output_tokens` to their headers, in lower case.
        timestamp_unit: The unit of a numeric `timestamp`, or None if the format does not determine it.
        block_tokens: The number of prompt tokens that each of a request's `hash_ids` stands for.
        has_empty_failures: Whether a failed request is recorded as one with 0 output tokens.
    """

    signature: frozenset[str]
    length_headers: Mapping[str, str]
    timestamp_unit: str | None = None
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    has_empty_failures: bool = False


_AZURE_HEADERS = {"prompt_tokens": "contexttokens", "output_tokens": "generatedtokens"}
_BURSTGPT_HEADERS = {"prompt_tokens": "request tokens", "output_tokens": "response tokens"}
_MOONCAKE_HEADERS = {"prompt_tokens": "input_length", "output_tokens": "output_length"}

# Each follows the README of its repository: Azure/AzurePublicDataset, HPMLL/BurstGPT,
# alibaba-edu/qwen-bailian-usagetraces-anon and kvcache-ai/Mooncake.
AZURE = ArrivalFormat(frozenset({"contexttokens"}), _AZURE_HEADERS)
BURSTGPT = ArrivalFormat(frozenset(_BURSTGPT_HEADERS.values()), _BURSTGPT_HEADERS, "s", has_empty_failures=True)
BAILIAN = ArrivalFormat(frozenset({"chat_id", "parent_chat_id"}), _MOONCAKE_HEADERS, "s", BAILIAN_BLOCK_TOKENS)
MOONCAKE = ArrivalFormat(frozenset({"hash_ids"}), _MOONCAKE_HEADERS, "ms")
_GENERIC = ArrivalFormat(frozenset(), _MOONCAKE_HEADERS)
# Bailian's blocks without its chat ids: such a file was converted, and its timestamps may have been too.
_DERIVED_FROM_BAILIAN = ArrivalFormat(frozenset(), _MOONCAKE_HEADERS, None, BAILIAN_BLOCK_TOKENS)

# The first match is used. Bailian's headers include Mooncake's.
ARRIVAL_FORMATS = (AZURE, BURSTGPT, BAILIAN, MOONCAKE, _GENERIC)
TIMESTAMP_HEADER = "timestamp"
PUBLISHED_HEADERS = (
    TIMESTAMP_HEADER,
    *_AZURE_HEADERS.values(),
    *_BURSTGPT_HEADERS.values(),
    *_MOONCAKE_HEADERS.values(),
)


def detect_arrival_format(sample: pd.DataFrame) -> ArrivalFormat:
    """Return the format of the table whose first rows are `sample`."""
    headers = _index_headers(sample).keys()
    arrival_format = next(candidate for candidate in ARRIVAL_FORMATS if candidate.signature <= headers)
    if arrival_format is MOONCAKE and _has_bailian_blocks(sample):
        return _DERIVED_FROM_BAILIAN
    return arrival_format


def build_default_mapping(arrival_format: ArrivalFormat, sample: pd.DataFrame) -> dict[str, str]:
    """Return the column mapping that `arrival_format` implies, for the schema's columns that `sample` lacks."""
    headers = _index_headers(sample)
    columns = {name: headers[key] for name, key in arrival_format.length_headers.items() if key in headers}
    timestamp_header = headers.get(TIMESTAMP_HEADER)
    if timestamp_header is not None:
        if holds_dates(sample.rename(columns=normalize_column_name)[[timestamp_header]].iloc[:, 0]):
            columns["arrival_s"] = timestamp_header
        elif arrival_format.timestamp_unit:
            columns["arrival_s"] = f"{timestamp_header}:{arrival_format.timestamp_unit}"
    return {name: header_spec for name, header_spec in columns.items() if name not in headers}


def holds_dates(values: pd.Series) -> bool:
    """Return whether the first of `values` that is not blank starts with an ISO 8601 date."""
    return bool(values.dropna().head(1).astype("str").str.match(r"\s*\d{4}-\d\d-\d\d").any())


def _index_headers(sample: pd.DataFrame) -> dict[str, str]:
    """Map each header of `sample` in lower case to the name that `map_columns` knows it by."""
    return {name.lower(): name for name in map(normalize_column_name, sample.columns)}


def _has_bailian_blocks(sample: pd.DataFrame) -> bool:
    """Return whether the prompts that are longer than one of Bailian's blocks all have a hash for each such block."""
    requests = sample.reindex(columns=["input_length", "hash_ids"]) if sample.columns.is_unique else pd.DataFrame()
    matches = []
    for token_count, block_ids in requests.itertuples(index=False):
        has_blocks = isinstance(token_count, int) and isinstance(block_ids, list | np.ndarray)
        if has_blocks and token_count > BAILIAN_BLOCK_TOKENS:
            matches.append(len(block_ids) == math.ceil(token_count / BAILIAN_BLOCK_TOKENS))
    return bool(matches) and all(matches)
