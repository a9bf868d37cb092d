"""Access control: a bearer key, or without one, loopback clients only."""

import hmac
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from rrlab.config.experiment import Experiment
from rrlab.errors import InputError

API_KEY_VARIABLE = "RRLAB_API_KEY"


@dataclass(frozen=True)
class AuthFailure:
    """The HTTP status and message of a refused request."""

    status_code: int
    message: str


INVALID_KEY = AuthFailure(401, "the API key is missing or wrong")
NOT_LOOPBACK = AuthFailure(403, f"Host and Origin must be loopback when there is no API key; set {API_KEY_VARIABLE}")


class Authenticator:
    """The access check of a gateway whose key is `api_key`."""

    def __init__(self, api_key: str | None) -> None:
        self._expected_header = f"Bearer {api_key}".encode() if api_key else None

    def check_headers(self, headers: Mapping[str, str]) -> AuthFailure | None:
        """Return the reason to refuse a request with `headers`, or None if it is authorized."""
        if self._expected_header:
            header = headers.get("Authorization", "").encode(errors="surrogateescape")
            return None if hmac.compare_digest(header, self._expected_header) else INVALID_KEY
        # Any web page open on this machine can reach loopback, but it cannot forge the Host and Origin headers.
        if _is_loopback_url(headers.get("Host", "localhost")) and _is_loopback_url(headers.get("Origin", "localhost")):
            return None
        return NOT_LOOPBACK


def read_api_key(experiment: Experiment) -> str | None:
    """Return the gateway's key from the environment, or None if it has none.

    Raises:
        InputError: `serve.api_key_env` names a variable that is unset or empty.
    """
    configured_variable = experiment.serve.api_key_env
    api_key = os.environ.get(configured_variable or API_KEY_VARIABLE, "").strip()
    if configured_variable and not api_key:
        raise InputError(
            f"{experiment.path}: serve.api_key_env: the environment variable {configured_variable} is not set"
        )
    return api_key or None


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@lru_cache(64)
def _is_loopback_url(address: str) -> bool:
    """Return whether `address`, which is a URL or `host:port`, names a loopback host."""
    url = address if "//" in address else f"//{address}"
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
