"""What was released stays, and the manual knows all of it."""

import re

import pytest

from tests import surface

pytest.importorskip("trl")
pytest.importorskip("deepspeed")

DOCS = surface.REFERENCE.parent
PAGES = {each: each.read_text() for each in [DOCS.parent / "README.md", *DOCS.glob("*.md")]}
WRITE_IT = "run python -m tests.surface"


def test_nothing_that_was_released_has_changed_or_gone():
    released, now = {*surface.RELEASED.read_text().splitlines()}, {*surface.facts()}
    assert released - now == set()
    assert now - released == set(), f"if these are meant to be public, {WRITE_IT}"


def test_the_reference_is_that_of_the_code():
    assert surface.REFERENCE.read_text() == surface.reference(), WRITE_IT


def test_a_guide_names_each_argument_method_and_route():
    guides = "".join(text for page, text in PAGES.items() if page != surface.REFERENCE)
    words = {*re.findall(r"[a-zA-Z]\w*", guides + guides.replace("-", "_"))}
    names = [each.name for each in surface.arguments()]
    names += [name.rpartition(".")[2] for name, _ in surface.callables("sidecar")]
    assert [each for each in names if each not in words] == []
    assert [path for path, _ in surface.routes() if path.partition("/{")[0] not in guides] == []


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles}

    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
