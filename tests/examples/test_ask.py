import ask
import pytest

import serrano_py as sr
from tests.examples import miniatures


@pytest.fixture
def arguments(tmp_path):
    miniatures.write_embedder(tmp_path)
    (tmp_path / "text.txt").write_text("\n\n".join([*miniatures.COLOURS, "red blue", ""]))
    return ["--model", tmp_path, "-f", tmp_path / "text.txt", "--timeline", tmp_path / "t.png"]


def test_each_question_gets_its_nearest_passage(arguments, tmp_path):
    done = miniatures.run("ask.py", "gold", "blue red", "pink " * 300, *arguments)
    assert done.returncode == 0, done.stderr
    answers = [block.splitlines()[-1].split(maxsplit=1) for block in done.stdout.split("\n\n")[:3]]
    # With [CLS] and [SEP], 254 pinks against one is 256 / sqrt(3 * (254 ** 2 + 2)).
    assert answers == [["1.000", "gold"], ["1.000", "red blue"], ["0.582", "pink"]]
    assert "Lookup" in done.stdout and (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


async def test_a_blank_file_is_refused(arguments, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n")
    with pytest.raises(sr.InputError, match="no passages"):
        await ask.main(ask.parser().parse_args(map(str, arguments)))
