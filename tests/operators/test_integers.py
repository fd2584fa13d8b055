"""Where the rules for integers differ, a call has NumPy's and an imported node has ONNX's."""

import itertools

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from tests.compiler.checking import assert_same, model_of, open_model_of, run


def totals(x):
    return F.reduce_sum(x), F.reduce_prod(x, 0, keepdims=True), F.cumsum(x)


def imported(text):
    return sr.load(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 26]>' + text))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16"])
def test_small_integers_add_up_in_numpys_dtype(dtype, tmp_path):
    x = np.full(3, True if dtype == "bool" else np.iinfo(dtype).max, dtype)
    (model := open_model_of(totals, x)).save(path := tmp_path / "m.onnx")
    theirs = onnxruntime.InferenceSession(path).run(None, {"x0": x})
    for results in (totals(x), run(model, x), run(sr.load(path), x), theirs):
        for y, expected in zip(results, (x.sum(), x.prod(keepdims=True), x.cumsum()), strict=True):
            assert_same(y, np.asarray(expected))


def test_an_operators_own_types_apply_around_the_wide_sum(tmp_path):
    x = np.uint8([200, 100])
    op = O.ReduceSumOperator(input_tensors=[x], input_type="uint8", output_type="int32")
    model_of(op, x).save(tmp_path / "m.onnx")
    for y in (op.compute()[0].numpy(), run(sr.load(tmp_path / "m.onnx"), x)):
        assert_same(y, np.array(300, np.int32))


def test_32_bits_are_kept():
    assert {y.dtype for y in totals(np.int32([1, 2]))} == {np.dtype("int32")}


@pytest.mark.parametrize("function", [F.reduce_max, F.reduce_min])
def test_no_integers_have_no_extreme(function):
    nothing = np.zeros((0, 2), np.int32)
    assert function(nothing, 1).shape == (0,)
    assert np.isinf(function(nothing.astype(float)))
    with pytest.raises(sr.InputError, match="empty axis"):
        function(nothing, 0)
    model = model_of(function, sr.TensorSpec([None, 2], "int32"), np.array([0]))
    assert run(model, nothing, [1]).shape == (0,)
    with pytest.raises(sr.InputError, match="empty axis"):
        run(model, nothing, [0])


def test_an_integer_has_no_negative_power():
    assert F.pow(np.int32([2]), np.float32([-1])).tolist() == [0.5]
    with pytest.raises(sr.InputError, match="no negative powers"):
        F.pow(np.int32([2, 2]), np.int32([1, -1]))


def test_bfloat16_takes_any_integer_power():
    model = model_of(lambda x, n: x.astype("bfloat16") ** n, (1,), np.int32([0]))
    assert run(model, [2], [-1]).tolist() == [0.5]


class Power(sr.ElementwiseOperator):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def formula(self, unused, a, b):
        return self.function(a, b)


@pytest.mark.parametrize(
    "function",
    [F.pow, lambda a, b: a ** (b - 1) + 1, lambda a, b: 2**b, lambda a, b: a ** b.astype("int64")],
)
def test_a_users_formula_has_no_negative_power_of_an_integer(function, tmp_path):
    op, a, good, bad = Power(function), np.int32([2, 3]), np.int8([1, 4]), np.int8([1, -1])
    (model := model_of(op, a, a, good)).save(path := tmp_path / "m.onnx")
    loaded = sr.load(path)
    for call in (op, lambda *xs: run(model, *xs), lambda *xs: run(loaded, *xs)):
        assert call(a, a, good).tolist() == function(a, good).tolist()
        with pytest.raises(sr.InputError, match="no negative powers"):
            call(a, a, bad)


def test_a_constant_negative_exponent_in_a_formula_needs_a_float():
    op, x = Power(lambda a, b: a**-1), np.int32([2])
    assert op(x, x.astype(float), x).tolist() == [0.5]
    with pytest.raises(sr.InputError, match="no negative powers"):
        op(x, x, x)


def test_a_lone_imported_node_keeps_onnxs_rules():
    node = onnx.helper.make_node("Pow", ["a", "b"], ["y"])
    base, exponent = np.int32([2, 1]), np.int32([-1, -1])
    assert sr.Operator.from_proto(node)(base, exponent).tolist() == [0, 1]
    with pytest.raises(sr.InputError, match="no negative powers"):
        O.PowOperator()(base, exponent)


def test_no_integers_have_no_mean():
    nothing = np.zeros((0, 2), np.int32)
    assert F.reduce_mean(nothing, 1).shape == (0,)
    assert np.isnan(F.reduce_mean(nothing.astype(float)))
    for mean in (F.reduce_mean, lambda x: run(open_model_of(F.reduce_mean, x), x)):
        with pytest.raises(sr.InputError, match="no mean"):
            mean(nothing)


def test_an_int_need_not_fit_the_type_that_it_is_compared_with():
    x = np.uint8([0, 255])
    assert F.greater(x, -1).all()
    assert F.less_constant(x, 256).all()
    assert not F.equal(256, x).any()


def test_imported_nodes_keep_onnxs_rules_and_are_saved_as_they_came(tmp_path):
    model = imported("""m (uint8[n] u, int32[n] i, int32[k] none, float[n] f)
        => (uint8 total, int32[n] power, int32 top, float most, float mean, int64 place) {
        total = ReduceSum<keepdims = 0>(u)  power = Pow(i, i)  top = ReduceMax<keepdims = 0>(none)
        most = ReduceMax<keepdims = 0>(f)  mean = ReduceMean<keepdims = 0>(f)
        place = ArgMax<keepdims = 0>(f) }""")
    model.save(path := tmp_path / "m.onnx")
    standard = {node.op_type for node in onnx.load(path).graph.node if not node.domain}
    assert standard >= {"Pow", "ReduceMax", "ReduceMean", "ArgMax"}
    for each in (model, sr.load(path)):
        outputs = each.run({"u": [200, 100], "i": [-2, 2], "none": [], "f": [1, 3]})
        assert [y.tolist() for y in outputs.values()] == [44, [0, 4], -(2**31), 3, 2, 1]


@pytest.mark.parametrize(("exclusive", "reverse"), [*itertools.product([0, 1], repeat=2)])
def test_a_running_product_saves_and_has_a_gradient(exclusive, reverse, tmp_path):
    def products(x):
        lines = x[:, :: -1 if reverse else 1]
        y = np.cumulative_prod(lines, axis=1, include_initial=bool(exclusive))[:, : x.shape[1]]
        return y[:, :: -1 if reverse else 1]

    model = imported(f"""m (double[2, n] x) => (double[2, n] y) <int64 axis = {{-1}}> {{
        y = CumProd<exclusive = {exclusive}, reverse = {reverse}>(x, axis) }}""")
    model.save(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    x = np.array([[2.0, 0, 3, 5], [0, 7, 0, -2]])
    for feed in (x, x[:, :0]):
        np.testing.assert_array_equal(session.run(None, {"x": feed})[0], products(feed))
    # It is linear in each factor, so a difference of any size is exact.
    steps = np.eye(8).reshape(8, 2, 4)
    slopes = [(products(x + step) - products(x)).sum() for step in steps]
    assert model.grad({"x": x}, "y", ["x"])[1]["x"].ravel().tolist() == slopes
