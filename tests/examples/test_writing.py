import pytest
from writing import Completion

from tests.examples import miniatures

TOKENIZER = miniatures.byte_tokenizer()


def completion_of(text, limit=99, stop=()):
    async def tokens():
        for token in TOKENIZER.encode(text).ids[:limit]:
            yield token

    return Completion(tokens(), TOKENIZER, limit, stop)


@pytest.mark.parametrize(
    ("text", "limit", "stop", "pieces", "count", "is_cut_short"),
    [
        ("é€!", 99, [], ["é", "€", "!"], 6, False),
        ("é€!", 4, [], ["é"], 4, True),
        ("aXYb", 99, ["XY"], ["a"], 3, False),
        ("aXYb", 3, ["XY"], ["a"], 3, False),
        ("aXbX", 4, ["XY"], ["a", "Xb", "X"], 4, True),
        ("XXXYb", 99, ["XXY"], ["X"], 4, False),
        ("abcd", 99, ["c", "abc"], [], 3, False),
        ("abcd", 99, ["abd", "c"], ["ab"], 3, False),
        ("a€é", 99, ["é"], ["a", "€"], 6, False),
    ],
)
async def test_text_comes_in_whole_characters_and_ends_before_a_stop_string(
    text, limit, stop, pieces, count, is_cut_short
):
    completion = completion_of(text, limit, stop)
    assert [piece async for piece in completion] == pieces
    assert (completion.count, completion.is_cut_short) == (count, is_cut_short)
