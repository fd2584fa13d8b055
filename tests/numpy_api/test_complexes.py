"""Complex arrays and `np.fft`, against NumPy and finite differences."""

# ruff: noqa: E501

import re

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
import serrano_py.functions as F
from serrano_py.graph.values import interpret
from serrano_py.numpy_api.assignment import assigned
from serrano_py.numpy_api.complexes.pairs import Complex, as_complex, is_complex
from tests.compiler.checking import model_of, normal, run
from tests.numpy_api.cases import LINES, results

#: `z` and `w` are complex and `x` is real, all (n, 4). `c` is a constant complex64 matrix.
SMOOTH = """
x * 1j; 2j - x; x + np.complex128(1j); z + x[0]; z[0] - x; z * w; z / w; x / z; z / x; 1j / x; -z; +z
z ** 3; z ** -2; z ** 0; z ** 0.5; z ** w; 2 ** z; x ** 1j; z ** 1.5; np.square(z); np.reciprocal(z)
abs(z); abs(z) ** 2; np.angle(z, deg=True); z.conj(); np.sign(z); np.sqrt(z); np.sqrt(x, dtype=complex)
np.exp(z); np.expm1(z); np.exp2(z); np.log(z); np.log1p(z); np.log2(z); np.log10(z); np.exp(1j * x)
np.sin(z); np.cos(z); np.tan(z); np.sinh(z); np.cosh(z); np.tanh(z); np.multiply.outer(z[0], x)
np.arcsin(z); np.arccos(z); np.arctan(z); np.arcsinh(z); np.arccosh(z); np.arctanh(z)
x.shape[0] * 1j * x; (2j * np.pi / x.shape[0]) ** 2 * z; np.exp(1j * x.shape[0]) * x; z * [1, 2j, 3, 4]
x @ c; c @ x.T; z @ w.T; x.dot(c); np.vdot(z, w); np.vecdot(z, w); np.outer(z, x); np.kron(z, c)
np.einsum("ij,ik,kl->jl", z, w, c); np.einsum(z, [0, 1], x, [0, 1]); np.tensordot(z, w); np.dot(z, 2j)
np.trapezoid(z, w); np.trapezoid(x, dx=1j); z.prod(); z.cumprod(0); z.prod(0, where=x > 0, initial=2j)
np.convolve(z[0], w[1]); np.correlate(z[0], w[1], "full"); np.linalg.multi_dot([z, c, c])
z.T; z.reshape(-1, 2); z[::-1, [0, 2]]; z[x > 0]; np.roll(z, 1, 0); np.tril(z); np.fft.fftshift(z)
np.concatenate([z, x]); np.stack([x[0], c[0]]); np.split(z, 2, 1)[1]; np.where(x > 0, z, 0); z.take([1])
np.where(x > 0, 1j, x); np.pad(z, 1, constant_values=2j); np.pad(z, 1, "wrap"); np.append(x, 1j)
np.broadcast_arrays(x, z[0])[0]; np.atleast_3d(z); np.select([x > 0], [z], 1j); np.insert(z, 1, 2j, 1)
z.sum(0, initial=1j); z.mean(); z.cumsum(1); np.diff(z, prepend=1); z.trace(); x.sum(dtype="D")
z.var(0); z.std(ddof=1); z.prod(1); z[0, :3].prod(keepdims=True); z.cumprod(1); np.average(z, 1, x[0] ** 2)
np.linalg.norm(z); np.linalg.norm(z, 1, 0); np.polyval([1, 2j, 3], z); np.linspace(z[0], 1j, 3)
np.linalg.solve(c + z[0], w.T); np.linalg.solve(c + z[0], x[0]); np.linalg.inv(c + z[1])
np.linalg.matrix_power(c + z[0], -3); np.array([z[0, 0], x[0, 0], 1j], like=x); z.astype(complex)
np.fft.fft(x); np.fft.fft(z, 6, 0); np.fft.ifft(z, 3); np.fft.ifft(x, norm="ortho"); np.fft.fft2(z)
np.fft.rfft(x); np.fft.rfft(x, axis=0, norm="forward"); np.fft.rfft(x, 7); np.fft.rfft(x, 2, 0)
np.fft.irfft(z); np.fft.irfft(z, 5); np.fft.irfft(z, 12, norm="ortho"); np.fft.irfft(x, x.shape[0], 0)
np.fft.hfft(z); np.fft.ihfft(x, norm="ortho"); np.fft.ifftn(z, (2, 5), (1, 0), "forward"); np.fft.ifft2(x)
np.fft.rfft2(x, norm="ortho"); np.fft.irfft2(z); np.fft.irfftn(z, (-1, -1), (0, 1)); np.fft.rfftn(x)
"""
OTHERS = """
z == w; z != z.real; np.isnan(z); np.isfinite(z); np.isclose(z, z + 1e-9); np.allclose(z, x); z.any()
np.array_equal(z, z); np.iscomplex(z); np.isreal(x); np.angle(x); z.round(1); z.astype(bool)
x.astype(complex); np.zeros_like(x, dtype=complex); np.ones_like(z); np.zeros_like(z, dtype=int)
np.ones(x.shape, "F", like=x); np.eye(3, dtype=complex, like=z); np.full((2,), 1j, like=x)
np.full_like(z, 2 + 1j); np.ones(2, like=z); np.asarray(c, like=x); x.astype(int) * 1j
x.astype("e") * 1j; np.fft.fft(x.astype("i2")); np.sqrt(x * (1 + 0j)); np.log(-1 - (x * x + 0j))
"""
C = (np.random.default_rng(1).standard_normal((4, 4, 2)) @ [1, 1j] + 4 * np.eye(4)).astype("F")


def cases(*blocks):
    return [
        text for block in blocks for line in block.strip().split("\n") for text in line.split("; ")
    ]


def evaluate(text, p):
    if isinstance(p, np.ndarray):
        z, w = p[0] + 1j * p[1], p[2] + 1j * p[3]
    else:
        z, w = Complex(p[0], p[1]), Complex(p[2], p[3])
    return eval(text, {"np": np, "F": F, "sr": sr, "z": z, "w": w, "x": p[4], "c": C})


def inputs(dtype):
    values = np.random.default_rng(0).standard_normal((5, 3, 4)).astype(dtype)
    return sr.Graph().input("p", (5, "n", 4), dtype), values


def parts_of(y):
    return [y.real, y.imag] if is_complex(y) else [y]


def interpreted(y, feeds):
    """By the operators' NumPy forms, which is quick."""
    parts = interpret(parts_of(y), feeds)
    return np.stack(parts, -1).view(y.dtype)[..., 0]


@pytest.mark.parametrize("text", cases(SMOOTH, OTHERS))
def test_values_and_types_are_numpys(text):
    p, values = inputs("float32")
    found = interpreted(evaluate(text, p), {p: values})
    np.testing.assert_allclose(found, np.asarray(evaluate(text, values)), 2e-5, 2e-5, strict=True)


@pytest.mark.parametrize("line", SMOOTH.strip().split("\n"), ids=lambda line: line.split(";")[0])
def test_a_compiled_model_and_its_saved_file(line, tmp_path):
    def parts(p):
        return tuple(x for text in line.split("; ") for x in parts_of(evaluate(text, p)))

    model, (_, values) = model_of(parts, (5, "n", 4)), inputs("float32")
    model.save(path := tmp_path / "m.onnx")
    for found in run(model, values), onnxruntime.InferenceSession(path).run(None, {"x0": values}):
        for ours, theirs in zip(found, parts(values), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split(";")[0])
def test_every_function_gives_numpys_result_or_refuses(line):
    p, values = inputs("float32")
    for text in re.sub(r"\b([xvw]) ([<>]=?) ", r"\1.real \2 ", line).split("; "):
        try:
            found = [interpreted(y, {p: values}) for y in results(text, evaluate("z", p))]
        except (sr.InputError, TypeError) as error:
            if not isinstance(error, sr.InputError):
                with pytest.raises(TypeError):
                    results(text, evaluate("z", values))
            continue
        for ours, theirs in zip(found, results(text, evaluate("z", values)), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=text, strict=True)


@pytest.mark.parametrize("line", SMOOTH.strip().split("\n"))
def test_gradients_are_finite_differences(line):
    def objective(p):
        results = [evaluate(text, p) for text in line.split("; ")]
        return sum((np.sin(y.real + 1) + np.cos(y.imag + 2)).sum() for y in results)

    p, values = inputs("float64")
    (slope,) = interpret(sr.gradients(objective(p), [p]), {p: values})
    for step in np.random.default_rng(2).standard_normal((3, *values.shape)) * 1e-7:
        wanted = (objective(values + step) - objective(values - step)) / 2
        np.testing.assert_allclose((slope * step).sum(), wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "text", ["abs(z)", "np.sqrt(z)", "z / (z * 0.5)", "np.angle(z)", "np.log(z)"]
)
def test_extremes_and_branch_cuts(text, dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny * 8, 1e-20, 1, 1e20, info.max / 4], dtype)
    sides = np.concatenate([sizes, -sizes])
    values = np.stack(np.meshgrid(sides, sides), -1)
    p = sr.Graph().input("p", values.shape, dtype)
    with np.errstate(all="ignore"):
        wanted = eval(text, {"np": np, "z": values.view(np.result_type(dtype, 1j))[..., 0]})
    found = eval(text, {"np": np, "z": Complex(p[..., 0], p[..., 1])}).eval({"p": values})
    np.testing.assert_allclose(found, wanted, 8 * info.eps)


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "sinh", "cosh", "tanh"])
def test_inverse_functions_take_numpys_side_of_a_cut(name):
    function, sizes = getattr(np, f"arc{name}"), np.array([0, 1e-9, 0.5, 1, 3, 1e9])
    values = np.stack(np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2), -1)
    p = sr.Graph().input("p", values.shape, "float64")
    with np.errstate(divide="ignore"):
        wanted = function(values.view(complex)[..., 0])
    found = interpreted(function(Complex(p[..., 0], p[..., 1])), {p: values})
    for ours, theirs in zip(parts_of(found), parts_of(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-14)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_an_inverse_tangent_holds_near_its_poles_and_far_out(dtype):
    info = np.finfo(dtype)
    z = np.array(
        [1 + 8j * info.tiny, 0.7 + 0.2j, 1.1, 30 - 0.9j * info.max, 0.9j * info.max], dtype
    )
    z = np.concatenate([z, -z])
    np.testing.assert_allclose(sr.jit(lambda z: np.arctanh(z))(z), np.arctanh(z), 8 * info.eps)


def test_a_polynomial_has_its_slope_at_zero():
    p = sr.Graph().input("p", (2,), "float64")
    y = (Complex(p[0], p[1]) ** np.arange(4) * [5, 2 + 3j, 7, 1]).sum()
    assert y.eval({"p": [0, 0]}) == 5
    assert sr.gradients(y.real, [p])[0].eval({"p": [0, 0]}).tolist() == [2, -3]


def test_a_squared_modulus_takes_no_root_and_keeps_its_derivatives():
    p = sr.Graph().input("p", (2, "n"), "float64")
    radius = abs(Complex(p[0], p[1]))
    by_p, by_radius = sr.gradients((radius**2).sum(), [p, radius])
    feeds = {"p": [[0, 3], [0, 4]]}
    assert by_radius.eval(feeds).tolist() == [0, 10]
    np.testing.assert_allclose(by_p.eval(feeds), [[0, 6], [0, 8]])
    np.testing.assert_allclose(sr.gradients(by_p.sum(), [p])[0].eval(feeds), 2)
    assert (radius**2).eval({"p": [[np.inf, 1], [np.nan, 1]]}).tolist() == [np.inf, 2]


@pytest.mark.parametrize("function", [np.sqrt, np.exp, np.sin, np.tanh, np.log, np.reciprocal])
def test_gradients_hold_on_the_axes(function):
    points = np.array([2, 2j, -2j, 1 + 1j])
    p = sr.Graph().input("p", (2, 4), "float64")
    y = function(Complex(p[0], p[1]))
    slope = sr.gradients((y.real + 2 * y.imag).sum(), [p])[0].eval(
        {"p": [points.real, points.imag]}
    )
    for found, step in zip(slope, (1e-6, 1e-6j), strict=True):
        change = (function(points + step) - function(points - step)) / 2e-6
        np.testing.assert_allclose(found, change.real + 2 * change.imag, 1e-6, 1e-8)


@pytest.mark.parametrize("index", [1, np.s_[:, ::2], ([0, 2], [1, 1])], ids=str)
@pytest.mark.parametrize("value", ["2", "1j", "x[0, 0]", "w[1, 1]"])
def test_assignment(index, value):
    p, values = inputs("float32")
    wanted = evaluate("z", values)
    wanted[index] = evaluate(value, values)
    found = assigned(evaluate("z", p), index, evaluate(value, p))
    np.testing.assert_array_equal(found.eval({"p": values}), wanted, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.graph.output('z', z)", r"\.real and \.imag"),
        ("sr.gradients(z.sum(), [x])", r"\.real or \.imag"),
        ("F.relu(z)", r"\.real and \.imag"),
        ("F.add(x, z)", r"\.real and \.imag"),
        ("z < w", "np.less: takes no complex"),
        ("x // 1j", "np.floor_divide: takes no complex"),
        ("z.max()", "np.max: takes no complex"),
        ("np.linalg.det(z)", "np.linalg.det: takes no complex"),
        ("np.linalg.norm(z, 2)", "ord=2"),
        ("z.astype(float)", r"take \.real"),
        ("z.sum(dtype=float)", r"take \.real"),
        ("np.full_like(x, 1j)", r"take \.real"),
        ("np.pad(x, 1, constant_values=1j)", r"take \.real"),
        ("np.roll(z, 1j)", "shift cannot be complex"),
        ("np.arange(3j, like=x)", "cannot be complex"),
        ("np.fft.fft2(z, axes=(0, 0))", "axis|axes"),
        ("np.fft.irfft(z, -3)", "at least 1"),
        ("np.var(z, out=np.zeros(()))", "out="),
        ("x * np.ma.array(c[0], mask=[1, 0, 0, 0])", "masked"),
        ("np.exp(z, out=np.zeros(4))", "out="),
        ("np.fft.rfft(z)", "takes a real array"),
        ("np.fft.fft(z, 0)", "at least 1"),
        ("np.fft.fft(z, axis=2)", "no axis 2"),
        ("np.fft.fft(z, norm='unit')", "norm is one of"),
    ],
)
def test_what_cannot_work_is_named(text, message):
    with pytest.raises(sr.InputError, match=message):
        evaluate(text, inputs("float32")[0])


def test_a_real_array_is_not_assigned_complex_values():
    with pytest.raises(sr.InputError, match=r"take \.real"):
        assigned(inputs("float32")[0], 0, 1j)


def test_conversions():
    p, _ = inputs("float32")
    assert [is_complex(x) for x in (p, p * 1j, [[1, 2j]], C, 1.0)] == [0, 1, 1, 1, 0]
    dtypes = [as_complex(p.graph, x).dtype.char for x in (p, C, 1j, 2, [p, p * 1j])]
    assert dtypes == ["F", "F", "D", "D", "F"]
    assert np.result_type(p, 1j) == np.result_type(p * 1j, "float32") == np.complex64


def written(x, index, value):
    if isinstance(x, np.ndarray):
        x[index] = value
        return x
    return assigned(x, index, value)


def mandelbrot(x, y):
    c = x + y[:, None] * 1j
    z, counts = np.zeros_like(c), np.zeros_like(c, int)
    for step in range(4):
        inside = abs(z) < 2
        counts = written(counts, inside, step)
        z = written(z, inside, z[inside] ** 2 + c[inside])
    return z, counts


def stockham(real, imag, radix=2, levels=4):
    y = real + 1j * imag
    small = np.exp(-2j * np.pi * np.outer(range(radix), range(radix)) / radix)
    for level in range(levels):
        done = radix**level
        turns = np.outer(range(radix), range(done)) / (radix * done)
        y = y.reshape(done, radix, -1).transpose(1, 0, 2) * np.exp(-2j * np.pi * turns)[..., None]
        y = small @ y.reshape(radix, -1)
    return y.ravel(), np.fft.fft(real + 1j * imag)


def contour_integral(a, b):
    points = np.exp(2j * np.pi * np.arange(3) / 3) * 0.7
    matrices = [sum(np.power(z, 1 - n) * (a[n] + 1j * a[n].T) for n in range(2)) for z in points]
    inverses, solutions = [*map(np.linalg.inv, matrices)], [np.linalg.solve(m, b) for m in matrices]
    return sum(inverses), sum(z * x for z, x in zip(points, solutions, strict=True))


def spectrum(x):
    z = np.fft.rfft(x * np.hanning(5))
    return z, abs(z) ** 2, np.fft.irfft(z * np.exp(1j * np.angle(z)).conj(), x.shape[1])


@pytest.mark.parametrize(
    ("program", "specs", "shapes"),
    [
        (mandelbrot, [("m",), ("n",)], [(9,), (7,)]),
        (stockham, [("n",), ("n",)], [(16,), (16,)]),
        (contour_integral, [(2, "n", "n"), ("n", "m")], [(2, 6, 6), (6, 2)]),
        (spectrum, [("m", "n")], [(3, 5)]),
    ],
)
def test_programs(program, specs, shapes):
    def parts(*arguments):
        return tuple(x for y in program(*arguments) for x in parts_of(y))

    arrays = [normal(*shape, dtype="float64", seed=seed) for seed, shape in enumerate(shapes)]
    model = model_of(parts, *(sr.TensorSpec(spec, "float64") for spec in specs))
    for ours, theirs in zip(run(model, *arrays), parts(*arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-12, strict=True)
