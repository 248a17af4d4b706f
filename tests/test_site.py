"""The site that `make docs` builds."""

import functools
import http.server
import json
import re
import threading

import pytest

from tests.support import ROOT, run

PAGES = {"CHANGELOG", *(page.stem for page in ROOT.glob("docs/*.md"))}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so it fails on a broken link or anchor."""
    folder = tmp_path_factory.mktemp("site")
    run("mkdocs", "build", "--site-dir", folder)
    return folder


def test_every_page_is_in_the_navigation(site):
    links = re.findall(r'href="([^"#]+)/" class="md-nav__link', (site / "index.html").read_text())
    assert set(links) == PAGES


def test_the_home_page_is_the_readme(site):
    headings = re.findall(r"^## ([\w ]+)$", (ROOT / "README.md").read_text(), re.M)
    home = (site / "index.html").read_text()
    assert headings and all(f">{heading}<" in home for heading in headings)


def test_a_link_to_a_source_file_leads_to_its_text(site):
    assert "source/examples/train_torch.py/" in (site / "own-loop/index.html").read_text()
    assert "DataLoader" in (site / "source/examples/train_torch.py/index.html").read_text()
    assert not (site / "tools").exists()


def test_no_page_loads_anything_from_another_host(site):
    for page in site.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//', page.read_text()), page


def test_the_search_index_holds_every_page(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]
    assert {entry["location"].partition("/")[0] for entry in entries} >= PAGES


def test_search_finds_a_name(site, chromium):
    from selenium.webdriver.support.wait import WebDriverWait

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            chromium.get(f"http://127.0.0.1:{server.server_port}/?q=natural_order")
            result = '.md-search-result a[href$="#pipelinessourcesnatural_order"]'
            WebDriverWait(chromium, 60).until(
                lambda _: chromium.find_elements("css selector", result)
            )
        finally:
            server.shutdown()
    assert [line for line in chromium.get_log("browser") if line["level"] == "SEVERE"] == []
