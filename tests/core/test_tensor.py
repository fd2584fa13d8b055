import numpy as np
import pytest

import serrano_py as sr


def test_a_tensor_shares_the_memory_of_its_array():
    array = np.arange(6, dtype="float32").reshape(2, 3).T
    tensor = sr.Tensor(array, label="t")
    assert (tensor.label, tensor.shape, tensor.dtype) == ("t", (3, 2), np.float32)
    for view in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert np.shares_memory(view, array)
    assert not np.shares_memory(np.array(tensor), array)
    assert sr.Tensor(tensor).label == "t"


def test_another_library_lends_its_memory_by_dlpack():
    array = np.ones(3)

    class Foreign:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert np.shares_memory(sr.Tensor(Foreign()).numpy(), array)


def test_arithmetic_gives_arrays():
    tensor = sr.Tensor([1.0, 2.0])
    for result, expected in [(tensor + tensor, [2, 4]), (3 - tensor, [2, 1]), (-tensor, [-1, -2])]:
        assert type(result) is np.ndarray
        assert result.tolist() == expected


@pytest.mark.parametrize("data", [["a"], [[1], [1, 2]], [1j], None, {"a": 1}, [2**70]])
def test_what_is_not_numbers_is_refused(data):
    with pytest.raises(sr.InputError):
        sr.Tensor(data)


def test_a_spec_has_numbers_names_and_unknowns():
    spec = sr.TensorSpec([2, "batch", None], "int32")
    assert (spec.shape, spec.dtype) == ((2, "batch", None), np.int32)


@pytest.mark.parametrize(
    ("shape", "dtype"), [([-1], "f4"), ([1.5], "f4"), ([1], "U1"), ([1], "?!")]
)
def test_a_bad_spec_is_refused(shape, dtype):
    with pytest.raises(sr.InputError):
        sr.TensorSpec(shape, dtype)
