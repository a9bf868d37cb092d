"""Check the typed view of `Router.about`."""

from dataclasses import replace

import numpy as np
import pytest

from rrlab.routers.metadata import RouterMetadata, parse_metadata, sample_fingerprints

TERMS = {"baseline": "base", "max_drop_pp": 1.5, "min_similarity": 0.8, "confidence": 0.95, "per_task": False}
TRAFFIC = {"requests": 10, "rate": None, "shares": {}}
TRAINED_METADATA = RouterMetadata(quality="certified", **TERMS, fitted_on=(10, 255), traffic=TRAFFIC)


def test_trained_router_stores_keys_in_file_order():
    expected = {
        "quality": "certified",
        "drop_bound_pp": None,
        **TERMS,
        "lossless": [],
        "fitted_on": "a ff",
        "traffic": TRAFFIC,
    }
    assert list(TRAINED_METADATA.to_dict().items()) == list(expected.items())


def test_pool_plan_stores_only_stated_keys():
    about = {"quality": "unmeasured", "baseline": "base", "traffic": TRAFFIC}
    assert RouterMetadata(**about).to_dict() == about


def test_parse_inverts_to_dict():
    metadata = replace(
        TRAINED_METADATA, drop_bound_pp=0.0, similarity_bound=0.9, more_scored_requests=40, lossless=("prefix",)
    )
    assert parse_metadata(metadata.to_dict()) == metadata


def test_value_of_wrong_type_counts_as_unstated():
    about = {"baseline": 1, "confidence": "high", "lossless": "prefix", "fitted_on": "May logs", "traffic": "chat"}
    assert parse_metadata(about) == RouterMetadata()


@pytest.mark.parametrize("changes", [{}, {"max_drop_pp": 2}, {"min_similarity": 0.7}, {"confidence": 0.9}])
def test_certificate_covers_equal_or_weaker_terms(changes):
    assert TRAINED_METADATA.is_certified_for(**TERMS | changes)


@pytest.mark.parametrize(
    "changes",
    [{"baseline": "other"}, {"max_drop_pp": 1}, {"min_similarity": 0.9}, {"confidence": 0.99}, {"per_task": True}],
)
def test_certificate_does_not_cover_stricter_terms(changes):
    assert not TRAINED_METADATA.is_certified_for(**TERMS | changes)


@pytest.mark.parametrize("changes", [{"quality": "unproven"}, {"max_drop_pp": None}])
def test_incomplete_certificate_covers_no_terms(changes):
    assert not replace(TRAINED_METADATA, **changes).is_certified_for(**TERMS)


def test_one_shared_fingerprint_identifies_training_traces():
    fingerprints = np.arange(2**51, 2**51 + 100, dtype=np.uint64)
    metadata = RouterMetadata(fitted_on=sample_fingerprints(fingerprints))
    assert metadata.is_fitted_on(fingerprints[15:])
    assert not metadata.is_fitted_on(fingerprints[16:])
