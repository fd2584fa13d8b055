"""Narrow floats are rounded at outputs, casts, tests and Python code, and nowhere else."""

import ml_dtypes
import numpy as np
import onnx.parser
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import NumericsCheck
from serrano_py.operators import SquareOperator
from tests.compiler.checking import layer_norm, model_of, run
from tests.scenes import Doing, delegate

X = np.float16([[400, 1, -2, 3], [0.5, 300, 299, -1]])
either_plan = pytest.mark.parametrize("optimize", [True, False])


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


def by_way_of_views(x):
    squares = np.concatenate([(x * x).T, x.T])[:4].T.reshape(2, 2, 2).reshape(2, 4)
    return np.sqrt(np.where(x > 0, squares, x * x)[:, [0, 1, 3]])


def by_way_of_a_product(x):
    return np.sqrt(x @ x.T)


@either_plan
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("function", [rms_norm, layer_norm, by_way_of_views, by_way_of_a_product])
def test_a_result_is_that_of_float32_rounded_once(function, dtype, optimize):
    x = X.astype(dtype)
    got, expected = run(model_of(function, x, optimize=optimize), x), function(x.astype("f"))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype("f"), expected, rtol=ml_dtypes.finfo(dtype).eps * 0.51)


@either_plan
def test_a_file_gives_what_onnx_runtime_does(optimize):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        m (float16[2, 4] x) => (float16[2, 4] y) {
            square = Mul(x, x)
            mean = ReduceMean<axes = [-1]>(square)
            root = Sqrt(mean)
            y = Div(x, root) }""")
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": X})
    np.testing.assert_array_equal(sr.load(proto, optimize=optimize).run({"x": X})["y"], expected)


@either_plan
@pytest.mark.parametrize(
    "rounding",
    [Doing(), lambda x: x.astype("float32").astype("float16"), SquareOperator(output_type="f2")],
    ids=["Python", "cast", "output_type"],
)
def test_where_a_value_is_rounded(rounding, optimize):
    model = model_of(lambda x: rounding(x * x) / 1024, X, optimize=optimize)
    assert run(model, X)[0, 0] == np.inf


@either_plan
def test_an_output_is_rounded_and_its_readers_do_not_notice(optimize):
    square, root = run(model_of(lambda x: (y := x * x, np.sqrt(y)), X, optimize=optimize), X)
    assert square.dtype == np.float16 and square[0, 0] == np.inf
    np.testing.assert_array_equal(root, abs(X))


@pytest.mark.parametrize("is_known", [True, False])
def test_inside_a_branch(is_known):
    def network(x):
        predicate = (F.shape(x)[0] if is_known else x.sum()) > 0
        return F.cond(predicate, lambda: rms_norm(x), lambda: x)

    np.testing.assert_allclose(run(model_of(network, X), X), rms_norm(X.astype("f")), rtol=1e-3)


def test_across_a_shape_that_depends_on_data():
    got = run(model_of(lambda x: np.sqrt((x * x)[x > 2]), X), X)
    np.testing.assert_array_equal(got, X[X > 2])


@either_plan
def test_an_output_that_is_read_after_such_a_shape(optimize):
    def network(x):
        squares = x * x
        chosen = squares[x > 2]
        return squares, chosen, np.sqrt(chosen), np.sqrt(squares[x > 2][chosen > 9])

    squares, chosen, *roots = run(model_of(network, X, optimize=optimize), X)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(squares, X * X, strict=True)
        np.testing.assert_array_equal(chosen, (X * X)[X > 2], strict=True)
    np.testing.assert_array_equal(roots[0], X[X > 2], strict=True)
    np.testing.assert_array_equal(roots[1], X[X > 3], strict=True)


@either_plan
@pytest.mark.parametrize("size", [2, 2000])
def test_an_output_of_weights_alone_that_is_read_after_such_a_shape(size, optimize):
    graph = sr.Graph()
    chosen = F.nonzero(graph.input("x", (2,))).reshape(-1)
    for name, w in {
        "parameter": graph.parameter("w", np.full(size, 400, np.float16)),
        "constant": graph.constant(np.full(size, 400, np.float16)),
    }.items():
        graph.output(f"{name} root", np.sqrt(graph.output(name, w * w)[chosen]))
    got = sr.Model(graph, optimize=optimize).run({"x": [0.0, 1.0]})
    for name in ("parameter", "constant"):
        np.testing.assert_array_equal(got[name], np.full(size, np.inf, np.float16), strict=True)
        np.testing.assert_array_equal(got[f"{name} root"], np.float16([400]), strict=True)


@either_plan
def test_outputs_of_reductions_over_axes_that_are_fed(optimize):
    graph = sr.Graph()
    x, axes = graph.input("x", (2, 2), "float16"), graph.input("axes", (1,), "int64")
    graph.output("mean", F.reduce_mean(x * x, axes, keepdims=False))
    graph.output("most", F.reduce_max(np.sqrt(x), axes, keepdims=False))
    feeds = {"x": [[300.0, 4.0], [1.0, 2.0]], "axes": [1]}
    got, grads = sr.Model(graph, optimize=optimize).grad(feeds, of="most", wrt=["x"])
    np.testing.assert_array_equal(got["mean"], np.float16([45008, 2.5]), strict=True)
    np.testing.assert_allclose(grads["x"], np.diag(0.5 / np.sqrt([300, 2])), rtol=1e-3)


def test_a_gradient():
    graph = sr.Graph()
    graph.output("y", np.sqrt((graph.input("x", (2,), "float16") ** 2).sum()))
    _, grads = sr.Model(graph).grad({"x": [300.0, 400.0]}, of="y", wrt=["x"])
    np.testing.assert_array_equal(grads["x"], np.float16([0.6, 0.8]))


def test_a_delegate_sees_values_as_they_would_be_stored():
    seen = []
    watch = delegate(operator_did_end_computation=lambda op, tensors: seen.extend(tensors))
    model = model_of(rms_norm, X, optimize=False)
    assert np.isfinite(run(model, X, delegate=watch)).all()
    assert [tensor.dtype for tensor in seen] == [np.float16] * 4
    assert seen[0].numpy()[0, 0] == np.inf
    with pytest.raises(sr.NumericsError, match=r"Multiply.* 3 infinities"):
        run(model, X, delegate=NumericsCheck())


class Guarded(sr.ElementwiseOperator):
    def formula(self, y):
        return F.where(y > 65504, 0, y)


#: Each with NumPy's form if that is another. Their inputs overflow, underflow and round to ties.
TESTS = {
    "isinf": (np.isinf,),
    "isfinite": (lambda y: np.where(np.isfinite(y), y, 0),),
    "nan_to_num": (np.nan_to_num,),
    "a wider copy": (lambda y: np.isfinite(y.astype("float32")[::-1]),),
    "isin": (lambda y: np.isin(y, [np.inf, 1]),),
    "equal": (lambda y: y[:, None] == y,),
    "greater": (lambda y: y > 1,),
    "truth": (lambda y: np.where(y, 1, 2),),
    "any": (lambda y: y[:, None].any(1),),
    "nonzero": (np.flatnonzero,),
    "sign": (np.sign,),
    "floor": (np.floor,),
    "ceil": (np.ceil,),
    "integer": (lambda y: y[2:].astype("int32"),),
    "argmax": (np.argmax,),
    "argsort": (lambda y: np.argsort(-y, kind="stable"),),
    "heaviside": (lambda y: np.heaviside(y, 0.5),),
    "a user's formula": (Guarded(), lambda y: np.where(y > 65504, 0, y)),
    "safe_divide": (lambda y: F.safe_divide(y, 1), lambda y: np.where(np.isfinite(y), y, 0)),
}


@either_plan
@pytest.mark.parametrize("name", TESTS)
def test_a_test_sees_a_value_as_it_would_be_stored(name, optimize):
    a, b = np.float16([[300, 400, 1e-4, 3, 1.001, 1, 2], [300, 400, 1e-4, 1 / 3, 0.9995, 1, 3]])
    with np.errstate(all="ignore"):
        expected = TESTS[name][-1](a * b)
    model = model_of(lambda a, b: TESTS[name][0](a * b), a, b, optimize=optimize)
    np.testing.assert_array_equal(run(model, a, b), expected, strict=True)


def test_a_formula_finds_what_overflows_only_as_it_is_stored():
    class SafeSquare(sr.ElementwiseOperator):
        def formula(self, x):
            return F.where(abs(x * x) == np.inf, -1, x * x)

    x = np.float16([300, 2])
    assert SafeSquare()(x).tolist() == [-1, 4]
    assert F.safe_divide(x, np.float16([1e-3, 1])).tolist() == [0, 2]
    assert F.safe_reciprocal(np.float16([1e-6, 2])).tolist() == [0, 0.5]


@either_plan
def test_a_norm_behind_a_test_still_does_not_overflow(optimize):
    def norm(x):
        total = (x * x).sum(-1)
        return np.where(total > 0, np.sqrt(F.clamp(total, 1e-4)), 0)

    got = run(model_of(norm, X, optimize=optimize), X)
    np.testing.assert_allclose(got, np.linalg.norm(X.astype("f"), axis=-1), 1e-3)


def test_a_table_is_not_widened_for_a_lookup():
    graph = sr.Graph()
    table = graph.parameter("table", np.ones((1000, 8), np.float16))
    graph.output("y", table.astype("float32")[graph.input("ids", (3,), "int64")])
    model = sr.Model(graph)
    assert model.run({"ids": [1, 2, 3]})["y"].dtype == np.float32
    kept = [array for arrays in model._parameters._ready.values() for array in arrays]
    assert sum(array.nbytes for array in kept) == 16_000
