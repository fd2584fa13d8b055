"""Plain text or Markdown as passages to search, each of which a model can read whole.

A passage is a paragraph. One that is too long is split, and none of it is left out. A paragraph
often leaves its subject to the heading above it, and a table, a list or a program leaves it to the
paragraph before. So each passage begins with its heading, and those stay with their paragraph.
"""

import re
from collections.abc import Callable, Iterator

HEADING = r"#{1,6} +\S.*"
PROGRAM = r"```(?s:.*?)^```.*"  # within which a blank line or a # means nothing
PARAGRAPH = rf"\S.*(?:\n(?!```|{HEADING})[^\S\n]*\S.*)*"
BLOCK = re.compile(f"^{PROGRAM}|^{HEADING}|{PARAGRAPH}", re.MULTILINE)
ILLUSTRATION = ("```", "|", "- ", "* ")
#: Where to split, the best first: a row or an item, a sentence, a line, a word.
BREAKS = [re.compile(each) for each in (r"\n(?=[-*|] )", r"[.?!]\s|\u3002", r"\n", r"\s")]


def passages_of(text: str, count: Callable[[str], int], window: int) -> Iterator[str]:
    """The passages of `text`, in none of which `count` finds more than `window` tokens."""

    def fits(passage: str) -> bool:
        return count(passage) <= window

    for heading, blocks in _sections(text):
        if blocks and count(heading) <= window // 2:
            yield from _section_passages(heading, blocks, fits)
        else:  # a heading over nothing, or one that would leave little room, is just text
            yield from _section_passages("", [heading, *blocks], fits)


def _sections(text: str) -> list[tuple[str, list[str]]]:
    """Each heading with the blocks under it. Headings that follow each other count as one."""
    sections: list[tuple[str, list[str]]] = []
    for block in BLOCK.findall(text):
        if re.match(HEADING, block):
            above = sections.pop()[0] if sections and not sections[-1][1] else ""
            sections.append((f"{above}{block.lstrip('#').strip()}: ", []))
        elif sections:
            sections[-1][1].append(block)
        else:
            sections.append(("", [block]))
    return sections


def _section_passages(heading: str, blocks: list[str], fits: Callable[[str], bool]) -> list[str]:
    passages: list[str] = []
    for block in blocks:
        for piece in _split(block, lambda piece: fits(heading + piece)):
            if passages and piece.startswith(ILLUSTRATION) and fits(f"{passages[-1]}\n{piece}"):
                passages[-1] += f"\n{piece}"
            else:
                passages.append(heading + piece)
    return passages


def _split(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Halve `text` until the pieces fit, at the best kind of break that its middle half has."""
    text = text.strip()
    if fits(text):
        return [text]
    middle = len(text) // 2
    reach = middle // 2, middle + middle // 2
    breaks = ([found.end() for found in kind.finditer(text, *reach)] for kind in BREAKS)
    cut = min(next(filter(None, breaks), [middle]), key=lambda offset: abs(offset - middle))
    return _split(text[:cut], fits) + _split(text[cut:], fits)
