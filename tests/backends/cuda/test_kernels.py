"""The kernels against NumPy and ONNX Runtime, on sizes that fill no warp and no block."""

import itertools

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cuda import modules
from serrano_py.backends.scope import NATIVE
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.requirements import require
from serrano_py.scalar import numpy_form
from serrano_py.scalar.expression import FUNCTIONS, ROUNDINGS, argument, binary, cast, unary
from tests.backends.cpu.sweep import BOUNDS, worst_error
from tests.compiler.checking import assert_close, layer_norm, model_of, normal, run, softmax
from tests.operators.oracles import by_onnxruntime, forbid_numpy_forms, one_node

GPU = sr.ComputationMode.GPU
DTYPES = sorted(NATIVE, key=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    forbid_numpy_forms(monkeypatch)


def on_gpu(function, *examples, **options):
    """`function` as a model for any lengths but those that are 1."""
    specs = [sr.TensorSpec([1 if n == 1 else None for n in x.shape], x.dtype) for x in examples]
    model = model_of(function, *specs, mode=GPU, **options)
    return lambda *arrays: run(model, *arrays)


def edge_values(dtype):
    if dtype.kind == "f":
        large = [127.5, 128, 300, -129, 65504, 2**31, -(2**31), 2**63, 2**64, -1e30]
        return np.array([0, -0.0, 1e-7, 0.3, -0.5, 1, 1.5, -2.5, *large, np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
    small = [0, 1, 2, 3, 7, bits - 1, bits, 100, *([-1, -2, -7] * (dtype.kind == "i"))]
    return np.array([*small, limits.min, limits.max, limits.max - 1], dtype)


def primitives_on(a, b):
    names = ["less", "less_equal", "equal", "maximum", "minimum", "add", "multiply"]
    names += ["and", "or", "xor"] * (a.dtype.kind != "f")
    names += ["shift_left", "shift_right"] * (a.dtype.kind in "iu")
    roots = [binary(name, a, b) for name in names] + [cast(a, dtype) for dtype in DTYPES]
    if a.dtype.kind != "b":
        divisor = b if a.dtype.kind == "f" else b + (b == 0)
        roots += [
            -a,
            abs(a),
            a - b,
            a**b,
            *(binary(n, a, divisor) for n in ("divide", "remainder")),
        ]
    return roots + [unary(name, a) for name in sorted(FUNCTIONS | ROUNDINGS) if a.dtype.kind == "f"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_primitive_and_cast_on_edge_values(gpu, dtype):
    values = edge_values(dtype)
    arrays = [np.repeat(values, len(values)), np.tile(values, len(values))]
    roots = primitives_on(argument(0, dtype), argument(1, dtype))
    results = FormulaOperator(roots, input_tensors=arrays).compute(GPU)
    expected = numpy_form.evaluate(roots, arrays, arrays[0].shape)
    for root, got, wanted in zip(roots, results, expected, strict=True):
        if wanted.dtype.kind != "f" or root.primitive == "cast":
            np.testing.assert_array_equal(got.numpy(), wanted, str(root), strict=True)
        else:
            slack = 3e-6 * root.primitive.startswith("fast")
            close = np.isclose(got, wanted, 4 * np.finfo(dtype).eps, slack, equal_nan=True)
            assert close.all(), root


@pytest.mark.parametrize("name", [name for name in BOUNDS if name != "pow"])
def test_functions_meet_their_bounds(gpu, name):
    """On the stand-in this tries our own formulas with the host's C library."""
    x = np.arange(0, 2**32, 4099 if gpu.is_real else 65537).astype(np.uint32).view(np.float32)
    assert worst_error(name, x, getattr(F, name)(gpu.put(x)).get()) <= BOUNDS[name][2]


@pytest.mark.parametrize("function", [softmax, layer_norm, lambda x: np.tanh(x[::-1, ::2]) * 2])
def test_rows_of_every_size_of_team(gpu, function):
    compute = on_gpu(function, normal(2, 2))
    for rows, length in [
        (3, 0),
        (0, 5),
        (259, 1),
        (67, 5),
        (9, 127),
        (3, 131),
        (5, 511),
        (2, 2051),
    ]:
        x = normal(rows, length)
        assert_close(compute(x), function(x.astype(np.float64)))


def test_broadcasts_transposes_and_one_number_for_each_row(gpu):
    def function(a, b, c):
        y = a.transpose(2, 0, 1) * b + c
        return y - y.sum(-1, keepdims=True), y.sum(-1, keepdims=True)

    compute = on_gpu(function, normal(2, 2, 2), normal(2, 1, 1), normal(2))
    for i, j, k in [(3, 37, 5), (7, 0, 2), (2, 1030, 3)]:
        arrays = normal(i, j, k), normal(k, 1, 1), normal(j)
        assert_close(compute(*arrays), function(*arrays), 1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *itertools.product(["sum", "max"], ["float32", "int8", "uint64"]),
        *[("mean", "float16"), ("min", "bool"), ("min", "float64"), ("prod", "int32")],
    ],
)
def test_reductions_along_rows_and_columns(gpu, kind, dtype):
    compute = on_gpu(lambda x: getattr(x, kind)(1), normal(2, 2, 2, dtype=dtype))
    for shape in [(3, 1, 5), (2, 301, 9), (5, 37, 1), (1, 1031, 3), (0, 3, 2)]:
        x = (normal(*shape) * 50).astype("int64" if "int" in dtype else dtype).astype(dtype)
        got = compute(x)
        wide = x.astype(np.float64) if x.dtype.kind == "f" else x
        tolerance = {"float16": 2e-3, "float32": 1e-6}.get(dtype, 0)
        np.testing.assert_allclose(got, getattr(wide, kind)(1).astype(got.dtype), tolerance)


def test_a_long_sum_does_not_stall_and_a_nan_survives(gpu):
    x = np.full(40_001, 0.1, np.float32)
    compute = on_gpu(lambda x: (x.sum(), x.max(initial=-np.inf)), x)
    assert compute(x)[0] == np.float32(x.sum(dtype=np.float64))
    x[33_333] = np.nan
    assert np.isnan(compute(x)).all()
    assert compute(x[:0]) == (0, -np.inf)


def test_factors_are_taken_in_order(gpu):
    x = np.tile([2.0**-100, 2.0**100], 10_000)
    assert on_gpu(np.prod, x)(x) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_sign_of_a_nan_is_read(gpu, dtype):
    x = np.array([np.nan, -np.nan, 0.0, -0.0, -2], dtype)
    assert on_gpu(np.signbit, x)(x).tolist() == [False, True, False, True, True]


PRODUCTS = {
    "plain": (lambda a, b: a @ b, "mk", "kn"),
    "transposed": (lambda a, b: a.T @ b.T, "km", "nk"),
    "tall, with an epilogue": (lambda a, b: np.tanh(a @ b + 1), "imk", "kn"),
    "two batch axes": (lambda a, b: a.transpose(0, 2, 1, 3) @ b, "imjk", "jkn"),
    "a broadcast left side": (lambda a, b: a @ b, "mk", "ikn"),
    "reversed and skipping": (lambda a, b: a[::-1] @ b[:, ::2], "mk", "kn"),
    "vectors": (lambda a, b: (a @ b)[None] @ a, "mk", "k"),
    "attention": (lambda q, k: (softmax(q @ k.mT) @ k).transpose(0, 2, 1, 3), "ijmk", "ijnk"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_any_layout(gpu, name):
    function, *axes = PRODUCTS[name]
    compute = on_gpu(function, *(normal(*[2] * len(each)) for each in axes))
    for lengths in [(2, 3, 5, 7, 11), (3, 2, 1, 4, 1), (2, 2, 3, 0, 2), (2, 2, 0, 3, 2)]:
        arrays = [normal(*(lengths["ijmkn".index(a)] for a in each)) for each in axes]
        assert_close(compute(*arrays), function(*(x.astype(np.float64) for x in arrays)))


@pytest.mark.parametrize(("dtype", "error"), [("f2", 1e-3), ("f4", 1e-5), ("f8", 1e-13)])
def test_a_product_has_the_precision_of_its_type(gpu, dtype, error):
    a, b = normal(33, 257, dtype=dtype), normal(257, 65, dtype=dtype)
    got, wanted = on_gpu(lambda a, b: a @ b, a, b)(a, b), a.astype("f8") @ b.astype("f8")
    assert got.dtype == dtype
    assert abs(got - wanted).max() < error * abs(wanted).max()


def test_halves_go_to_cublas_as_they_are_and_fast_math_allows_tensor_floats(stand_in):
    a, b = normal(5, 7), normal(3, 7)
    for dtype, fast_math in [("f2", False), ("f4", False), ("f4", True)]:
        arrays = a.astype(dtype), b.astype(dtype)
        got = on_gpu(lambda a, b: a @ b.T, *arrays, fast_math=fast_math)(*arrays)
        assert_close(got, a @ b.T, 1e-2)
    calls = {name: n for name, n in stand_in.device.counts.items() if name.startswith(("ge", "la"))}
    assert calls == {"gemm float16 68": 1, "gemm float32 68": 1, "gemm float32 77": 1}


def test_a_product_of_bytes_is_exact(gpu):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (2, 5, 67), np.uint8), rng.integers(-128, 128, (67, 3), np.int8)
    model = sr.load(one_node("MatMulInteger", {"x": a}, [b]), mode=GPU)
    np.testing.assert_array_equal(model.run({"x": a})["y"], a.astype(int) @ b)


WINDOWS = {
    "conv": ("Conv", (2, 3, 9, 7), (5, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    "groups": ("Conv", (2, 6, 11), (4, 3, 3), {"group": 2, "dilations": [2]}),
    "depthwise": ("Conv", (1, 5, 6, 7), (5, 1, 3, 3), {"group": 5, "auto_pad": "SAME_UPPER"}),
    "pointwise": ("Conv", (3, 4, 5, 3), (6, 2, 1, 1), {"group": 2}),
    "volume": ("Conv", (1, 2, 4, 5, 3), (3, 2, 2, 3, 2), {"pads": [1] * 6}),
    "transposed": ("ConvTranspose", (2, 3, 4, 5), (3, 2, 3, 2), {"strides": [2, 3]}),
    "dilated transposed": ("ConvTranspose", (1, 2, 5), (2, 3, 3), {"dilations": [2]}),
    "max": ("MaxPool", (2, 3, 9, 8), None, {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}),
    "mean": (
        "AveragePool",
        (2, 3, 10),
        None,
        {"kernel_shape": [3], "strides": [2], "ceil_mode": 1},
    ),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows(gpu, name):
    kind, shape, weight, attributes = WINDOWS[name]
    feeds, fixed = {"x": normal(*shape)}, [normal(*weight)] if weight else []
    model = one_node(kind, feeds, fixed, **attributes)
    assert_close(sr.load(model, mode=GPU).run(feeds)["y"], *by_onnxruntime(model, feeds), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_convolving_vectors(gpu, dtype):
    a, v = (normal(40) * 9).astype(dtype), (normal(7) * 9).astype(dtype)
    assert_close(on_gpu(np.convolve, a, v)(a, v), np.convolve(a, v), 1e-4)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_gathers_check_every_index(gpu, dtype):
    x, indices = normal(3, 5, 7), np.array([[4, 0, 0], [2, 4, 1]], dtype)
    compute = on_gpu(lambda x, i: F.gather(x, i, axis=1), x, indices)
    for bad in (5, np.iinfo(dtype).max):
        with pytest.raises(
            sr.InputError, match=r"index \d+ is out of range for an axis of length 5"
        ):
            compute(x, np.where(indices == 2, bad, indices).astype(dtype))
    with pytest.raises(sr.InputError, match="an axis of length 0"):
        compute(x[:, :0], indices)
    indices = indices if dtype == "uint64" else indices - 3
    np.testing.assert_array_equal(compute(x, indices), x[:, indices])


def test_classes_and_requirements_are_checked_on_the_device(gpu):
    def checked(x, labels):
        return require(x, x > -9, "x is too low.") * CheckedClassOperator(5, "label")(labels)

    x, labels = normal(3), np.array([4, 0, 2], "int32")
    compute = on_gpu(checked, x, labels)
    with pytest.raises(sr.InputError, match="the label -1 is not from 0 to 4"):
        compute(x, labels - 1)
    with pytest.raises(sr.InputError, match="x is too low"):
        compute(x - [0, 99, 0], labels)
    assert_close(compute(x, labels), x * labels)


def test_a_range_and_a_scatter_that_adds_stay_on_the_device(gpu):
    def function(x, indices, updates):
        return F.scatter_nd(x, indices, updates, "add") + F.range(F.shape(x)[-1]).astype(x.dtype)

    arrays = normal(3, 4, 5), np.array([[0, 1], [-1, 3], [0, 1]]), normal(3, 5)
    expected = arrays[0] + np.arange(5)
    np.add.at(expected, tuple(arrays[1].T), arrays[2])
    assert_close(on_gpu(function, *arrays)(*arrays), expected)


def test_so_does_the_gradient_of_a_gather_in_float16(gpu):
    x, indices = np.zeros((3, 2), np.float16), np.array([2, 0, 2])
    got = on_gpu(lambda x, i: sr.gradients(x[i].sum(), [x])[0], x, indices)(x, indices)
    assert got.tolist() == [[1, 1], [0, 0], [2, 2]]


def test_an_integer_zero_divisor_is_refused(gpu):
    a = np.arange(1000)
    compute = on_gpu(F.divide, a, a)
    with pytest.raises(sr.InputError, match="an integer was divided by zero"):
        compute(a, a - 777)
    np.testing.assert_array_equal(compute(a, a % 7 + 1), a // (a % 7 + 1))


@pytest.mark.parametrize(
    ("capability", "start"), [(75, b"\x7fELF"), (90, b"\x7fELF"), (990, b"//")]
)
def test_old_and_new_devices_get_code(stand_in, capability, start):
    source = 'extern "C" __global__ void k(f16* y) { *y = f16(team_total<Sum>(f64(*y), 64)); }'
    nvrtc = stand_in.cupy.cuda.nvrtc
    assert modules.machine_code(nvrtc, source, capability).startswith(start)
    with pytest.raises(sr.DeviceError, match='identifier "lost" is undefined'):
        modules.machine_code(nvrtc, source.replace("64)", "lost)"), capability)
