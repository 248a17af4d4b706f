"""Brings into the site what the pages link to outside docs/, so that one link serves it and GitHub.

README.md becomes the home page, and CHANGELOG.md a page beside it. A source file becomes a page that
shows its text.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]

# By their addresses in the site.
_ROOT_PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
_FENCE_OR_LINK = re.compile(r"(?ms:^```.*?^```)|(?<=\]\()([^)#:\s]+)(?=[)#])")


def on_files(files: Files, config: Any) -> Files:
    for address, name in _ROOT_PAGES.items():
        files.append(File.generated(config, address, abs_src_path=str(ROOT / name)))
    sources: set[str] = set()
    for page in files.documentation_pages():
        folder = "" if page.src_uri in _ROOT_PAGES else "docs"
        page.content_string = _relinked(page.content_string, folder, sources)
    for name in sorted(sources):
        content, inclusion = _source_page(name), InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _address(name), content=content, inclusion=inclusion))
    return files


def _relinked(text: str, folder: str, sources: set[str]) -> str:
    """With links to the site's addresses. It adds the source files that they name to `sources`."""

    def relink(match: re.Match[str]) -> str:
        name = posixpath.normpath(posixpath.join(folder, match[1] or ""))
        if not (match[1] and (ROOT / name).exists()):
            return match[0]  # MkDocs reports a broken link.
        if _address(name).startswith("source/"):
            sources.add(name)
        return _address(name)

    return _FENCE_OR_LINK.sub(relink, text)


def _address(name: str) -> str:
    """In the site, of a path in the repository."""
    if name.startswith("docs/") and not name.startswith("docs/tools"):
        return name.removeprefix("docs/")
    addresses = {name: address for address, name in _ROOT_PAGES.items()}
    # MkDocs leaves out whatever starts with a dot, such as .ci.
    return addresses.get(name, f"source/{name.removeprefix('.')}.md")


def _source_page(name: str) -> str:
    path = ROOT / name
    if path.is_dir():
        text = "\n".join(sorted(p.name for p in path.iterdir() if p.name != "__pycache__"))
    else:
        text = path.read_text().rstrip()
    language = path.suffix.removeprefix(".") or "text"
    return f"---\nsearch:\n  exclude: true\n---\n# `{name}`\n\n````{language}\n{text}\n````\n"
