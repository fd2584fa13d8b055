import pytest

from tests.onnx_io.families import reference


def test_the_table_of_operators_is_current():
    page = reference.PAGE.read_text("utf-8")
    if f"Generated with {reference.VERSION} " not in page:
        pytest.skip("another release of onnx has other operators and opsets")
    assert page[page.index(reference.HEADING) :] == reference.table()
