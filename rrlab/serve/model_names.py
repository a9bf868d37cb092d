"""Resolve what overrides the router: a `model` that names a mode or a LoRA adapter, and `previous_response_id`."""

import asyncio
import json
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from rrlab.config.engine_args import get_flag, parse_flag_groups
from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.engines.client import Endpoint
from rrlab.engines.launch import expand_variables
from rrlab.engines.server import STATUS_TIMEOUT
from rrlab.features.extraction import JsonObject
from rrlab.serve.affinity import MAX_CONVERSATIONS
from rrlab.serve.worker_pool import WorkerPool

ADAPTER_POLL_INTERVAL_S = 5
MAX_SEEN_NAMES = 1024


@dataclass(frozen=True, slots=True)
class RequestTarget:
    """The only modes that may serve a request. There is exactly one, unless the request is for a LoRA `adapter`.

    `requested_model` is the request's `model`, if that names a mode or an adapter.
    """

    mode_names: list[str]
    requested_model: str | None = None
    adapter: str | None = None


class ModelResolver:
    """The LoRA adapters of each mode of `pool`, and the mode that holds each recent response of /v1/responses."""

    def __init__(self, pool: WorkerPool, session: aiohttp.ClientSession) -> None:
        self._pool = pool
        self._session = session
        # A mode that is not running cannot be asked, so its arguments are read too.
        self._declared_adapters = {name: parse_adapter_names(mode) for name, mode in pool.experiment.modes.items()}
        self._reported_adapters: dict[str, set[str]] = {}
        # Names are never removed, so that a request for an unloaded adapter does not get the base model.
        self._known_adapters: set[str] = set().union(*self._declared_adapters.values())
        self._modes_by_response_id: OrderedDict[str, str] = OrderedDict()
        self._seen_name_hashes: deque[int] = deque(maxlen=MAX_SEEN_NAMES)

    async def resolve_target(self, body: JsonObject) -> RequestTarget | None:
        """Return the modes that the request `body` is restricted to, or None if the router decides."""
        experiment = self._pool.experiment
        response_id = body.get("previous_response_id")
        stored_mode = self._modes_by_response_id.get(response_id) if isinstance(response_id, str) else None
        model = body.get("model")
        if isinstance(model, str) and model != experiment.model:
            await self._discover_adapter(model)
            # An adapter takes precedence over a mode of the same name, which may be serving the base model.
            if model in self._known_adapters:
                mode_names = self._list_adapter_modes(model)
                return RequestTarget([stored_mode] if stored_mode in mode_names else mode_names, model, adapter=model)
            if model in experiment.modes:
                return RequestTarget([model], model)
        return RequestTarget([stored_mode]) if stored_mode else None

    def record_response(self, response_id: str, mode_name: str) -> None:
        """Record that `mode_name` gave the response `response_id`, evicting the oldest beyond MAX_CONVERSATIONS."""
        self._modes_by_response_id[response_id] = mode_name
        if len(self._modes_by_response_id) > MAX_CONVERSATIONS:
            self._modes_by_response_id.popitem(last=False)

    def list_adapters(self) -> list[str]:
        """Return the names of the adapters that some mode serves."""
        names = self._known_adapters - {self._pool.experiment.model}
        return sorted(name for name in names if self._list_adapter_modes(name))

    async def refresh_adapters(self) -> None:
        """Ask each running worker for its adapters. One that is dead or does not answer keeps its previous list."""
        endpoints = {
            name: mode.server.endpoint
            for name, mode in self._pool.modes.items()
            if mode.server and self._pool.admission.modes[name].worker.status != "dead"
        }
        await asyncio.gather(*(self._fetch_adapters(name, endpoint) for name, endpoint in endpoints.items()))

    async def watch_adapters(self) -> None:
        """Refresh the adapters periodically, because vLLM can load them at run time, until cancelled."""
        while True:
            await asyncio.sleep(ADAPTER_POLL_INTERVAL_S)
            await self.refresh_adapters()

    async def _discover_adapter(self, model: str) -> None:
        """Refresh the adapters if `model` may have been loaded since the last poll.

        A name that has been routed before, such as "any", costs no further requests to the workers.
        """
        if model in self._known_adapters:
            if not self._list_adapter_modes(model):
                await self.refresh_adapters()
        elif model not in self._pool.experiment.modes and hash(model) not in self._seen_name_hashes:
            await self.refresh_adapters()
            self._seen_name_hashes.append(hash(model))

    def _list_adapter_modes(self, adapter: str) -> list[str]:
        return [
            name
            for name, declared_adapters in self._declared_adapters.items()
            if adapter in declared_adapters or adapter in self._reported_adapters.get(name, ())
        ]

    async def _fetch_adapters(self, mode_name: str, endpoint: Endpoint) -> None:
        url = f"{endpoint.url.rstrip('/')}/models"
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            async with self._session.get(
                url, headers=endpoint.headers, timeout=STATUS_TIMEOUT, allow_redirects=False, raise_for_status=True
            ) as response:
                models = json.loads(await response.read())["data"]
            # vLLM and SGLang give an adapter the base model as its `parent`.
            self._reported_adapters[mode_name] = {str(model["id"]) for model in models if model.get("parent")}
            self._known_adapters |= self._reported_adapters[mode_name]


def list_model_names(experiment: Experiment) -> list[str]:
    """Return the experiment's `model`, and the other names under which the baseline's engine serves it."""
    mode = experiment.modes[experiment.baseline or next(iter(experiment.modes))]
    arguments = [expand_variables(argument, mode) for argument in mode.args]
    aliases = (get_flag(arguments, "alias", "a") or mode.env.get("LLAMA_ARG_ALIAS", "")).split(",")
    aliases += (get_flag(arguments, "served-model-name") or "").split()
    # A request with a mode's name is not routed.
    routed_aliases = [alias for alias in map(str.strip, aliases) if alias and alias not in experiment.modes]
    return list(dict.fromkeys([experiment.model, *routed_aliases]))


def parse_adapter_names(mode: Mode) -> set[str]:
    """Return the names in the `--lora-modules` flag of `mode`, whose values are NAME=PATH or JSON objects."""
    names: set[str] = set()
    for group in parse_flag_groups([expand_variables(argument, mode) for argument in mode.args]):
        if group.name != "lora-modules":
            continue
        flag, *values = group.arguments
        if "=" in flag:
            values.append(flag.partition("=")[2])
        names.clear()  # The last occurrence of a flag replaces the others.
        for value in values:
            if value.lstrip().startswith("{"):
                with suppress(ValueError, LookupError):  # The engine reports the invalid value at launch.
                    names.add(str(json.loads(value)["name"]))
            else:
                names.add(value.partition("=")[0])
    return names
