import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_jail

TOP = Path(__file__).parent.parent.parent


def test_each_promise_names_a_test_that_exists():
    rows = re.findall(
        r"^\| (\d+) \|.*`(\w+\.py)::(\w+)` \|$", (TOP / "SECURITY.md").read_text(), re.M
    )
    assert [int(number) for number, _, _ in rows] == list(range(1, len(rows) + 1)) != []
    for _, file, name in rows:
        assert f"def {name}(" in (TOP / "tests/promises" / file).read_text()


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in (*TOP.glob("*.md"), *TOP.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                assert anchor in anchors(target), (page.name, file, anchor)


def test_the_readme_lists_every_page():
    readme = (TOP / "README.md").read_text()
    for page in TOP.glob("docs/*.md"):
        assert f"| [docs/{page.name}]" in readme
