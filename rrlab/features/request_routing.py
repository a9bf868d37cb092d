"""Route a request body on the features that the gateway computes. Exports inline this module: use Python 3.10."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from rrlab.errors import InputError
from rrlab.features.extraction import (
    NO_CHARACTER_LIMIT,
    Encoder,
    JsonObject,
    LengthMeter,
    add_message_characters,
    count_prompt_characters,
    get_max_tokens,
    get_prompt,
)
from rrlab.features.responses_api import convert_responses_request

INVALID_MESSAGES_ERROR = "route_request: body: `messages` must be a list of dicts"


def find_deferred_length(feature_names: Collection[str]) -> str | None:
    """Return the costliest of `feature_names` that need not be measured for every request, if there is one.

    A prefix is measured against all recent requests, which gives the prompt's length in the same unit too.
    """
    for unit in ("tokens", "chars"):
        if f"prompt_{unit}" in feature_names and f"prefix_{unit}" not in feature_names:
            return f"prompt_{unit}"
    return None


def create_request_route(
    route: Callable[..., str],
    route_early: Callable[..., str | None] | None,
    route_chat: Callable[..., str] | None,
    feature_names: Collection[str],
    load_token_encoder: Callable[[], Encoder],
) -> Callable[..., str]:
    """Return a `route_request` function, which computes only the features that its decision needs.

    Args:
        route: The router's decision function.
        route_early: Decides without the result of `find_deferred_length`, or returns None if a rule needs that.
            If it is None itself, every feature is computed for every request.
        route_chat: Takes an iterator over a chat's messages and then CHAT_FEATURES, and decides as `route` does. It
            may be None, and must be if `route` reads token or prefix lengths.
        feature_names: The features that `route` reads.
        load_token_encoder: Called at the first request that lacks a token count. It raises if there is no tokenizer.
    """
    reads_max_tokens = "max_tokens" in feature_names
    route_on_lengths = _create_length_route(route, route_early, feature_names, load_token_encoder)
    route_messages = route_chat or _create_chat_route(route, feature_names)

    def route_request(
        body: JsonObject,
        task: str | None = None,
        *,
        concurrency: float | None = None,
        memory_pressure: float | None = None,
        **features: Any,
    ) -> str:
        """Return the mode for `body`, a request to /v1/chat/completions, /v1/completions or /v1/responses.

        The keywords add what a body does not show, and override what is computed from it.
        """
        if not isinstance(body, dict):
            raise InputError(f"route_request: body: expected a dict, got {type(body).__name__}")
        messages = body.get("messages")
        if messages is None and ("input" in body or "instructions" in body):
            body = convert_responses_request(body)
            messages = body["messages"]
        max_tokens = get_max_tokens(body) if reads_max_tokens else None
        if features or route_messages is None or type(messages) is not list or not messages:
            features.setdefault("max_tokens", max_tokens)
            features.update(task=task, concurrency=concurrency, memory_pressure=memory_pressure)
            return route_on_lengths(body, features)
        try:
            return route_messages(iter(messages), task, max_tokens, concurrency, memory_pressure)
        except AttributeError as error:
            raise InputError(INVALID_MESSAGES_ERROR) from error

    return route_request


def _create_chat_route(route: Callable[..., str], feature_names: Collection[str]) -> Callable[..., str] | None:
    """Return a `route_chat` that measures the whole chat, or None if `route` reads token or prefix lengths."""
    if any(name in feature_names for name in ("prompt_tokens", "prefix_tokens", "prefix_chars")):
        return None
    reads_prompt_chars = "prompt_chars" in feature_names

    def route_chat(
        messages: Iterator[JsonObject], task: object, max_tokens: object, concurrency: object, memory_pressure: object
    ) -> str:
        prompt_chars = add_message_characters(messages, 0, NO_CHARACTER_LIMIT) if reads_prompt_chars else None
        # The arguments are in the order of FEATURES, because keywords would cost more than the decision.
        return route(task, None, max_tokens, None, concurrency, memory_pressure, prompt_chars)

    return route_chat


def _create_length_route(
    route: Callable[..., str],
    route_early: Callable[..., str | None] | None,
    feature_names: Collection[str],
    load_token_encoder: Callable[[], Encoder],
) -> Callable[[JsonObject, JsonObject], str]:
    """Return a function that routes a chat or completion body on the given features, and the lengths that they lack."""
    character_lengths = {"prompt_chars", "prefix_chars"}.intersection(feature_names)
    token_lengths = {"prompt_tokens", "prefix_tokens"}.intersection(feature_names)
    deferred_length = find_deferred_length(feature_names) if route_early else None
    character_meter = LengthMeter()
    token_meter = None

    def measure_characters(prompt: Any, body: JsonObject) -> dict[str, int]:
        if "prefix_chars" in character_lengths:
            return character_meter.measure_prompt(prompt)
        return {"prompt_chars": count_prompt_characters(prompt)}

    def measure_tokens(prompt: Any, body: JsonObject) -> dict[str, int]:
        assert token_meter is not None
        try:
            if "prefix_tokens" in token_lengths:
                return token_meter.measure_prompt(prompt, body)
            return {"prompt_tokens": len(token_meter.encode(prompt, body))}
        except ValueError:  # The chat template fails on this request. The server decides whether it is valid.
            return {}

    measurements = [(character_lengths, measure_characters), (token_lengths, measure_tokens)]
    if deferred_length == "prompt_chars":
        measurements.reverse()  # The deferred length comes last, so that an early decision skips no prefix.

    def route_on_lengths(body: JsonObject, features: JsonObject) -> str:
        nonlocal token_meter
        prompt = get_prompt(body) if character_lengths or token_lengths else None
        if not prompt:
            return route(**features)
        _check_messages(body.get("messages") or [])
        # Before any decision, so that a missing tokenizer is reported whichever rule the request reaches.
        if token_meter is None and not token_lengths <= features.keys():
            token_meter = LengthMeter(load_token_encoder())
        for lengths, measure_lengths in measurements:
            if lengths <= features.keys():
                continue
            if route_early and deferred_length in lengths and (mode := route_early(**features)):
                return mode
            features = {**measure_lengths(prompt, body), **features}
        return route(**features)

    return route_on_lengths


def _check_messages(messages: object) -> None:
    if not isinstance(messages, (list, tuple)):
        raise InputError(INVALID_MESSAGES_ERROR)
    for message in messages:
        if not isinstance(message, dict):
            raise InputError(INVALID_MESSAGES_ERROR)
