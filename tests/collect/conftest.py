import pytest

from tests.collect.support import echo_prompt
from tests.fake_server import start_fake_server


@pytest.fixture
def echo_server():
    with start_fake_server(echo_prompt) as server:
        yield server


@pytest.fixture
def traces_path(tmp_path):
    return tmp_path / "t.csv"
