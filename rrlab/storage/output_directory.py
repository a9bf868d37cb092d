"""A directory that a command writes its results into, without touching any other file there."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from rrlab.errors import StorageError
from rrlab.storage.hashing import hash_file
from rrlab.storage.manifest import ManifestEntry, append_to_manifest, read_manifest
from rrlab.storage.protection import check_output, is_input
from rrlab.storage.readers import PathLike, wrap_os_errors
from rrlab.storage.signatures import has_file_signature, is_unedited_router, list_summary_outputs


class OutputDirectory:
    """The results of one command in one directory. Construct it before the command does any work.

    A file is the command's own if the directory's manifest lists it with its present digest. A file that the manifest
    does not name is identified by its content, since a directory may have been written or copied without a manifest.

    Args:
        path: The directory. It is created when results are written.
        command: The command's name on the command line.
        file_patterns: Glob patterns, relative to `path`, of all files that this invocation may write.
        inputs: The files that the command reads. They are never replaced or deleted.
        force: Whether to replace files that are not the command's own.
        has_signature: Identifies an unlisted output whose format this package cannot read, such as a trace table.

    Raises:
        StorageError: A file that matches `file_patterns` is protected; see `check_output`.
    """

    def __init__(
        self,
        path: PathLike,
        command: str,
        file_patterns: Iterable[str],
        *,
        inputs: Iterable[PathLike | None] = (),
        force: bool = False,
        has_signature: Callable[[Path], bool] | None = None,
    ) -> None:
        self.path = Path(path)
        self._command = command
        self._inputs = list(inputs)
        self._force = force
        self._has_signature = has_signature
        for pattern in file_patterns:
            # A pattern without a match is checked as a name, which tests that its directory can be written.
            for file in self._find_files([pattern]) or [self.path / pattern]:
                self._check_file(file)

    @contextmanager
    def stage(self, stale_patterns: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a staging directory whose files move into this one if the block succeeds.

        Args:
            stale_patterns: Glob patterns of earlier results that would be mistaken for this invocation's. Matching
                files are deleted if they are the command's own, are not inputs, and were not written again.

        Raises:
            StorageError: A protected file has appeared since construction. The staged results are kept.
        """
        with wrap_os_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            staging_directory = Path(tempfile.mkdtemp(prefix=".staging-", dir=self.path))
            try:
                yield staging_directory
            except BaseException:
                shutil.rmtree(staging_directory)
                raise
            self._commit(staging_directory, stale_patterns)
            shutil.rmtree(staging_directory)

    def create_run_directory(self) -> Path:
        """Create and return a new subdirectory for raw logs, which are kept after a failure and by later runs."""
        run_directory = self.path / "runs" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        with wrap_os_errors(self.path):
            run_directory.mkdir(parents=True)
        return run_directory

    def _commit(self, staging_directory: Path, stale_patterns: Iterable[str]) -> None:
        staged_files = sorted(file for file in staging_directory.rglob("*") if file.is_file())
        names = [file.relative_to(staging_directory).as_posix() for file in staged_files]
        targets = [self.path / name for name in names]
        try:
            for target in targets:
                self._check_file(target)
        except StorageError as error:
            raise StorageError(f"{error}. The new results are in {staging_directory}") from error

        stale_files = [file for file in self._find_files(stale_patterns) if file not in targets]
        stale_files = [file for file in stale_files if self._is_own(file) and not is_input(file, self._inputs)]

        # Entries precede their files, so that an interruption leaves no output that the manifest lacks.
        entries = [self._build_entry(file, self.path) for file in self._list_unlisted_outputs()]
        entries += [self._build_entry(file, staging_directory) for file in staged_files]
        append_to_manifest(self.path, entries)
        for staged_file, target in zip(staged_files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            staged_file.replace(target)
        for stale_file in stale_files:
            stale_file.unlink()

    def _build_entry(self, file: Path, root: Path) -> ManifestEntry:
        return ManifestEntry(self._command, file.relative_to(root).as_posix(), hash_file(file))

    def _find_files(self, patterns: Iterable[str]) -> list[Path]:
        with wrap_os_errors(self.path):
            return sorted({file for pattern in patterns for file in self.path.glob(pattern)})

    def _check_file(self, file: Path) -> None:
        check_output(file, inputs=self._inputs, is_own=self._is_own, force=self._force)

    def _is_own(self, file: Path) -> bool:
        if not file.is_file():
            return False
        name = file.relative_to(self.path).as_posix()
        entries = [entry for entry in read_manifest(self.path) if entry.name == name]
        if not entries:
            return self._is_unlisted_output(file)
        if self._build_entry(file, self.path) in entries:
            return True
        # Deploying a table means copying it over an earlier one, which is no edit.
        return entries[-1].command == self._command and is_unedited_router(file)

    def _is_unlisted_output(self, file: Path) -> bool:
        if self._has_signature and self._has_signature(file):
            return True
        return has_file_signature(file, self._command) or file in self._list_unlisted_outputs()

    def _list_unlisted_outputs(self) -> list[Path]:
        """Return the command's results from before the manifest. Its first commit adds them to the manifest."""
        if any(entry.command == self._command for entry in read_manifest(self.path)):
            return []
        return list_summary_outputs(self.path, self._command)
