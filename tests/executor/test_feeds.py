import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_same, model_of, run

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


def fed(value, dtype):
    return run(model_of(lambda x: x, sr.TensorSpec([None], dtype)), value)


@pytest.mark.parametrize(
    "value",
    [
        VALUES.tolist(),
        sr.Tensor(VALUES),
        np.asfortranarray(VALUES),
        VALUES[::-1].copy()[::-1],
        VALUES.repeat(2, 1)[:, ::2],
        VALUES.astype(">f4"),
        VALUES.astype(">i2"),
        VALUES.astype("float16"),
        np.frombuffer(b"." + VALUES.tobytes(), "float32", offset=1).reshape(2, 3),
        memoryview(VALUES),
    ],
)
def test_any_form_of_the_same_numbers(value):
    assert_same(run(model_of(lambda x: x * 2, ("n", 3)), value), VALUES * 2)
    np.testing.assert_array_equal(value, VALUES)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([255], "uint8"), ([0, 1], "bool"), ([True], "float16"), ([], "int64"), ([0.1], "float16")],
)
def test_conversions_that_are_allowed(value, dtype):
    assert_same(fed(value, dtype), np.array(value, dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1.0], "int64"),
        ([256], "uint8"),
        ([-1], "uint64"),
        (np.uint64([2**63]), "int64"),
        ([2], "bool"),
        ([2**24 + 1], "float32"),
        ([2**53 + 1], "float64"),
        ([2**63 - 1], "float64"),
        ([70000], "float16"),
        (["1"], "float32"),
        ([1j], "float32"),
        ([[1], [1, 2]], "float32"),
        (None, "float32"),
        ([[1.0]], "float32"),
    ],
)
def test_anything_else_names_the_input(value, dtype):
    with pytest.raises(sr.InputError, match="Input 'x0'"):
        fed(value, dtype)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x0": VALUES}, "Nothing was fed .* 'x1'"),
        ({"x0": VALUES, "x1": VALUES, "z": 1}, "no input 'z'"),
        ([VALUES, VALUES], "dictionary"),
        ({"x0": VALUES, "x1": VALUES.T}, r"'x1'.*\(3, 2\)"),
        ({"x0": VALUES, "x1": VALUES[:1]}, "'n' has the length 2 .* 'x0', and 1 in 'x1'"),
    ],
)
def test_feeds_that_do_not_fit(feeds, message):
    with pytest.raises(sr.InputError, match=message):
        model_of(lambda a, b: a + b, ("n", 3), ("n", 3)).run(feeds)


def test_a_mapping_is_asked_only_for_what_is_needed(tmp_path):
    np.savez(path := tmp_path / "feeds.npz", x0=[1, 2], x1=np.array([None], object))
    model = model_of(lambda a, b: (-a, -b), (2,), (1,))
    with np.load(path) as feeds:  # which refuses to read the objects
        assert model.run(feeds, ["y0"])["y0"].tolist() == [-1, -2]


def test_an_array_that_will_not_say_where_it_is_is_named():
    class Nowhere:
        def __dlpack__(self, **_):
            raise BufferError("it has no memory")

        def __dlpack_device__(self):
            raise ValueError("unknown device")

    with pytest.raises(sr.InputError, match="Input 'x0': cannot read a Nowhere"):
        run(model_of(np.negative, (2,)), Nowhere())


@pytest.mark.parametrize(
    ("dtype", "largest", "too_large"),
    [("float16", 65519.0, 65520.0), ("float32", 3.4e38, 1e39), ("float8_e4m3fn", 448.0, 500.0),
     ("float4_e2m1fn", 6.9, 7.0)],
)  # fmt: skip
def test_a_float_that_its_input_cannot_hold(dtype, largest, too_large):
    graph = sr.Graph()
    graph.output("y", graph.input("level", (), dtype).astype("float64"))
    model = sr.Model(graph)
    assert model.run({"level": largest})["y"] == pytest.approx(largest, rel=0.2)
    with pytest.raises(sr.InputError, match=r"'level'.*cannot hold"):
        model.run({"level": too_large})


def test_infinities_and_masks_keep_their_meaning_in_a_narrower_float():
    graph = sr.Graph()
    graph.output("y", graph.input("mask", (4,), "float16") + 0)
    got = sr.Model(graph).run({"mask": [np.finfo("f").min, np.inf, np.nan, 0]})["y"]
    np.testing.assert_array_equal(got, [-np.inf, np.inf, np.nan, 0])
