"""Define the settings of one serving mode. docs/collecting.md and docs/serving.md describe each key."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rrlab.config.base import Settings

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def _wrap_single_name(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _validate_variable_names(names: list[str]) -> list[str]:
    """Return `names` without duplicates. The error omits an invalid entry, which may be a variable's secret value."""
    for position, name in enumerate(names, 1):
        if not _VARIABLE_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"entry {position} is not a variable name; list names only, such as HF_TOKEN")
    return list(dict.fromkeys(names))


def _validate_url(url: str) -> None:
    """Check the URL of a running server. No error quotes `url`, which may hold a credential."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("`url` must look like http://127.0.0.1:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("`url` takes no credentials or query; name the key's variable in `api_key_env`")


NameList = Annotated[list[str], BeforeValidator(_wrap_single_name)]


class PartialMode(Settings):
    """One layer of a mode's settings: the [shared] table, a grid level or a [modes.NAME] table."""

    url: str | None = None
    engine: str | None = Field(default=None, min_length=1)
    model: str | None = None
    preset: NameList = []
    args: list[str] = []
    claims: NameList = []
    env: dict[str, str] = {}
    required_env: Annotated[NameList, AfterValidator(_validate_variable_names)] = []
    executable: str | None = None
    request: dict[str, Any] = {}
    api_key_env: str | None = None
    gpus: NameList = []
    lossless: bool = False
    # Only the gateway reads the remaining keys.
    fallback: str | None = None
    max_in_flight: int | None = Field(default=None, ge=1)
    prefix_cache: bool | None = None
    switch: Literal["restart", "sleep"] | None = None
    config: str | None = None
    weights_mb: float | None = Field(default=None, gt=0)
    workspace_mb: float = Field(default=1024, ge=0)


class Mode(PartialMode):
    """The merged settings of a mode: either a running server at `url`, or an `engine` that rrlab launches.

    The checks that depend on the particular engine are in `rrlab.workflows.experiment`.
    """

    lossy_parts: list[str] | None = None  # the lossy levels of a grid mode; None for any other mode

    @model_validator(mode="after")
    def _validate_server(self) -> Self:
        if (self.url is None) == (self.engine is None):
            raise ValueError("give either `url` or `engine`")
        if self.url is None:
            return self
        if self.preset:
            raise ValueError("`preset` requires `engine`, but the server at `url` is already running")
        if self.switch == "restart":
            raise ValueError('`switch = "restart"` requires `engine`, but the server at `url` is already running')
        _validate_url(self.url)
        for key in ("args", "env", "required_env", "executable"):
            if getattr(self, key):
                raise ValueError(f"`{key}` requires `engine`, but the server at `url` is already running")
        return self

    @property
    def is_local(self) -> bool:
        """Whether the server runs on this machine."""
        return self.url is None or urlsplit(self.url).hostname in _LOOPBACK_HOSTS
