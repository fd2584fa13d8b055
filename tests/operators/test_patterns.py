"""Regular expressions: `re` for the simple ones, and RE2 for all others."""

import random
import re
import sys

import pytest
import re2

import serrano_py as sr
from serrano_py.operators.patterns import compiled

PARTS = [
    *"abé.[]-+, ^&~:",
    *[r"\w", r"\d", r"\s", r"\S", r"\b", r"\.", r"\-", r"\]", r"\\", r"[^", r"A-z", r"[a-b]"],
]


@pytest.mark.filterwarnings("error")
def test_any_pattern_means_what_it_does_in_re2():
    rng, options = random.Random(0), re2.Options()
    options.longest_match, options.log_errors = True, False
    texts = ["".join(rng.choices("aab1_é -.,\n\v]^\\", k=length)) for length in range(12)]
    for _ in range(1500):
        pattern = "".join(rng.choices(PARTS, k=rng.randint(1, 6)))
        try:
            theirs = re2.compile(pattern, options)
        except re2.error:
            with pytest.raises(sr.InputError, match="malformed"):
                compiled(pattern)
            continue
        if isinstance(ours := compiled(pattern), re.Pattern):
            assert [*map(ours.findall, texts)] == [*map(theirs.findall, texts)], pattern


@pytest.mark.timeout(20)
@pytest.mark.parametrize("pattern", ["(a+)+b", "(a|aa)+$", r"a+\b", "a+a+a+b", r"\ba+\b"])
def test_no_pattern_backtracks_for_long(pattern):
    regex, text = compiled(pattern), "a" * 1_000_000 + "1"
    assert not regex.fullmatch(text)
    assert not regex.findall(text)


def test_only_the_patterns_that_need_re2_ask_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    for pattern in ("[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\S+"):
        assert compiled(pattern).findall("to be") == ["to", "be"]
    with pytest.raises(sr.InputError, match=re.escape("serrano_py[re2]")):
        compiled("(a+)+b")
