"""Reading the README and the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass
class Block:
    language: str
    text: str
    #: How many lines of the page come before its text.
    offset: int


def blocks_of(page, *languages):
    text = page.read_text()
    found = re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    blocks = [Block(match[1], match[2], text.count("\n", 0, match.start(2))) for match in found]
    return [block for block in blocks if not languages or block.language in languages]
