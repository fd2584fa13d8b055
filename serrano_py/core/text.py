"""Users' text on its way to a terminal."""


def printable(text: str) -> str:
    """`text` with line breaks, escape sequences and other control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
