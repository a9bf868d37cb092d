import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser(require_program):
    executable_path = shutil.which("chromium")
    require_program("Chromium", executable_path, "install it")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=executable_path) as chromium:
        yield chromium
