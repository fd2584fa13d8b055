import random

import pytest
from passages import passages_of


def by_words(text, window=100):
    return list(passages_of(text, lambda passage: len(passage.split()), window))


def test_a_passage_is_a_paragraph_under_its_heading():
    text = "Before.\n# Boats\n\n## Sails\nOne\ntwo.\n \nThree.\n\n## Oars\n\nFour.\n\n## Keels"
    assert by_words(text) == [
        "Before.",
        "Boats: Sails: One\ntwo.",
        "Boats: Sails: Three.",
        "Oars: Four.",
        "Keels:",
    ]


@pytest.mark.parametrize("block", ["| a |\n| b |", "- a\n- b", "```sh\n# a\n\nb\n```"])
def test_a_table_a_list_or_a_program_stays_with_its_paragraph_if_there_is_room(block):
    assert by_words(f"It is so:\n\n{block}\n\nNext.") == [f"It is so:\n{block}", "Next."]
    assert by_words(f"It is so:\n\n{block}", window=6) == ["It is so:", block]


def test_a_long_paragraph_is_split_between_sentences():
    text = "# Boats\n\nOne two three\nfour five six. Seven eight nine."
    assert by_words(text, window=7) == [
        "Boats: One two three\nfour five six.",
        "Boats: Seven eight nine.",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_is_kept_whole_in_passages_that_fit(seed):
    """Each ideograph is in the text once, and each character counts as a token."""
    rng = random.Random(seed)
    marks = [" ", ". ", "\n", "\n\n", "\n# ", "\n- ", "\n| ", "\n```", "\n```\n", ""]
    weights = [rng.random() ** 4 for _ in marks]
    ideographs = [chr(0x4E00 + index) for index in range(500)]
    text = "".join(each + rng.choices(marks, weights)[0] for each in ideographs)
    passages = list(passages_of(text, len, 20))
    assert max(map(len, passages)) <= 20
    assert set(ideographs) <= set("".join(passages))
