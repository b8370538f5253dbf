"""Finds the code blocks of the README and the docs."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.strip().splitlines()[-1].strip()[:40]}"


BLOCKS = [
    Block(page.stem, language, dedent(text))
    for page in PAGES
    for _, language, text in FENCE.findall(page.read_text())
]
CLAIMED = set()


def claim(page, words):
    """Returns the text of a page's one block that has these words, for a test of its own to run."""
    (found,) = [block for block in BLOCKS if block.page == page and words in block.text]
    CLAIMED.add(found)
    return found.text
