"""Read and write the metadata of a router file: its quality certificate and its training provenance.

This module imports only the standard library, because `rrlab.load` needs it.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    import numpy as np

    from rrlab.features.drift import TrafficSketch

TRAFFIC_KEY = "traffic"
SEEN_REQUESTS_KEY = "seen_requests"
SEEN_TIMINGS_KEY = "seen_timings"
LONG_KEYS = (TRAFFIC_KEY, SEEN_REQUESTS_KEY, SEEN_TIMINGS_KEY)
DIGEST_KEY = "decision_digest"
QUALITY_BEFORE_EDIT_KEY = "quality_before_edit"
VERDICT_KEYS = (
    "quality",
    "drop_bound_pp",
    "similarity_bound",
    "disagreement",
    "disagreement_bound",
    "disagreement_limit",
    "deciding_limit",
    "failed_check",
    "more_scored_requests",
    "more_unscored_requests",
)
STORED_FINGERPRINT_COUNT = 16
_FINGERPRINT_PATTERN = re.compile(r"[0-9a-f]{1,13}")  # a fingerprint has 52 bits


@dataclass(frozen=True)
class ModeIdentity:
    """Hold what determines a mode's output distribution. The field names are keys of the router file.

    Attributes:
        engine: None for a mode that has a `url`.
        model: The model's name, without its directory if it is local.
        weights: The fingerprint of local weights.
        settings: A digest of each setting that is not known to be lossless, by the setting's name.
    """

    engine: str | None
    model: str
    weights: str | None
    settings: Mapping[str, str]


@dataclass(frozen=True)
class RouterMetadata:
    """Hold what a router file states about the router. A hand-written rule table usually states nothing.

    Attributes:
        quality: "certified", "unproven", "violated" or "unmeasured". None if the router was never tested,
            or was edited after its test.
        quality_before_edit: The quality of the tested router, if this one is an edited copy of it.
        decision_digest: The digest of the decision logic that was tested; see `Router.set_metadata`.
        drop_bound_pp: The upper confidence bound on the accuracy drop.
        similarity_bound: The lower confidence bound on the similarity to the baseline's outputs.
        disagreement: The token disagreement of the lossy distribution that is worst relative to its limit.
        disagreement_bound: The upper confidence bound on `disagreement`.
        disagreement_limit: The limit of that distribution.
        deciding_limit: The limit that decided `quality`.
        failed_check: The check for degenerate outputs that failed.
        more_scored_requests: The estimated number of additional scored requests that certification needs.
        more_unscored_requests: The same estimate for requests without a score.
        baseline: The mode that quality was compared with.
        max_drop_pp: The accuracy limit of the quality test.
        min_similarity: The similarity limit of the quality test.
        min_similarity_given: Whether `min_similarity` applied even to requests that have token disagreement.
        max_disagreement: The token disagreement limit that the user gave. None means the default limits.
        confidence: The confidence level of the quality test.
        per_task: Whether the limits applied to each task separately.
        lossless: The modes that counted as lossless in the quality test.
        tested_modes: The identity of each tested mode, where it was known.
        fitted_on: A sample of the training traces' fingerprints; see `sample_fingerprints`.
        traffic: The feature distribution of the training traffic. If it was read from a file, check it with
            `rrlab.features.drift.validate_sketch` before use.
    """

    quality: str | None = None
    drop_bound_pp: float | None = None
    similarity_bound: float | None = None
    more_scored_requests: int | None = None
    more_unscored_requests: int | None = None
    baseline: str | None = None
    max_drop_pp: float | None = None
    min_similarity: float | None = None
    confidence: float | None = None
    per_task: bool | None = None
    lossless: tuple[str, ...] = ()
    fitted_on: tuple[int, ...] = ()
    traffic: TrafficSketch | None = None
    disagreement: float | None = None
    disagreement_bound: float | None = None
    disagreement_limit: float | None = None
    deciding_limit: str | None = None
    failed_check: str | None = None
    max_disagreement: float | None = None
    min_similarity_given: bool | None = None
    tested_modes: Mapping[str, ModeIdentity] = field(default_factory=dict)
    decision_digest: str | None = None
    quality_before_edit: str | None = None

    @property
    def is_certified(self) -> bool:
        return self.quality == "certified"

    @property
    def is_edited(self) -> bool:
        """Whether the decision logic changed after the quality test, which makes the router hand-written."""
        return self.quality is None and self.quality_before_edit is not None

    @property
    def has_quality_bound(self) -> bool:
        """Whether any bound is stated. A test of only the baseline and lossless modes states none."""
        return any(bound is not None for bound in (self.drop_bound_pp, self.similarity_bound, self.disagreement_bound))

    def describe_edit(self) -> str:
        """Return the sentence that tells a user that `is_edited` is true."""
        return (
            f"The router was edited after its quality test (verdict: {self.quality_before_edit}), "
            "so it is hand-written and has no certificate."
        )

    def is_certified_for(
        self,
        *,
        baseline: str,
        max_drop_pp: float,
        min_similarity: float,
        confidence: float,
        per_task: bool,
        max_disagreement: float | None = None,
        min_similarity_given: bool = False,
    ) -> bool:
        """Return whether the router is certified against `baseline`, on terms at least as strict as the arguments."""
        if not self.is_certified or self.baseline != baseline:
            return False
        if self.max_drop_pp is None or self.min_similarity is None or self.confidence is None:
            return False
        if per_task and not self.per_task:
            return False
        if self.disagreement_bound is not None and min_similarity_given and not self.min_similarity_given:
            return False
        if not self._meets_disagreement_limit(max_disagreement):
            return False
        return (
            self.max_drop_pp <= max_drop_pp and self.min_similarity >= min_similarity and self.confidence >= confidence
        )

    def _meets_disagreement_limit(self, max_disagreement: float | None) -> bool:
        """Return whether the tested limit is at least as strict as `max_disagreement`, where None is the default."""
        if self.similarity_bound is None and self.disagreement_bound is None:  # No lossy mode serves unscored requests.
            return True
        if max_disagreement is None or self.max_disagreement is None:
            return max_disagreement == self.max_disagreement
        return self.max_disagreement <= max_disagreement

    def is_fitted_on(self, fingerprints: np.ndarray) -> bool:
        """Return whether the training traces share a measurement with the table that has these `fingerprints`."""
        return any(fingerprint in fingerprints for fingerprint in self.fitted_on)

    def to_dict(self) -> dict[str, Any]:
        """Return the value for `Router.about`, with the keys in file order and without the unstated ones."""
        is_trained = bool(self.fitted_on)
        about: dict[str, Any] = {
            "quality": self.quality,
            QUALITY_BEFORE_EDIT_KEY: self.quality_before_edit,
            "drop_bound_pp": self.drop_bound_pp,
            "similarity_bound": self.similarity_bound or None,
            "disagreement": self.disagreement,
            "disagreement_bound": self.disagreement_bound,
            "disagreement_limit": self.disagreement_limit,
            "deciding_limit": self.deciding_limit,
            "failed_check": self.failed_check,
            "more_scored_requests": self.more_scored_requests or None,
            "more_unscored_requests": self.more_unscored_requests or None,
            "baseline": self.baseline,
            "max_drop_pp": self.max_drop_pp,
            "min_similarity": self.min_similarity,
            "min_similarity_given": self.min_similarity_given,
            "max_disagreement": self.max_disagreement,
            "confidence": self.confidence,
            "per_task": self.per_task,
            "lossless": list(self.lossless) if self.lossless or is_trained else None,
            DIGEST_KEY: self.decision_digest,
            "tested_modes": {name: asdict(identity) for name, identity in self.tested_modes.items()} or None,
            "fitted_on": " ".join(f"{fingerprint:x}" for fingerprint in self.fitted_on) or None,
            TRAFFIC_KEY: self.traffic,
        }
        # A trained router always has `drop_bound_pp`; null means that its accuracy has no bound.
        nullable_keys = ("drop_bound_pp",) if is_trained else ()
        return {key: value for key, value in about.items() if value is not None or key in nullable_keys}


def sample_fingerprints(fingerprints: np.ndarray) -> tuple[int, ...]:
    """Return the smallest of the sorted `fingerprints`, which suffice to recognise the same traces later."""
    return tuple(fingerprints[:STORED_FINGERPRINT_COUNT].tolist())


def parse_metadata(about: Mapping[str, object]) -> RouterMetadata:
    """Return the metadata in `about`.

    Users may add keys with any name to a router file, so a value of the wrong type counts as unstated and raises no
    error. The exception is `quality`: any value of it other than "certified" marks the router as uncertified.
    """
    traffic = about.get(TRAFFIC_KEY)
    return RouterMetadata(
        quality=str(about["quality"]) if "quality" in about else None,
        drop_bound_pp=_get_number(about, "drop_bound_pp"),
        similarity_bound=_get_number(about, "similarity_bound"),
        more_scored_requests=_get_integer(about, "more_scored_requests"),
        more_unscored_requests=_get_integer(about, "more_unscored_requests"),
        baseline=_get_string(about, "baseline"),
        max_drop_pp=_get_number(about, "max_drop_pp"),
        min_similarity=_get_number(about, "min_similarity"),
        confidence=_get_number(about, "confidence"),
        per_task=_get_boolean(about, "per_task"),
        lossless=_get_strings(about, "lossless"),
        fitted_on=_parse_fingerprints(_get_string(about, "fitted_on") or ""),
        traffic=cast("TrafficSketch", traffic) if isinstance(traffic, dict) else None,
        disagreement=_get_number(about, "disagreement"),
        disagreement_bound=_get_number(about, "disagreement_bound"),
        disagreement_limit=_get_number(about, "disagreement_limit"),
        deciding_limit=_get_string(about, "deciding_limit"),
        failed_check=_get_string(about, "failed_check"),
        max_disagreement=_get_number(about, "max_disagreement"),
        min_similarity_given=_get_boolean(about, "min_similarity_given"),
        tested_modes=_parse_tested_modes(about.get("tested_modes")),
        decision_digest=_get_string(about, DIGEST_KEY),
        quality_before_edit=_get_string(about, QUALITY_BEFORE_EDIT_KEY),
    )


def _parse_tested_modes(value: object) -> dict[str, ModeIdentity]:
    if not isinstance(value, dict):
        return {}
    identities = {}
    for name, record in value.items():
        match record:
            case {"model": str(model), "settings": dict(settings)}:
                engine = _get_string(record, "engine")
                identities[name] = ModeIdentity(engine, model, _get_string(record, "weights"), settings)
    return identities


def _get_boolean(about: Mapping[str, object], key: str) -> bool | None:
    value = about.get(key)
    return value if isinstance(value, bool) else None


def _get_number(about: Mapping[str, object], key: str) -> float | None:
    value = about.get(key)
    return value if isinstance(value, int | float) else None


def _get_integer(about: Mapping[str, object], key: str) -> int | None:
    value = about.get(key)
    return value if isinstance(value, int) else None


def _get_string(about: Mapping[str, object], key: str) -> str | None:
    value = about.get(key)
    return value if isinstance(value, str) else None


def _get_strings(about: Mapping[str, object], key: str) -> tuple[str, ...]:
    values = about.get(key)
    if not isinstance(values, list | tuple):
        return ()
    return tuple(value for value in values if isinstance(value, str))


def _parse_fingerprints(text: str) -> tuple[int, ...]:
    return tuple(int(word, 16) for word in text.split() if _FINGERPRINT_PATTERN.fullmatch(word))
