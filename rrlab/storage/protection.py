"""The overwrite rule that every command follows: replace only what rrlab wrote, and never an input."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rrlab.errors import StorageError
from rrlab.storage.readers import PathLike, wrap_os_errors


def check_output(
    path: PathLike,
    *,
    inputs: Iterable[PathLike | None] = (),
    is_own: Callable[[Path], bool] | None = None,
    force: bool | None = None,
) -> None:
    """Check that a command may write to `path`. Call it before the command does any work.

    Args:
        path: The file that the command will create, replace or append to.
        inputs: The files that the command reads. None entries are ignored.
        is_own: Tells whether an existing file is this command's unedited output. Without it, no file is.
        force: The value of --force, or None if the option does not apply to this file.

    Raises:
        StorageError: `path` is an input, is not a regular file, cannot be written, or exists and is not the
            command's own output. `force` overrides only the last case.
    """
    output_path = Path(path)
    with wrap_os_errors(path):
        if is_input(output_path, inputs):
            raise StorageError(f"{path}: is an input and would be overwritten; choose another output path")
        if output_path.is_dir():
            raise StorageError(f"{path}: is a directory, and a file of that name is to be written")
        if output_path.exists() and not output_path.is_file():
            raise StorageError(f"{path}: is not a regular file; choose another output path")
        if not output_path.exists(follow_symlinks=False):
            _check_directory(output_path.parent)
            return
        if force:
            return
        if is_own and output_path.exists() and is_own(output_path):
            return
    cause = "already exists"
    if is_own:
        cause += ", is not an unedited output of this command,"
    remedy = "move it, or choose another output path"
    if force is not None:
        remedy = "choose another --out, or give --force to replace it"
    raise StorageError(f"{path}: {cause} and would be overwritten; {remedy}")


def is_input(path: Path, inputs: Iterable[PathLike | None]) -> bool:
    """Return whether `path` names one of `inputs`, directly or through a link. Neither needs to exist yet."""
    for input_path in inputs:
        if input_path is None:
            continue
        if path.resolve() == Path(input_path).resolve():
            return True
        if path.exists() and Path(input_path).exists() and path.samefile(input_path):
            return True
    return False


def _check_directory(directory: Path) -> None:
    """Raise a StorageError if `directory` can be neither written to nor created."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise StorageError(f"{ancestor}: is a file, and the output needs a directory of that name")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise StorageError(f"{ancestor}: is not writable; choose another output path")
