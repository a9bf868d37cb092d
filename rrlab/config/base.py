"""Validate user settings into typed values, or raise one error that names the invalid key."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from rrlab.errors import InputError
from rrlab.storage.readers import PathLike, read_text

_MESSAGES_BY_ERROR_TYPE = {"extra_forbidden": "unknown key", "missing": "this key is required"}


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    base_directory = info.context or Path()
    return base_directory / path.expanduser()


RelativePath = Annotated[Path, AfterValidator(_resolve_relative_path)]
PositiveNumber = Annotated[float, Field(gt=0)]
NonNegativeNumber = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    """Base class of user settings: immutable, finite, and with no unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,  # the input can hold a credential, and a traceback prints the chained error
    )


def validate_model[Model: BaseModel](
    model: type[Model], data: object, location: str, base_directory: Path | None = None
) -> Model:
    """Validate `data` as an instance of `model`.

    Args:
        model: The pydantic model class.
        data: The parsed input, usually a dict.
        location: The origin of `data`, such as a file name. It starts the error message.
        base_directory: The directory that `RelativePath` fields are relative to; the working directory by default.

    Raises:
        InputError: If `data` is invalid. The message names one invalid key.
    """
    try:
        return model.model_validate(data, context=base_directory)
    except ValidationError as error:
        raise InputError(_format_validation_error(error, location)) from error


def _format_validation_error(error: ValidationError, location: str) -> str:
    # A misspelt key is also reported as a missing key, and the misspelling is the cause.
    detail = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
    message = _MESSAGES_BY_ERROR_TYPE.get(detail["type"], detail["msg"]).removeprefix("Value error, ")
    # A bracketed component, such as "list[str]", is a branch of a union and not a key in the file.
    key = ".".join(str(component) for component in detail["loc"] if "[" not in str(component))
    return ": ".join(part for part in (location, key, message) if part)


def read_toml[Model: BaseModel](model: type[Model], path: PathLike) -> Model:
    """Read the TOML file at `path` as an instance of `model`, with its paths relative to the file's directory.

    Raises:
        InputError: If the file is unreadable, is not TOML, or does not match `model`.
    """
    try:
        data = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply") from error
    return validate_model(model, data, str(path), Path(path).parent)
