"""Reads the manual's pages, and the examples in them."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PAGES = {
    each: each.read_text() for each in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
}
# Each of these opens with a program that defines all that it uses.
TASKS = ("trl.md", "loop.md", "agents.md", "server.md", "scaling.md", "troubleshooting.md")
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    code: str

    @property
    def is_whole_program(self):
        return self.page.name in TASKS and self.code == _FENCED.search(PAGES[self.page])[2]

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(*languages):
    return [
        Block(page, text.count("\n", 0, found.start(2)) + 1, textwrap.dedent(found[2]))
        for page, text in PAGES.items()
        for found in _FENCED.finditer(text)
        if found[1] in languages
    ]


def commands():
    """The words of each `sidecar ...` in a shell block, or in a sentence that gives it flags."""
    lines = [line for each in blocks("sh") for line in each.code.replace("\\\n", "").splitlines()]
    for text in PAGES.values():
        lines += re.findall(r"`(sidecar\s+bench\s[^`]*--[^`]*)`", _FENCED.sub("", text))
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("sidecar"))
    return [[word for word in each[1:] if word != "&"] for each in words]
