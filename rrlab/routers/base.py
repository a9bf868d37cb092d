"""Define the interface that every router implements."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from rrlab.errors import InputError, format_names
from rrlab.features.names import FEATURES, TOKEN_LENGTHS
from rrlab.routers.argument_checks import check_feature_names
from rrlab.routers.certificate import compute_decision_digest, remove_stale_verdict
from rrlab.routers.metadata import LONG_KEYS, RouterMetadata, parse_metadata
from rrlab.storage.atomic import write_json
from rrlab.storage.checksum import add_checksum
from rrlab.storage.readers import PathLike

if TYPE_CHECKING:
    import numpy as np

    from rrlab.features.extraction import Encoder

ROUTER_FORMAT_VERSION = 1
COMPILED_ATTRIBUTES = ("route", "route_request", "_find_rule_index")  # cached functions of the decision logic

# Maps a feature name to an array with one value per request. A DataFrame qualifies.
type FeatureColumns = Mapping[str, Any]


class Router(ABC):
    """Choose an inference mode for a request from its features.

    Attributes:
        about: Every top-level key of the router file that is not part of the decision logic: rrlab's metadata and
            any keys that the user added. `metadata` is the typed view of it.
    """

    about: dict[str, Any]
    _token_encoder: Encoder | None = None

    def __repr__(self) -> str:
        return "\n".join(self.describe_decisions())

    def __getstate__(self) -> dict[str, Any]:
        # Compiled functions cannot be pickled, and a copy must not share the prefix history of `route_request`.
        return {name: value for name, value in vars(self).items() if name not in COMPILED_ATTRIBUTES}

    def describe_decisions(self) -> list[str]:
        """Return lines that say how the router decides, and its quality verdict."""
        return [*self._describe_logic(), *self._describe_verdict()]

    @property
    def metadata(self) -> RouterMetadata:
        """Parse `about`. The result is not cached, because `about` and the decision logic are mutable."""
        return parse_metadata(remove_stale_verdict(self.about, self.to_dict()))

    def set_metadata(self, metadata: RouterMetadata) -> None:
        """Replace `about` by `metadata`, whose verdict then applies only to the present decision logic."""
        self.about = replace(metadata, decision_digest=compute_decision_digest(self.to_dict())).to_dict()

    @property
    @abstractmethod
    def modes(self) -> tuple[str, ...]:
        """Return the names of the router's modes."""

    @property
    def used_modes(self) -> tuple[str, ...]:
        """Return the subset of `modes` that the router can choose."""
        return self.modes

    @property
    @abstractmethod
    def features(self) -> tuple[str, ...]:
        """Return the names of the features that the router reads."""

    def get_labels(self, feature: str) -> set[str]:
        """Return the labels of the categorical `feature` that the router distinguishes."""
        return set()

    @abstractmethod
    def compile_route(self) -> Callable[..., str]:
        """Build the function that `route` caches."""

    @abstractmethod
    def choose_mode_indices(self, columns: FeatureColumns) -> np.ndarray:
        """Return the chosen mode of each request in `columns`, as an index into `modes`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the router file's `kind` and the keys that this kind stores, without `about`."""

    @cached_property
    def route(self) -> Callable[..., str]:
        """Return the mode name for one request: `route(task="chat", prompt_tokens=900)`.

        Any feature may be omitted or None, and one that the router does not read is ignored. A misspelt feature, such
        as `prompt_token`, or a value that cannot be compared raises an InputError.
        """
        return self.compile_route()

    @cached_property
    def route_request(self) -> Callable[..., str]:
        """Return the mode name for the dict of an OpenAI request: `route_request(body, task="chat", concurrency=4)`.

        Lengths and `max_tokens` are computed as the gateway does. Keywords add other features, or override these.
        A prefix is measured against this router's recent requests, so pass every request, in arrival order.
        Token counts need `rrlab.load(..., tokenizer=...)`; without it, they must be given or an InputError is raised.
        """
        from rrlab.features.request_routing import create_request_route

        return create_request_route(
            self.route, self._compile_early_route(), self._compile_chat_route(), self.features, self._get_token_encoder
        )

    def copy_with_tokenizer(self, token_encoder: Encoder) -> Self:
        """Return a compiled shallow copy whose `route_request` counts tokens with `token_encoder`."""
        router = copy.copy(self)
        router._token_encoder = token_encoder
        router.route()
        return router

    def route_batch(self, columns: FeatureColumns) -> np.ndarray:
        """Return an array with the mode name of each request.

        Args:
            columns: One array per feature, or a DataFrame. A missing value is NaN or None.

        Raises:
            InputError: If the arrays differ in length, a numeric feature contains text, or a name is misspelt.
        """
        import numpy as np

        if not hasattr(columns, "keys"):
            raise InputError(f"route_batch: expected a dict of arrays or a DataFrame, got {type(columns).__name__}")
        features = {name: name in columns or None for name in (*FEATURES, *self.features)}
        check_feature_names(map(str, columns), features, set(features))
        return np.array(self.modes, object)[self.choose_mode_indices(columns)]

    def save(self, path: PathLike) -> None:
        """Write the router and `about` to the JSON file `path`, atomically. A trained router gains a checksum."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"save: expected a path, got {type(path).__name__}")
        decision_logic = self.to_dict()
        about = remove_stale_verdict(self.about, decision_logic)
        # The short keys that people read come first, and the long ones last.
        document = {"format": ROUTER_FORMAT_VERSION, "kind": decision_logic["kind"]}
        document |= {key: value for key, value in about.items() if key not in LONG_KEYS}
        document |= decision_logic
        document |= {key: about[key] for key in LONG_KEYS if key in about}
        metadata = parse_metadata(about)
        if metadata.fitted_on and not metadata.is_edited:
            document = add_checksum(document)
        write_json(path, document)

    def _compile_early_route(self) -> Callable[..., str | None] | None:
        """Return the `route_early` of `create_request_route`, or None if every decision reads every feature."""
        return None

    def _compile_chat_route(self) -> Callable[..., str] | None:
        """Return the `route_chat` of `create_request_route`, or None if the router has none."""
        return None

    def _get_token_encoder(self) -> Encoder:
        if self._token_encoder is None:
            names = format_names(name for name in self.features if name in TOKEN_LENGTHS)
            raise InputError(
                f"route_request: the router reads {names}; give each as a keyword, or load the router with the "
                "experiment's tokenizer: rrlab.load(router, tokenizer=NAME)"
            )
        return self._token_encoder

    def _describe_logic(self) -> list[str]:
        return [f"A model chooses among {format_names(self.used_modes)} by {format_names(self.features)}."]

    def _describe_verdict(self) -> list[str]:
        if not self.about:
            return []
        metadata = self.metadata
        if metadata.is_edited:
            return [metadata.describe_edit()]
        if metadata.quality:
            return [f"Quality against {metadata.baseline or 'the baseline'}: {metadata.quality}."]
        return []
