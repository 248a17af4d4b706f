"""The manual's pages, and the code and commands in them."""

import re
import shlex
from typing import NamedTuple

from tests.support import ROOT

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md"))),
]
_BLOCK = re.compile(r"^```(\w*)\n((?s:.*?))^```|(?<=\n\n)((?:    .*\n)+)", re.M)


class Block(NamedTuple):
    language: str  # of its fence, or "shell" for one command of an indented block
    text: str


def blocks(page):
    """The page's fenced blocks and commands, in order."""
    for language, fenced, indented in _BLOCK.findall((ROOT / page).read_text()):
        if fenced:
            yield Block(language, fenced)
        for line in indented.replace("\\\n", " ").splitlines():
            yield Block("shell", line.strip())


def words_of(command):
    """Without its comment and its [optional parts], and with the first of `one|another`."""
    return shlex.split(re.sub(r" \[[-a-zA-Z][^]]*\]|\|\w+", "", command), comments=True)
