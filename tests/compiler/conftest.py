import pytest

from serrano_py.compiler import variants


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made during the test."""
    made, make_plan = [], variants.make_plan
    monkeypatch.setattr(variants, "make_plan", lambda *a: made.append(make_plan(*a)) or made[-1])
    return made
