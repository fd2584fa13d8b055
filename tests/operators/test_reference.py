from pathlib import Path

from tests.operators import reference


def test_the_reference_is_up_to_date():
    written = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    assert written == reference.page(), (
        "run python -m tests.operators.reference > docs/operators.md"
    )
