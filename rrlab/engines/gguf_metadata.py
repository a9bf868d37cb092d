"""Read the metadata at the start of a GGUF file, in versions 2 and 3 of the format.

`gguf.GGUFReader` builds two arrays for each entry of the tokenizer, which takes seconds for each file.
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from rrlab.errors import InputError
from rrlab.storage.readers import wrap_os_errors

MAGIC = b"GGUF"
SUPPORTED_VERSIONS = (2, 3)
STRING_TYPE = 8
ARRAY_TYPE = 9
# The `struct` format of each scalar type code.
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def read_gguf_metadata(path: Path) -> dict[str, Any]:
    """Return the value of each metadata key in `path`.

    Raises:
        InputError: `path` cannot be opened, is not a GGUF file, or ends inside its metadata.
    """
    with wrap_os_errors(path), path.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _MetadataParser(data).parse_metadata()
        except (ValueError, OverflowError, RecursionError, struct.error) as error:
            raise InputError(f"{path}: not a readable GGUF file ({error})") from error


class _MetadataParser:
    """Parses consecutive values from the current position of `data`."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._byte_order = "<"

    def parse_metadata(self) -> dict[str, Any]:
        if self._data.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"it does not start with {MAGIC.decode()}")
        version_bytes = self._data.read(4)
        if int.from_bytes(version_bytes, "big") in SUPPORTED_VERSIONS:
            self._byte_order = ">"
        elif (version := int.from_bytes(version_bytes, "little")) not in SUPPORTED_VERSIONS:
            raise ValueError(f"version {version} is not supported")
        _tensor_count, key_count = self._unpack_values("QQ")
        metadata = {}
        for _ in range(key_count):
            key = self._parse_string()
            (value_type,) = self._unpack_values("I")
            metadata[key] = self._parse_value(value_type)
        return metadata

    def _parse_value(self, value_type: int) -> Any:
        if value_type == STRING_TYPE:
            return self._parse_string()
        if value_type == ARRAY_TYPE:
            item_type, item_count = self._unpack_values("IQ")
            if item_type in SCALAR_FORMATS:
                return list(self._unpack_values(f"{item_count}{SCALAR_FORMATS[item_type]}"))
            return [self._parse_value(item_type) for _ in range(item_count)]
        if value_type not in SCALAR_FORMATS:
            raise ValueError(f"value type {value_type} is unknown")
        return self._unpack_values(SCALAR_FORMATS[value_type])[0]

    def _parse_string(self) -> str:
        (byte_count,) = self._unpack_values("Q")
        start = self._data.tell()
        self._data.seek(start + byte_count)  # This raises ValueError beyond the end of the file.
        return self._data[start : start + byte_count].decode(errors="replace")

    def _unpack_values(self, value_format: str) -> tuple[Any, ...]:
        value_format = self._byte_order + value_format
        values = struct.unpack_from(value_format, self._data, self._data.tell())
        self._data.seek(self._data.tell() + struct.calcsize(value_format))
        return values
