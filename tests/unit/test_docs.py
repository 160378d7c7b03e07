import re
from pathlib import Path

TOP = Path(__file__).parent.parent.parent


def test_each_promise_names_a_test_that_exists():
    rows = re.findall(
        r"^\| (\d+) \|.*`(\w+\.py)::(\w+)` \|$", (TOP / "SECURITY.md").read_text(), re.M
    )
    assert [int(number) for number, _, _ in rows] == list(range(1, len(rows) + 1)) != []
    for _, file, name in rows:
        assert f"def {name}(" in (TOP / "tests/promises" / file).read_text()


def test_links_between_pages_lead_somewhere():
    for page in (*TOP.glob("*.md"), *TOP.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
