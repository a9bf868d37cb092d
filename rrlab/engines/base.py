"""The interface of an inference engine.

To add an engine, subclass `Engine` in a new module and add an instance to `rrlab.engines.registry.ENGINES`.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rrlab.config.engine_args import FlagGroup
from rrlab.config.modes import Mode
from rrlab.engines.checkpoints import ModelConfig
from rrlab.engines.teacher_forcing import ForcedOutput, JsonPoster, TokenComparison
from rrlab.traces.kv_pool import KvPool


@dataclass(frozen=True)
class MemoryConfig:
    """The memory settings in a launch's arguments.

    The size of the KV pool is `pool_bytes` if set, else `pool_tokens` if set, else the rest of `device_share`.

    Attributes:
        kv_value_bytes: The size of one value in the KV cache.
        activation_bytes: The size of one value of the model's data type.
        kv_shard_count: The number of GPUs that the KV heads are divided among.
        frees_windows: Whether the engine frees the tokens that leave a sliding window.
        weight_scale: The size of the loaded weights divided by their stored size.
        draft_models: The models that are loaded for speculative decoding.
        pool_bytes: The size of the KV pool.
        pool_tokens: The capacity of the KV pool.
        device_share: The share of the device's memory that must be free at launch, or 0 if the engine has none.
        context_tokens: The longest request, which a pool that is sized by `device_share` must fit.
        max_in_flight: The maximum number of concurrent requests.
    """

    kv_value_bytes: float = 2
    activation_bytes: int = 2
    kv_shard_count: int = 1
    frees_windows: bool = True
    weight_scale: float = 1
    draft_models: tuple[str, ...] = ()
    pool_bytes: int = 0
    pool_tokens: int = 0
    device_share: float = 0
    context_tokens: int = 0
    max_in_flight: int | None = None


@dataclass(frozen=True)
class SleepApi:
    """The endpoints that make a server release and reclaim its memory. `requirement` is shown if a call fails."""

    sleep_path: str
    wake_path: str
    requirement: str


@dataclass(frozen=True)
class LaunchSettings:
    """A launch as its engine receives it, secrets included.

    Attributes:
        env: The whole environment, which has PATH.
        executable_path: None if the engine is not installed.
        directory: The working directory.
    """

    model: str
    args: list[str]
    env: Mapping[str, str]
    executable_path: Path | None
    directory: Path


class Engine(Protocol):
    """An OpenAI-compatible server that accepts --host and --port. The defaults describe one with no extra features.

    Attributes:
        name: The value of a mode's `engine` key.
        executable: The default program name.
        key_variables: For each flag that takes a key, the environment variable that the engine also reads it from.
        reports_memory_pressure: Whether `parse_memory_pressure` is implemented.
        cache_salt_field: The request field that isolates entries of the prefix cache, if there is one.
        sleep_api: None if the engine cannot sleep.
        max_device_share: The share of a device that servers of this engine may divide among themselves.
        lossless_flag_pattern: Matches the names of flags that preserve the output distribution.
        speculation_flag_pattern: Matches the names of the flags of speculative decoding.
    """

    name: str
    executable: str
    key_variables: Mapping[str, str] = {}
    reports_memory_pressure: bool = False
    cache_salt_field: str | None = None
    sleep_api: SleepApi | None = None
    max_device_share: float = 1
    lossless_flag_pattern: re.Pattern[str] | None = None
    speculation_flag_pattern: re.Pattern[str] | None = None

    @abstractmethod
    def build_arguments(self, model: str, args: list[str]) -> list[str]:
        """Return all arguments except --host and --port. Optimizations are disabled unless `args` enables them."""

    @abstractmethod
    def parse_memory_config(self, args: list[str], model_config: ModelConfig | None) -> MemoryConfig:
        """Return the memory settings in `args`. `model_config` is None if the model's cannot be read.

        Raises:
            ValueError: A flag has an invalid value.
        """

    @abstractmethod
    def caches_prefixes(self, args: list[str]) -> bool:
        """Return whether a server launched with `args` has a prefix cache."""

    def uses_prefix_cache(self, args: list[str], request_fields: Mapping[str, Any]) -> bool:
        """Return whether a request with `request_fields` reads the prefix cache of a server launched with `args`."""
        return self.caches_prefixes(args)

    def isolates_requests(self, args: list[str], request_fields: Mapping[str, Any]) -> bool:
        """Return whether a salted request with `request_fields` gains nothing from requests with another salt."""
        return self.cache_salt_field is not None or not self.uses_prefix_cache(args, request_fields)

    def is_speculation_flag(self, name: str) -> bool:
        """Return whether the flag `name` configures speculative decoding."""
        return bool(self.speculation_flag_pattern and self.speculation_flag_pattern.fullmatch(name))

    def is_lossless_flag(self, flag: FlagGroup) -> bool:
        """Return whether `flag` preserves the output distribution, unless the launch has lossy speculation."""
        if self.is_speculation_flag(flag.name):
            return "${" not in flag.value  # A variable could select a lossy method.
        return bool(self.lossless_flag_pattern and self.lossless_flag_pattern.fullmatch(flag.name))

    def supports_teacher_forcing(self, args: list[str]) -> bool:
        """Return whether `force_output` exercises every lossy setting in `args`."""
        return False

    async def force_output(
        self, post_json: JsonPoster, body: Mapping[str, Any], output: ForcedOutput
    ) -> TokenComparison | None:
        """Compare the model's top tokens with `output`, given the chat request `body`. Return None if impossible."""
        return None

    def check_model(self, model: str, base_directory: Path) -> None:
        """Raise an InputError if the engine cannot load `model` when it runs in `base_directory`."""
        return

    def check_launch(self, settings: LaunchSettings) -> list[str]:
        """Raise an InputError if the engine would refuse `settings`. Return the causes of any impossible checks."""
        return []

    def count_gpus(self, args: list[str]) -> int:
        """Return the number of GPUs that a server launched with `args` needs."""
        return 1

    def set_device_share(self, args: list[str], share: float) -> list[str]:
        """Return `args` limited to `share` of the device. Required if `MemoryConfig.device_share` is ever set."""
        return args

    def enable_sleep(self, mode: Mode, has_gpu: bool) -> Mode:
        """Return `mode` with the launch settings that `sleep_api` needs."""
        return mode

    def offloads_to_cpu(self, args: list[str], log_text: str) -> bool | None:
        """Return whether a server that uses a GPU runs part of its model on the CPU, or None if that is unknown."""
        return None

    def find_exit_cause(self, log_lines: Sequence[str]) -> str:
        """Return the line of a log that explains why the server exited. `log_lines` is not empty."""
        return log_lines[-1]

    def matches_metrics(self, metrics_page: bytes) -> bool:
        """Return whether `metrics_page` comes from this engine, which identifies the server behind a `url`."""
        return False

    def parse_memory_pressure(self, metrics_page: bytes) -> float | None:
        """Return the share of the KV cache in use, or None if `metrics_page` does not report it."""
        return None

    def parse_kv_pool(self, log_text: str, metrics_page: bytes) -> KvPool:
        """Return what the latest launch in `log_text`, or `metrics_page`, reports. `size_mb` is that of one GPU."""
        return KvPool()

    def parse_prefix_caching(self, metrics_page: bytes) -> bool | None:
        """Return whether the server has a prefix cache, or None if `metrics_page` does not report it."""
        return None
