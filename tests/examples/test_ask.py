import re

import ask
import minilm
import pytest

import serrano_py as sr
from tests import hub
from tests.examples import miniatures


@pytest.fixture
def arguments(tmp_path):
    miniatures.write_embedder(tmp_path)
    (tmp_path / "text.txt").write_text("\n\n".join([*miniatures.COLOURS, "red blue", ""]))
    return ["--model", tmp_path, "-f", tmp_path / "text.txt", "--timeline", tmp_path / "t.png"]


async def answers(capsys, *arguments):
    """The passage that is printed for each question, on one line."""
    await ask.main(ask.parser().parse_intermixed_args(map(str, arguments)))
    blocks = re.findall(r"^[ -]\d\.\d{3}  (.*(?:\n {8}.*)*)", capsys.readouterr().out, re.M)
    return [" ".join(block.split()) for block in blocks]


def test_each_question_gets_its_nearest_passage(arguments, tmp_path):
    done = miniatures.run("ask.py", "gold", "blue red", "pink " * 254, *arguments)
    assert done.returncode == 0, done.stderr
    answers = [block.splitlines()[-1].split(maxsplit=1) for block in done.stdout.split("\n\n")[:3]]
    # With [CLS] and [SEP], the cosine of 254 pinks and one is 256 / sqrt(3 * (254 ** 2 + 2)), or
    # 0.582. That is a third of the score, and the rest is 1, as each token finds itself.
    assert answers == [["1.000", "gold"], ["1.000", "red blue"], ["0.861", "pink"]]
    assert "Lookup" in done.stdout and (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


async def test_the_end_of_a_long_paragraph_is_found_and_shown(arguments, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("green\n\n" + "red " * 1000 + "gold")
    (passage,) = await answers(capsys, "gold", *arguments)
    assert passage.startswith("red red") and passage.endswith("red gold")


@pytest.mark.parametrize(
    ("question", "message"), [("pink " * 255, "257 tokens, and may have 256"), (" ", "is blank")]
)
async def test_a_question_that_cannot_be_read_is_refused(arguments, capsys, question, message):
    with pytest.raises(sr.InputError, match=message):
        await answers(capsys, "gold", question, *arguments)


async def test_a_blank_file_is_refused(arguments, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("\n\n")
    with pytest.raises(sr.InputError, match="no passages"):
        await answers(capsys, *arguments)


@pytest.mark.hub
async def test_the_default_questions_are_answered(tmp_path, capsys):
    """The passages are the docs' own, so a change to those can show here."""
    hub.fetch(minilm.REPO, *minilm.FILES)
    facts = {
        "stop a request": "asyncio.timeout",
        "too many calls": "at once an `OverloadedError`",
        "after a fork": "the child",
        "many threads": "the CPUs",
        "share any work": "share (each pass|their work)",
        "operator of my own": "sr.Operator",
        "feed to a model": "Feeds may be",
        "unknown length": "`None` for unknown",
    }
    found = await answers(capsys, "--timeline", tmp_path / "t.png")
    for question, passage, (topic, fact) in zip(ask.QUESTIONS, found, facts.items(), strict=True):
        assert topic in question and re.search(fact, passage)
