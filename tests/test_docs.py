"""The README and the docs: their code runs, and what they point to exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

#: Its code is run among the tests of the CUDA back end.
GPU_PAGE = ROOT / "docs" / "gpu.md"


def program_of(page):
    """The page's Python blocks, each on its own lines, so that a traceback points into the page."""
    lines, margin = [], None
    for line in page.read_text(encoding="utf-8").split("\n"):
        if line.strip().startswith("```"):
            margin = line.index("`") if line.strip() == "```python" else None
            line = ""
        lines.append("" if margin is None else line[margin:])
    return "\n".join(lines)


def name_of(page):
    return page.name


def test_the_blocks_of_a_page_keep_their_line_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("text\n```python\na\n```\n```sh\nls\n```\n  ```python\n  if b:\n    c\n  ```")
    assert program_of(page) == "\n\na\n\n\n\n\n\nif b:\n  c\n"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if program_of(p).strip() and p != GPU_PAGE], ids=name_of
)
def test_python_blocks_run(page, tmp_path):
    # In a process of its own, since a page may replace the default scheduler or start a cluster.
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(program_of(page), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def anchors_of(page):
    """Its headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_source_files_that_are_named_exist(page):
    names = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.read_text(encoding="utf-8"))
    roots = ROOT, ROOT / "serrano_py"
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in readme] == []
