import pytest

from serrano_py.compiler.naming import label_of


@pytest.mark.parametrize(
    ("names", "label"),
    [
        (["/layer/Add"], "/layer/Add"),
        (["a", "b"], "a+b"),
        (["/layer/q/MatMul", "/layer/Add"], "/layer/{q/MatMul+Add}"),
        (["layer1/a", "layer10/a"], "layer1/a+layer10/a"),
    ],
)
def test_a_shared_path_is_written_once(names, label):
    assert label_of(names) == label
