"""Read text and JSON files, which may be compressed, with size limits and errors that name the file."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from rrlab.errors import InputError, StorageError

type PathLike = str | os.PathLike[str]

MAX_SETTINGS_MB = 128
MAX_DATA_MB = 4096
# The modules are imported on first use, so that loading a rule table stays quick.
_COMPRESSION_MODULE_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
COMPRESSION_SUFFIXES = tuple(_COMPRESSION_MODULE_BY_SUFFIX)


@contextmanager
def wrap_os_errors(path: PathLike) -> Iterator[None]:
    """Convert an OSError in the block to a StorageError, and a decoding error to an InputError, naming `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def strip_compression_suffix(path: PathLike) -> Path:
    """Return `path` without a final suffix that is one of `COMPRESSION_SUFFIXES`."""
    path = Path(path)
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def get_content_suffix(path: PathLike) -> str:
    """Return the suffix that names the format of `path`, in lower case: ".csv" for both t.csv and t.csv.gz."""
    return strip_compression_suffix(path).suffix.lower()


def open_binary(path: PathLike) -> BinaryIO:
    """Open `path` for reading, decompressing it if its suffix says so. Call `check_size` first."""
    module_name = _COMPRESSION_MODULE_BY_SUFFIX.get(Path(path).suffix.lower())
    return import_module(module_name).open(path, "rb") if module_name else Path(path).open("rb")


def open_text(path: PathLike) -> TextIO:
    """Return `open_binary(path)` decoded as UTF-8, without any byte-order mark."""
    return io.TextIOWrapper(open_binary(path), encoding="utf-8-sig")


def check_size(path: PathLike, max_mb: int = MAX_DATA_MB) -> None:
    """Raise an InputError if the file at `path` is larger than `max_mb`, as stored or when decompressed.

    A compressed file is decompressed once in constant memory, which also verifies it, since no header's size is
    reliable.
    """
    with wrap_os_errors(path):
        size_mb = Path(path).stat().st_size / 2**20
    if size_mb > max_mb:
        raise InputError(f"{path}: is {size_mb:,.0f} MB, and the limit for such a file is {max_mb:,} MB")
    if Path(path).suffix.lower() in COMPRESSION_SUFFIXES:
        check_content_size(path, _count_decompressed_bytes(path, max_mb * 2**20 + 1), max_mb)


def check_content_size(path: PathLike, byte_count: int, max_mb: int = MAX_DATA_MB) -> None:
    """Raise an InputError if `byte_count`, the decompressed size of `path` or of a part of it, exceeds `max_mb`."""
    if byte_count > max_mb * 2**20:
        raise InputError(f"{path}: is over {max_mb:,} MB when decompressed, which is the limit for such a file")


def _count_decompressed_bytes(path: PathLike, max_count: int) -> int:
    from compression.zstd import ZstdError
    from lzma import LZMAError
    from zlib import error as ZlibError

    with wrap_os_errors(path), open_binary(path) as file:
        try:
            return file.seek(max_count)  # stops at the end of the content
        except (EOFError, OSError, LZMAError, ZlibError, ZstdError) as error:
            raise InputError(f"{path}: not a complete {Path(path).suffix} file ({error})") from error


def read_text(path: PathLike, max_mb: int = MAX_SETTINGS_MB) -> str:
    """Return the content of a UTF-8 file of at most `max_mb`, without any byte-order mark."""
    check_size(path, max_mb)
    with wrap_os_errors(path), open_text(path) as file:
        return file.read()


def parse_json(text: str, path: PathLike, line_number: int | None = None) -> Any:
    """Parse `text`, which is the whole file at `path` or its line `line_number`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line_number or error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: the JSON is nested too deeply, or holds a number of thousands of digits") from error


def read_json(path: PathLike, max_mb: int = MAX_SETTINGS_MB) -> Any:
    """Return the parsed content of a JSON file of at most `max_mb`."""
    return parse_json(read_text(path, max_mb), path)


def read_json_lines(path: PathLike) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and the object of each non-empty line of a JSON Lines file."""
    check_size(path)
    with wrap_os_errors(path), open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            record = parse_json(line, path, line_number)
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {line_number}: each line must be one JSON object")
            yield line_number, record
