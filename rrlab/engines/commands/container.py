"""Read a `docker run` command: the container's program, its environment, and where its paths are on the host."""

import getopt
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rrlab.engines.commands.shell import ShellCommand, check_resolved, find_unresolved, mark_unresolved
from rrlab.errors import InputError
from rrlab.storage.readers import read_text

RUNTIMES = ("docker", "podman", "nerdctl")
SHORT_OPTIONS = "diPqta:c:e:h:l:m:p:u:v:w:"
# Every other long option takes a value.
SWITCHES = frozenset(
    [
        *("detach", "disable-content-trust", "init", "interactive", "no-healthcheck", "oom-kill-disable", "privileged"),
        *("publish-all", "quiet", "read-only", "replace", "rm", "sig-proxy", "tty", "use-api-socket"),
    ]
)
CONTAINER_HF_HOME = "/root/.cache/huggingface"  # inside the container, where engine images run as root
CDI_PREFIX = "nvidia.com/gpu="
IMAGE_VARIABLES = ("PATH", "LD_LIBRARY_PATH")  # These locate the image's programs, which are not launched.
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Container:
    """A container as `docker run` starts it.

    Attributes:
        words: The --entrypoint, if there is one, and the arguments after the image.
        mounts: The host's path for each mounted path.
    """

    image: str
    words: list[str]
    has_entrypoint: bool
    env: dict[str, str]
    working_directory: str | None
    mounts: dict[PurePosixPath, Path]

    def find_host_path(self, text: str) -> Path | None:
        """Return the host's path for the container's path `text`, or None if it is in no mount."""
        path = PurePosixPath(self.working_directory or "", text)
        for target in (path, *path.parents):
            if target in self.mounts:
                return self.mounts[target] / path.relative_to(target)
        return None


def parse_container(command: ShellCommand) -> Container | None:
    """Return the container that `command`, whose program is one of `RUNTIMES`, runs, or None if it runs none."""
    match command.words:
        case [_, "run", *args] | [_, "container", "run", *args]:
            options, (image, *container_words) = _parse_options(args)
        case _:
            return None

    check_resolved(image.rpartition(":")[0] or image)  # Only the tag is irrelevant.

    env: dict[str, str] = {}
    for file_name in _get_values(options, "--env-file"):
        check_resolved(file_name)
        lines = map(str.lstrip, read_text(command.directory / file_name).splitlines())
        env |= _parse_variables([line for line in lines if line and not line.startswith("#")], command.env)
    env |= _parse_variables(_get_values(options, "-e", "--env"), command.env)
    env = {name: value for name, value in env.items() if name not in IMAGE_VARIABLES}
    devices = env.pop("NVIDIA_VISIBLE_DEVICES", "all")
    for request in _get_values(options, "--gpus"):
        device_match = re.search(r"""device=([^"']+)""", request)
        devices = device_match[1] if device_match else "all"
    cdi_names = [name for name in _get_values(options, "--device") if name.startswith(CDI_PREFIX)]
    devices = ",".join(name.removeprefix(CDI_PREFIX) for name in cdi_names) or devices
    if devices != "all":
        env[VISIBLE_DEVICES] = _select_devices(devices, env.get(VISIBLE_DEVICES))

    entrypoints = _get_values(options, "--entrypoint")[-1:]
    working_directories = _get_values(options, "-w", "--workdir")
    container = Container(
        image=image,
        words=[*filter(None, entrypoints), *container_words],
        has_entrypoint=bool(entrypoints),
        env=env,
        working_directory=working_directories[-1] if working_directories else None,
        mounts=_parse_mounts(options, command.directory),
    )
    host_hf_home = container.find_host_path(CONTAINER_HF_HOME)
    if host_hf_home and host_hf_home != Path.home() / ".cache/huggingface":
        env.setdefault("HF_HOME", CONTAINER_HF_HOME)  # The caller translates it like any other path.
    return container


def _parse_options(args: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options of `docker run`, and the words from the image on."""
    args = [re.sub(r"^(--[\w-]+)=(?:true|false)$", r"\1", word) if _is_switch(word) else word for word in args]
    names = {word[2:].partition("=")[0] for word in args if word.startswith("--")}
    try:
        options, words = getopt.getopt(
            args, SHORT_OPTIONS, [name if name in SWITCHES else f"{name}=" for name in names]
        )
    except getopt.GetoptError as error:
        raise InputError(f"docker run: {error}") from error
    if not words:
        raise InputError("docker run: names no image")
    return [(name, value.removeprefix("=")) for name, value in options], words


def _is_switch(word: str) -> bool:
    return word.startswith("--") and word[2:].partition("=")[0] in SWITCHES


def _get_values(options: list[tuple[str, str]], *names: str) -> list[str]:
    return [value for name, value in options if name in names]


def _parse_variables(assignments: list[str], host_env: Mapping[str, str]) -> dict[str, str]:
    """Parse NAME=VALUE entries. A bare NAME passes the host's variable on."""
    env = {}
    for assignment in assignments:
        name, equals_sign, value = assignment.partition("=")
        check_resolved(name)
        env[name] = value if equals_sign else host_env.get(name, mark_unresolved(f"${name}"))
    return env


def _select_devices(host_devices: str, visible_devices: str | None) -> str:
    """Return the host's names for the `visible_devices` of a container, which numbers `host_devices` from 0."""
    if visible_devices is None:
        return host_devices
    names_by_index = {str(index): name for index, name in enumerate(host_devices.split(","))}
    return ",".join(names_by_index.get(device, device) for device in visible_devices.split(","))


def _parse_mounts(options: list[tuple[str, str]], directory: Path) -> dict[PurePosixPath, Path]:
    """Return the bind mounts. The host's path of a named volume is unknown."""
    pairs = [volume.split(":")[:2] for volume in _get_values(options, "-v", "--volume") if ":" in volume]
    for mount in _get_values(options, "--mount"):
        fields = dict(item.partition("=")[::2] for item in mount.split(","))
        source = fields.get("source") or fields.get("src") or ""
        pairs.append([source, fields.get("target") or fields.get("destination") or fields.get("dst") or ""])
    mounts = {}
    for source, target in pairs:
        if find_unresolved(source):
            mounts[PurePosixPath(target)] = Path(source)
        elif source.startswith(("/", ".")):
            mounts[PurePosixPath(target)] = (directory / source).resolve()
    return mounts
