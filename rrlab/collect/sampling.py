"""Whether a request is decoded greedily, given the fields that its mode adds to every request."""

from rrlab.features.extraction import JsonObject

GREEDY_FIELDS = {"temperature": 0}
# The fields that change what is sampled, but not what greedy decoding chooses.
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p")


def is_greedy_request(body: JsonObject, mode_fields: JsonObject) -> bool:
    """Return whether `body` has temperature 0 after `mode_fields` override it."""
    return (body | mode_fields).get("temperature") == 0


def has_same_sampling(mode_fields: JsonObject, baseline_fields: JsonObject) -> bool:
    """Return whether two modes sample alike. If they do not, greedy decoding would hide their difference."""
    return all(mode_fields.get(key) == baseline_fields.get(key) for key in SAMPLING_KEYS)
