"""Check that every relative link in the documentation names a file and a heading that exist."""

import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGE_PATHS = sorted(path for pattern in ("*.md", "docs/*.md", "[!.]*/README.md") for path in ROOT.glob(pattern))


def parse_page(page_path):
    return MarkdownIt().enable("table").parse(page_path.read_text())


def list_links(page_path):
    children = [child for token in parse_page(page_path) for child in token.children or []]
    targets = [child.attrGet("href") or child.attrGet("src") for child in children]
    return [urlsplit(target) for target in targets if target and not urlsplit(target).scheme]


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = [token.content for opening, token in pairwise(parse_page(page_path)) if opening.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_resolve(page_path):
    for link in list_links(page_path):
        target_path = page_path.parent / (link.path or page_path.name)
        assert target_path.exists(), link.geturl()
        if link.fragment:
            assert link.fragment in list_anchors(target_path), link.geturl()


def test_readme_links_to_every_page():
    linked_paths = {ROOT / link.path for link in list_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked_paths
