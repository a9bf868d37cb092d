"""Define and read the experiment file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from rrlab.config.base import PositiveNumber, RelativePath, Settings, read_toml, validate_model
from rrlab.config.gate import GateConfig
from rrlab.config.mode_expansion import RawModeConfig
from rrlab.config.modes import Mode
from rrlab.config.serving import ServingConfig
from rrlab.config.speculation import list_lossy_speculation
from rrlab.config.workload import WorkloadConfig
from rrlab.errors import InputError, format_names
from rrlab.storage.readers import PathLike

_EXPANSION_KEYS = ("checkpoints", "shared", "grid")
_MODEL_FILE_PATTERNS = ("config.json", "tokenizer*.json", "chat_template.jinja", "*.safetensors", "*.gguf")

# An experiment file, or its content with paths that are relative to the working directory.
type ExperimentSource = PathLike | Mapping[str, Any]
DICT_EXPERIMENT_PATH = Path("<experiment>")  # names an experiment without a file in messages


class ReplayConfig(Settings):
    """A file of arrival times, replayed `speed` times as fast as it was recorded. `columns` is as `--column`."""

    file: RelativePath
    columns: dict[str, str] = {}
    speed: PositiveNumber = 1


class CollectionConfig(Settings):
    """The [collect] table. docs/collecting.md describes each key."""

    repeats: int = Field(default=1, ge=1, le=1000)
    baseline_repeats: int = Field(default=0, ge=0)
    concurrency: list[Annotated[int, Field(ge=1, le=4096)]] | None = None
    rates: list[PositiveNumber] = []
    replay: list[ReplayConfig] = []
    halving: bool | None = None
    timeout_s: PositiveNumber = 300
    start_timeout_s: PositiveNumber = 900
    together: bool | None = None


class Experiment(Settings):
    """An experiment file, with its shared settings, presets and grid expanded into `modes`."""

    model: str
    baseline: str | None = None
    tokenizer: str | None = None
    traces: RelativePath | None = None
    rule: RelativePath | None = None
    note: str | None = None
    optional_workload: WorkloadConfig | None = Field(default=None, alias="workload")
    collect: CollectionConfig = CollectionConfig()
    serve: ServingConfig = ServingConfig()
    gate: GateConfig | None = None
    modes: dict[str, Mode] = Field(min_length=1)
    _path: Path = PrivateAttr(Path("experiment.toml"))

    @model_validator(mode="before")
    @classmethod
    def _expand_modes(cls, data: dict[str, Any]) -> dict[str, Any]:
        fields = {key: value for key, value in data.items() if key not in _EXPANSION_KEYS}
        fields["modes"] = RawModeConfig.model_validate(data).expand_modes()
        return fields

    @model_validator(mode="after")
    def _validate_mode_names(self) -> Self:
        choices = f"the modes are {format_names(self.modes)}"
        if self.baseline is None:
            raise ValueError(f"no baseline is set; {choices}")
        if self.baseline not in self.modes:
            raise ValueError(f"baseline {self.baseline!r} is not a mode; {choices}")
        for name in self.modes:
            if not name or name != name.strip():
                raise ValueError(f"modes: the name {name!r} must not be empty, or start or end with a space")
        for key, names in self._get_mode_references().items():
            unknown_names = [name for name in names if name not in self.modes]
            if unknown_names:
                raise ValueError(f"{key}: no mode {format_names(unknown_names)}; {choices}")
        return self

    @model_validator(mode="after")
    def _validate_lossless_modes(self) -> Self:
        speculation = {name: list_lossy_speculation(mode.args, mode.env) for name, mode in self.modes.items()}
        baseline_settings = speculation[str(self.baseline)]
        for name in self.lossless_modes:
            lossy_settings = [setting for setting in speculation[name] if setting not in baseline_settings]
            if lossy_settings:
                raise ValueError(
                    f"modes.{name}: is declared lossless, but {lossy_settings[0]} accepts draft tokens that the model "
                    "would not generate; remove `lossless = true` or that setting"
                )
        return self

    def _get_mode_references(self) -> dict[str, list[str]]:
        """Map each key that refers to modes, other than `baseline`, to the mode names that it holds."""
        references = {f"modes.{name}.fallback": [mode.fallback] for name, mode in self.modes.items() if mode.fallback}
        if self.gate:
            for role, candidate in (("primary", self.gate.primary), ("fallback", self.gate.fallback)):
                references[f"gate.{role}"] = [candidate.mode, *(candidate.preload or ())]
        return references

    @property
    def path(self) -> Path:
        """The path of the experiment file."""
        return self._path

    @property
    def directory(self) -> Path:
        """The directory that the file's relative paths start from."""
        return self._path.parent

    @property
    def workload(self) -> WorkloadConfig:
        """The [workload] table, which only the gateway can omit. Access raises `InputError` if it is absent."""
        if self.optional_workload is None:
            raise InputError(f"{self.path}: workload: this key is required")
        return self.optional_workload

    @property
    def lossless_modes(self) -> list[str]:
        """The names of the modes that have the baseline's output distribution."""
        return [name for name, mode in self.modes.items() if mode.lossless]

    @property
    def has_grid(self) -> bool:
        """Whether any mode comes from the [grid] table."""
        return any(mode.lossy_parts is not None for mode in self.modes.values())

    @property
    def input_paths(self) -> list[Path]:
        """The experiment file and the local files that it names, which no command may overwrite.

        `traces` is excluded, because it is the output of `collect`.
        """
        paths = [self.path]
        if self.optional_workload:
            paths.extend(self.optional_workload.input_paths)
        paths.extend(replay.file for replay in self.collect.replay)
        if self.rule:
            paths.append(self.rule)
        for name in self._get_model_references():
            paths.extend(_list_model_files(self.directory / name))
        return list(dict.fromkeys(paths))

    def _get_model_references(self) -> list[str]:
        """Return the distinct settings that can name a local model, tokenizer or model configuration."""
        references = [self.model, self.tokenizer]
        for mode in self.modes.values():
            references.extend((mode.model, mode.config))
            references.extend(argument for argument in mode.args if argument.endswith(".gguf"))
        return [reference for reference in dict.fromkeys(references) if reference]

    def replace_modes(self, modes: dict[str, Mode]) -> Self:
        """Return a copy in which `modes` are added, replacing any mode of the same name."""
        return self.model_copy(update={"modes": self.modes | modes})


def _list_model_files(path: Path) -> list[Path]:
    """List the files of the model at `path`, a file or a directory. A Hugging Face name has none."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        return []
    return [file for pattern in _MODEL_FILE_PATTERNS for file in sorted(path.glob(pattern))]


def read_experiment(source: ExperimentSource) -> Experiment:
    """Read an experiment file, or its content. `rrlab.workflows.experiment.load_experiment` also checks its engines.

    Raises:
        InputError: If the file is unreadable, or the experiment is invalid.
    """
    if isinstance(source, Mapping):
        experiment = validate_model(Experiment, dict(source), str(DICT_EXPERIMENT_PATH))
        experiment._path = DICT_EXPERIMENT_PATH
        return experiment
    experiment = read_toml(Experiment, source)
    experiment._path = Path(source)
    return experiment


def get_bundled_experiment_path() -> Path:
    """Return the path of the experiment that ships with rrlab."""
    # A wheel has data/ and experiments/ inside the package, and a checkout has them next to it.
    package_directory = Path(__file__).parents[1]
    bundle_directory = package_directory / "_bundle"
    if not bundle_directory.is_dir():
        bundle_directory = package_directory.parent
    return bundle_directory / "experiments" / "bundled.toml"
