"""The manual names all that is public, and what it points to exists."""

import re

import pytest

from tests import surface
from tests.docs.pages import CHECKOUT, PAGES

pytest.importorskip("trl")
pytest.importorskip("deepspeed")


def test_the_reference_is_that_of_the_code():
    assert surface.REFERENCE.read_text() == surface.reference(), "run python -m tests.surface"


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


def test_the_readme_leads_to_each_page():
    readme = PAGES[CHECKOUT / "README.md"]
    pages = [f"docs/{each.name}" for each in PAGES if each.parent.name == "docs"]
    assert [each for each in pages if f"]({each})" not in readme] == []


def test_each_page_that_the_code_names_exists():
    folders = ("sidecar", "integrations", "examples", "benchmarks")
    files = [each for folder in folders for each in (CHECKOUT / folder).rglob("*.py")]
    text = "".join(each.read_text() for each in [*files, CHECKOUT / "CHANGELOG.md"])
    assert {CHECKOUT / each for each in re.findall(r"\bdocs/[\w-]+\.md", text)} <= {*PAGES}


def test_each_benchmark_is_named_and_each_named_script_exists():
    named = re.findall(r"\b(benchmarks|examples)[/.](\w+)", "".join(PAGES.values()))
    scripts = {CHECKOUT / folder / name for folder, name in named}
    benchmarks, examples = (
        {each.with_suffix("") for each in CHECKOUT.glob(f"{folder}/*.*")}
        for folder in ("benchmarks", "examples")
    )
    assert benchmarks <= scripts <= benchmarks | examples
