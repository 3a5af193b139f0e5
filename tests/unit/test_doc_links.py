"""The manual agrees with the repository: its links lead somewhere, and it lists every check."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.workspace import REPOSITORY
from torchkiln.formats.checks import IMAGE_CHECKS, OPTIONAL_IMAGE_CHECKS, SPEED_GATE

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def is_broken(link):
        scheme, _, path, _, anchor = urlsplit(link)
        target = page.parent / unquote(path) if path else page
        return not scheme and not (target.exists() and (not anchor or anchor in anchors_of(target)))

    return list(filter(is_broken, re.findall(r"\]\(([^)\s]+)\)", prose_of(page))))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "## What `./run` does\n```sh\n# comment\n```\n"
        "[a](#what-run-does) [b](page.md#comment) [c](gone.md) [d](https://example.com/gone)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_the_manual_lists_every_check_and_fault():
    page = (REPOSITORY / "docs/checks.md").read_text()
    names = [*IMAGE_CHECKS, *OPTIONAL_IMAGE_CHECKS, SPEED_GATE]
    assert [name for name in names if f"`{name}`" not in page] == []
    tests = "".join(file.read_text() for file in REPOSITORY.glob("tests/**/*.py"))
    seeded = set(map(int, re.findall(r'(?:def test_|^    ")(\d\d)[_-][a-z]', tests, re.M)))
    assert seeded == set(map(int, re.findall(r"^\| (\d+) \|", page, re.M))) == set(range(1, 41))
