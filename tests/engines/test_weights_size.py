"""The size of a checkpoint's weights, in a directory or in the hub's cache."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from rrlab.engines.checkpoints import WEIGHTS_INDEX_NAME, measure_weights_bytes
from rrlab.errors import InputError
from rrlab.storage.huggingface import download_files

SHARD_NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
COMMIT_HASH = "0" * 40


def write_checkpoint(directory, file_sizes, indexed_names=()):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text("{}")
    for name, size_bytes in file_sizes.items():
        (directory / name).write_bytes(bytes(size_bytes))
    if indexed_names:
        (directory / WEIGHTS_INDEX_NAME).write_text(json.dumps({"weight_map": {name: name for name in indexed_names}}))


@pytest.mark.parametrize("indexed_names", [SHARD_NAMES, ()])
def test_weights_in_several_layouts_are_counted_once(tmp_path, indexed_names):
    file_sizes = dict.fromkeys(SHARD_NAMES, 50) | {"model.safetensors": 100, "consolidated.safetensors": 100}
    write_checkpoint(tmp_path, file_sizes, indexed_names)
    assert measure_weights_bytes(".", tmp_path) == 100


@pytest.fixture
def offline_snapshot(tmp_path, monkeypatch):
    """Make the hub offline with a cache that has the model a/b, and return its snapshot directory."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--a--b/refs").mkdir(parents=True)
    (tmp_path / "models--a--b/refs/main").write_text(COMMIT_HASH)
    return tmp_path / "models--a--b/snapshots" / COMMIT_HASH


def test_cached_model_is_sized_offline(tmp_path, offline_snapshot):
    write_checkpoint(offline_snapshot, dict.fromkeys(SHARD_NAMES, 50), SHARD_NAMES)
    assert measure_weights_bytes("a/b", tmp_path) == 100


def test_partly_cached_model_is_refused(tmp_path, offline_snapshot):
    write_checkpoint(offline_snapshot, {SHARD_NAMES[0]: 50}, SHARD_NAMES)
    with pytest.raises(InputError, match="lacks 'model-00002"):
        measure_weights_bytes("a/b", tmp_path)


class GatedHubHandler(BaseHTTPRequestHandler):
    """Responds as the hub does for a gated model: it lists the files, and refuses to serve them."""

    def do_GET(self):
        files = [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT_HASH}]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in self.path else {"id": "a/b", "sha": COMMIT_HASH}).encode())

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()


def test_gated_model_is_named_as_the_cause(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), GatedHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(InputError, match=r"'a/b' is a gated model.*HF_TOKEN"):
            download_files("a/b", "config.json")
        server.shutdown()


def test_shards_of_gguf_file_are_found_by_exact_name(tmp_path):
    names = ["m[q4]-00001-of-00002.gguf", "m[q4]-00002-of-00002.gguf", "m[q4]-00001-of-00002.gguf.bak"]
    write_checkpoint(tmp_path, dict.fromkeys(names, 50))
    assert measure_weights_bytes(names[0], tmp_path) == 100


def test_missing_shard_of_gguf_file_is_named(tmp_path):
    write_checkpoint(tmp_path, {"m-00001-of-00002.gguf": 50})
    with pytest.raises(InputError, match=r"lacks 'm-00002-of-00002\.gguf'"):
        measure_weights_bytes("m-00001-of-00002.gguf", tmp_path)
