"""The GGUF metadata reader, on files that llama.cpp's own package writes."""

from contextlib import suppress

import pytest
from gguf import GGUFEndian, GGUFWriter

from rrlab.engines.gguf_metadata import read_gguf_metadata
from rrlab.errors import InputError

EXPECTED_METADATA = {
    "general.architecture": "llama",
    "tokens": ["a", "", "\u0120é"],
    "heads": [8, 0, 4],
    "nested": [[1], [2, 3]],
    "length": 2**40,
    "epsilon": 0.5,
    "flag": True,
}


def write_gguf(path, endianness=GGUFEndian.LITTLE):
    writer = GGUFWriter(path, "llama", endianess=endianness)
    for key in ("tokens", "heads", "nested"):
        writer.add_array(key, EXPECTED_METADATA[key])
    writer.add_uint64("length", 2**40)
    writer.add_float32("epsilon", 0.5)
    writer.add_bool("flag", True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("endianness", list(GGUFEndian))
def test_metadata_equals_what_was_written(tmp_path, endianness):
    assert read_gguf_metadata(write_gguf(tmp_path / "m.gguf", endianness)) == EXPECTED_METADATA


def test_file_truncated_at_any_byte_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    content = path.read_bytes()
    for byte_count in range(len(content)):
        path.write_bytes(content[:byte_count])
        with pytest.raises(InputError, match=r"m\.gguf: not a readable GGUF file"):
            read_gguf_metadata(path)


def test_huge_length_at_any_offset_raises_no_other_error(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    content = path.read_bytes()
    for offset in range(len(content) - 8):
        path.write_bytes(content[:offset] + b"\xff" * 8 + content[offset + 8 :])
        with suppress(InputError):
            read_gguf_metadata(path)
