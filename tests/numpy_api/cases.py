"""NumPy code, a line to a test. `x` is (n, 4), `v` its first column and `w` its first row.

NumPy itself gives what is expected. The ufuncs' lines are made from the table, and a test holds
the others to reaching every entry of it.
"""

# ruff: noqa: E501

import functools

import numpy as np

from serrano_py.numpy_api.ufuncs import UFUNCS

FAMILIES = {}

FAMILIES["creation"] = """
np.array(v, ndmin=3, order="F", like=x); np.ascontiguousarray(x.T, like=x); np.ascontiguousarray(w[0], "f8", like=x); np.zeros((2, 3), order="F", like=x); np.diagflat(x[:, :2], 1)
np.array([v, v], like=x); np.asarray(x, "f8", like=x); np.asarray([1, 2], like=x); np.zeros(3, like=x)
np.ones(x.shape, "i4", like=x); np.full(x.shape, w, like=x); np.empty(2, like=x).shape[0] * x
np.zeros_like(x); np.ones_like(x, bool, shape=(x.shape[0], 2)); np.full_like(x, 2.5); np.full_like(x, w)
np.arange(x.shape[0], like=x); np.arange(1, x.shape[0], 0.5, like=x); np.eye(x.shape[0], 3, 1, like=x)
np.identity(x.shape[0], "f4", like=x); np.tri(x.shape[0], k=-1, like=x); np.tril(x); np.triu(x, 1); np.tril(v)
np.diag(v); np.diag(v, -1); np.diag(x, 1); np.meshgrid(v, w); np.meshgrid(v, w, v, indexing="ij", sparse=True)
np.linspace(w[0], w[1], 5); np.linspace(v, 9, 4, False, True, axis=1); np.linspace(0, v.sum(), x.shape[0]); np.vander(v, 3); np.logspace(w[0], 1, 3)
np.arange(-3, x.shape[0], 0.5, int, like=x); np.logspace(0, w[0], 3, False, [2, 3]); np.diag(w, x.shape[0] - 3)
"""

FAMILIES["elementwise"] = """
np.astype(x, "float32"); x.astype(np.result_type(x, 1.0, x.shape[0])); x * np.can_cast(v, "f4")
x * np.isrealobj(x) * (not np.iscomplexobj(x)); np.real(x); x.real; np.imag(x); x.imag; x.conj(); np.angle(x); np.iscomplex(x); np.isreal(x)
np.clip(x, -1, 1); x.clip(min=w); x.clip(None, 300); np.round(x, 1); x.round(); np.around(x % 11 * 9, -1)
np.isposinf(x); np.isneginf(x); np.nan_to_num(x, nan=2, neginf=-7); np.nan_to_num(x) > 9
np.isclose(x, w, atol=0.5); np.isclose(1, x); np.isclose(x, x, equal_nan=True); np.allclose(x, x)
np.select([x > 1, x < 0], [x, 2 * x], 7); np.select([v > 0], [1.5]); np.sinc(x); np.polyval(w, x)
np.where(x > 0, 7, -7).astype("i4") >> 1; np.where(x > 0, 7, -7) << 2; 3 << (x > 0); 64 >> (x > 0); divmod(7, w + 9)
np.add.outer(v, w); np.multiply(x, 2, dtype="float64"); np.hypot(x.shape[0], 2) * x; divmod(x, 3); np.array_equal(x, x); np.array_equal(v, v[1:], True); np.array_equal(x, w)
x > -1; 2**64 <= x; x == x.shape[0] * 100; x / 300; x < np.uint64([0, 1, 2**63, 2**64 - 1]); np.isclose(x, 300); x.clip(-x.shape[0] * 100, 300)
+x; abs(x); x**0.5; np.power(x, 0.5); (x > 0) // True; (x > 0) % np.True_; np.signbit(-x); x.astype("f4") // -np.inf
"""

FAMILIES["fft"] = """
np.fft.fft(x).imag; np.fft.ifft(x, 6, 0, "ortho").real; np.fft.rfft(v).imag; np.fft.irfft(x, 5); np.fft.hfft(x); np.fft.ihfft(x).imag
np.fft.fft2(x).real; np.fft.ifft2(x).imag; np.fft.rfft2(x).imag; np.fft.irfft2(x); np.fft.irfft(np.fft.rfft(v), v.shape[0])
np.fft.fftn(x, (2, 5), (1, 0)).imag; np.fft.ifftn(x, norm="forward").real; np.fft.rfftn(x, axes=[0]).real; np.fft.irfftn(x, (-1, -1), (0, 1))
x.__array_namespace__().fft.fftfreq(v.shape[0] + 1, 0.5); x.__array_namespace__().fft.rfftfreq(v.shape[0] + 1)
"""

FAMILIES["indexing"] = """
np.take(x, [0, -1, 0], 1); x.take([[1, 2]]); np.take(v, [9, -7], mode="wrap"); np.take(v, [9, -7], mode="clip")
np.take_along_axis(x, np.array([[3, 0, -1]]), 1); np.choose((x > 0) * 1, [w, 5]); np.delete(x, [0, -1], 1)
np.diagonal(x); x[None].diagonal(-1, 2, 1); np.linalg.diagonal(x, offset=1); np.delete(v, slice(0, None, 2))
np.argwhere(x > 0); x.nonzero(); np.flatnonzero(x); np.where(x > 0); np.where(x > 0, x, 0); x[x > 0]
np.compress(v > 0, x, 0); x.compress([True, False, True], 1); np.extract(x > 0, x); np.unravel_index(x.argmax(), x.shape)
np.choose(x[:, :1] > 0, x.T[:2]); np.delete(x, (0, 2), 1); np.delete(v, v > 0); np.where(v > 0, [v, v], 1); x[:, [(w > 0).sum() - 1, 0]]
"""

FAMILIES["grids"] = """
x.__array_namespace__().indices(x.shape); x.__array_namespace__().indices((2, x.shape[0]), "f4", True); x[np.ix_(v > 0, [0, 2])]; np.ix_(w.argsort(stable=True), [])
np.diag_indices_from(np.outer(v, v)); np.tril_indices_from(x); np.triu_indices_from(x, 1); np.ravel_multi_index(x.nonzero(), x.shape)
np.ravel_multi_index((w.argsort(stable=True) * 3 - 4, 7), (3, 5), "wrap", "F"); np.ravel_multi_index((w.argsort(stable=True) * 3 - 4, [[7], [1]]), (3, 5), "clip")
"""

FAMILIES["joining"] = """
np.block([[x, v[:, None]], [w, 1]]); np.block([v, 2.5]); np.block([[[v]], [[v]]]); np.block([[x], [np.eye(4)]]); np.resize(x, (3, 5)); np.resize(w, x.shape[0]); np.resize(w[:0], 2)
np.concatenate([x, x > 0, np.ones((1, 4), "f4")]); np.concatenate((x, w), None); np.append(v, 1)
np.stack([v, 2 * v], -1, dtype="f8"); np.vstack([x, w]); np.hstack([v, 1.0]); np.hstack([x, x])
np.dstack([x, x]); np.column_stack([v, x]); np.append(x, [[1, 2, 3, v.sum()]], 0); np.unstack(x, axis=1)
np.split(x, 2, 1); np.split(x, [1, 3]); np.array_split(x, 3); np.hsplit(x, [1]); np.vsplit(np.tile(x, (2, 1)), 2)
np.tile(v, 2); np.tile(w, (x.shape[0], 1)); x.repeat(2); np.repeat(x, 3, 0); np.repeat(x, [1, 0, 2, 3], 1)
np.repeat(v, (v > 0) * 2); np.repeat(w[None], x.shape[0], 0); np.repeat(v, [2])
np.pad(x, 1); np.pad(x, ((1, 0), (0, 2)), constant_values=((1, 2), (3, 4))); np.pad(v, (2, 1), "edge")
np.pad(x, (7, 9), "reflect"); np.pad(x, [[6], [9]], "symmetric"); np.pad(x, np.array([6, 0]), mode="wrap")
np.insert(v, 1, [7, 8]); np.insert(x, -1, w, 0); np.insert(x, [3, 0, 3], 5, 1); np.insert(x, 4, v, 1)
np.insert(v, slice(None, None, -2), 9); np.insert(v, [], 9); np.repeat(w, 0); np.concatenate([v, 1], None); np.pad(v, 1, constant_values=-1)
np.insert(x, [0, 2, 4], w[:3], 1); np.insert(x, [-3, -1], 5, 1); np.delete(x, [-4, -1], 1); np.delete(v, 1); x[:2, None][:, 0, np.arange(4) != 1]; np.outer(w, w)[np.eye(4, dtype=bool)]
np.pad(x, (1, 2), "mean"); np.pad(v, 1, "maximum"); np.pad(v, (0, 2), "minimum"); np.pad(v, 1, "median"); np.pad(x, (3, 2), "linear_ramp"); np.pad(v, 1, "empty")[1:-1]
"""

FAMILIES["norms"] = """
np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True); np.linalg.norm(v, 3); np.linalg.norm(x, 1); np.linalg.norm(x, -np.inf)
np.linalg.vector_norm(x, ord=np.inf, axis=0); np.linalg.vector_norm(x, ord=0); np.linalg.matrix_norm(x[None])
np.linalg.norm(v, -1); np.linalg.norm(x, "f"); np.linalg.norm(x, -1, (1, 0), True); np.linalg.vector_norm(x, ord=0.5, axis=(1, 0))
"""

FAMILIES["factorizations"] = """
np.linalg.solve(square, w); np.linalg.solve(square, x[..., None]); np.linalg.inv(square[::-1]); np.linalg.det(square[::-1][None])
np.linalg.solve(x @ x.T + np.eye(x.shape[0], like=x), v); np.linalg.cholesky(x @ x.T + np.eye(x.shape[0], like=x))
np.linalg.slogdet(square[[1, 0, 2, 3]]); np.linalg.cholesky(square); np.linalg.cholesky(square, upper=True)
np.linalg.matrix_power(square, 3); np.linalg.matrix_power(square, 0); np.linalg.matrix_power(square, -2)
np.linalg.eigvalsh(square - 3, "U"); abs(np.linalg.eigh(square[None, :3, :3]).eigenvectors); np.linalg.svdvals(x[:, :3])
tuple(map(abs, np.linalg.svd(x[:, :2], False))); np.linalg.svd(square[:2]).Vh[2:] @ square[0]; np.linalg.pinv(x.T[:3])
np.linalg.lstsq(x[:, :2], x[:, 3]); np.linalg.matrix_rank(x[:, [0, 1, 0]]); np.linalg.norm(square, 2); np.linalg.matrix_norm(square, ord="nuc")
tuple(map(abs, np.linalg.qr(square[:3]))); abs(np.linalg.qr(np.vstack([square, x])[:, :2], "r")); abs(np.linalg.qr(square[:, :2], "complete").Q[:, :2])
np.polyfit(np.cumsum(v**2 + 1), v, 1); np.polyfit(np.arange(4.0) + w / 9, square, 2, 1e-9, w=w * w + 1); np.linalg.det(x[:, :3].T @ x[:, 1:])
np.linalg.pinv(square - 3, hermitian=True); np.linalg.pinv(square * 1.0, rtol=None); np.linalg.pinv(square[None], [0.3]); np.linalg.lstsq(square, w, -1)[:3]
np.linalg.svd(np.tril(square) - 3, compute_uv=False, hermitian=True); np.linalg.matrix_rank(v); np.linalg.matrix_rank(square, 2.5, True); np.linalg.matrix_rank(x, rtol=0.3)
"""

FAMILIES["products"] = """
x.T @ v; np.dot(x, w); x.dot(x.T); np.dot(x[None], x.T[None]); np.dot(x, v.sum()); np.inner(x, x); np.vdot(x, x); np.outer(x, w)
np.tensordot(x, x); np.tensordot(x, x, (0, 0)); np.tensordot(v, w, 0); np.linalg.tensordot(x, w, axes=1); np.linalg.matmul(x, w)
np.vecdot(x, w); np.linalg.vecdot(x, x, axis=0); np.kron(x, w); np.linalg.multi_dot([x.T, x, w]); np.linalg.outer(v, w)
np.einsum("ij,kj->ik", x, x); np.einsum("...j,j", x, [1, 2, 3, 4], optimize=True); np.einsum("ii", x.T @ x)
np.cross(x[:, :3], w[1:]); np.linalg.cross(x.T[:3], x.T[1:], axis=0); x.trace(); np.linalg.trace(x, offset=1)
(x > 0) @ (w > 0); np.vecdot(x, x, axis=0, keepdims=True); x * x.itemsize; round(x.shape[0] / 2) * x
np.einsum(x, [..., 30], x, [1, 30], [1, ...]); np.einsum(x, [27, 0]); np.outer(v, np.int16([300])); np.kron(np.uint16([300]), v)
"""

FAMILIES["reductions"] = """
x.sum(); np.sum(x, (0, 1), "f8", keepdims=True); x.sum(1, initial=2, where=x > 0); x.prod(0); np.prod(x, 1, where=x > 0)
x.mean(); np.mean(x, 0, keepdims=True); x.mean(1, where=x > 0); x.max(); np.amin(x, 0); np.ptp(x, 1)
np.max(x, 0, initial=0); x.min(1, initial=1, where=x > 0); np.count_nonzero(x); np.count_nonzero(x > 0, 0)
x.any(0); np.all(x > 0, 0, keepdims=True); np.all(x, where=x > 0); x.argmax(); np.argmin(x, keepdims=True); x.argmin(0)
x.cumsum(); np.cumsum(x, 0, "f8"); x.cumprod(1); np.cumprod(x, 0)
np.cumulative_sum(x, axis=0, include_initial=True); np.cumulative_prod(w, include_initial=True)
np.add.reduce(x); np.multiply.reduce(x, 1); np.maximum.reduce(x); np.minimum.reduce(x, None); np.logical_or.reduce(x)
np.logical_and.reduce(x, 1); np.add.accumulate(x); np.multiply.accumulate(w); np.maximum.accumulate(x); np.minimum.accumulate(x, 1)
np.prod(x, (1, 0), initial=2, keepdims=True); np.prod(x.reshape(-1, 2, 2), (0, 2)); v.sum().sum(0); v.sum().argmax(-1); v.sum().cumprod(0)
np.add.reduce(x, initial=3, where=w > 0); np.maximum.reduce(x, 1, initial=1, where=x < 2); np.logical_and.reduce(x, initial=False)
"""

FAMILIES["shapes"] = """
x.reshape(np.shape(x)[::-1]); x * np.ndim(x) * np.size(x) * np.size(x, 0); np.copy(x); x.copy()
np.reshape(x, (2, -1)); x.reshape(2, -1, order="F"); x.flatten(); np.ravel(x, "F"); x.mT
np.transpose(x[None], (1, 2, 0)); np.matrix_transpose(x); np.linalg.matrix_transpose(x[None])
x[None].swapaxes(0, -1); np.moveaxis(x[None], (0, 1), (2, 0)); w[None, :, None].squeeze()
np.squeeze(x[:, :1], 1); np.expand_dims(x, (0, -1)); np.atleast_1d(v.sum(), x); np.atleast_2d(v)
np.atleast_3d(v, x, v.sum()); np.broadcast_to(w, x.shape); np.broadcast_arrays(v[:, None], w, 1)
np.flip(x); np.flip(x, 0); np.flipud(x); np.fliplr(x); np.rot90(x); np.rot90(x, -1)
np.roll(x, 3); np.roll(x, (1, -6), (0, 1)); np.roll(x, 7, 0); np.fft.fftshift(x); np.fft.ifftshift(v)
"""

FAMILIES["signals"] = """
np.ediff1d(x); np.ediff1d(v, w, w[0])
np.diff(x); np.diff(x, 2, 0); np.diff(v, prepend=0, append=w); np.trapezoid(x, dx=0.5); np.trapezoid(x, v, axis=0)
np.lib.stride_tricks.sliding_window_view(x, 2, 0); np.lib.stride_tricks.sliding_window_view(x, (2, 3))
np.gradient(x); np.gradient(v, 0.5); np.gradient(x, [0, 1, 3, 7], axis=1)
np.convolve(v, w); np.convolve(v, w, "same"); np.convolve(w, v, "valid"); np.convolve(v, [0.5, 0.5], "same")
np.correlate(v, w); np.correlate(v, w, "same"); np.correlate(w, v, "same"); np.correlate(v, w, "full")
np.interp(x, [-1, 0, 2], [3, 1, 2]); np.interp(x, [-1, 0, 0.5, 1], w, -5, 5); np.interp(0.1, np.sort(w) + np.arange(4), w)
np.unwrap(x * 3.0); np.unwrap(np.sort(x) * 3); np.unwrap(v * 3.0, 2, period=2.5)
np.gradient(x, [0, 2, 4, 6], axis=1); np.gradient([1, 4, 2, 8], np.arange(4) + np.tanh(w * 1.0) / 4); np.trapezoid(x.T, dx=[[1], [2], [4]], axis=0)
np.interp([1, 1.5, 2, 4], [1, 2, 3, 4], w); np.interp(x, [1], [2]); np.convolve([0.5, 0.5], v, "valid"); np.unwrap(np.where(x > 0, 4, -3) * [1, 2, 3, 4], period=6)
"""

FAMILIES["sorting"] = """
np.sort(x); np.sort(x, 0); np.sort(x, None); x.argsort(0, kind="stable"); np.lexsort((v, v > 0))
np.partition(x, 2)[:, 2]; np.take_along_axis(x, x.argpartition(1), 1)[:, 1]; np.isin(x, w); np.isin(v, [1, 2], invert=True)
np.searchsorted(np.sort(v), x); np.sort(w).searchsorted(v, "right"); np.searchsorted(w, 1, sorter=np.argsort(w))
np.digitize(x, [-1, 0, 1]); np.digitize(x, [2, 1, 0], right=True)
np.unique(x); np.unique(x, True, True, True); np.unique(x > 0, False, True, True, 0); np.sort(np.unique_values(x))
np.unique_all(x).counts; np.unique_counts(v); np.unique_inverse(v).values
np.union1d(v, w); np.setdiff1d(x, w); np.intersect1d(x, w)
np.digitize(v, np.sort(w)[::-1]); np.unique(x, axis=0); np.unique(v, axis=0); np.isin(x, [-1, 2**63 - 2, 1]); np.partition(v, [0, -2])[-2]
"""

FAMILIES["statistics"] = """
x.var(); np.var(x, 0, ddof=1, keepdims=True); x.std(1); np.std(x, 0, correction=1); np.std(x, where=x > 0)
np.average(x); np.average(x, 1, [1, 2, 3, 4], True); np.average(x, weights=np.ones_like(x) * 2)
np.median(x); np.median(x, 0, keepdims=True); np.median(x.T[None], (0, 2)); np.nanmedian(x, 0)
np.quantile(x, 0.3); np.percentile(x / 2, [10, 50, 100], 0, keepdims=True); np.quantile(v, 0.4, method="lower")
np.percentile(x, 35, 1, method="higher"); np.quantile(x, [0.5], 1, method="nearest"); np.nanquantile(x / 2, 0.3, 0); np.nanpercentile(v, 70)
np.nansum(x, 0); np.nanprod(x, 1); np.nancumsum(x); np.nancumprod(x, 1); np.nanmean(x, 0); np.nanvar(x, 0, ddof=1)
np.nanstd(x, 1); np.nanmax(x, 0); np.nanmin(x, 1, keepdims=True); np.nanargmax(v); np.nanargmin(x)
np.nansum(x, 0, initial=1, where=w > 0); np.nanmean(x, where=x != 1); np.nanvar(x, 1, mean=1, correction=1); np.nanmin(x, 0, initial=1, where=x > 0)
np.var(x, 0, mean=w); np.average(x, 0, returned=True); np.average(x[None], (2, 0), [[1], [2], [3], [4]]); np.histogram_bin_edges(x, 2, (1, 1))
np.cov(x.T); np.cov(v); np.cov(v, v**2, ddof=0); np.cov(np.vstack([x, w, w**2]), fweights=[1, 2, 1, 3], aweights=[1, 2, 3, 4]); np.corrcoef(x, rowvar=False)
np.bincount(w > 0, w, 3); np.histogram(x, 3); np.histogram(x, [-1, 0, 2, 3], weights=np.clip(x * 1, -9, 9)); np.histogram(x, 4, (-2, 2), density=True); np.quantile(v / 2, 0.4, method="midpoint"); np.bincount((v > 0) * 2)
"""


def _of_ufunc(ufunc):
    operands = ["x", "w[::-1]"][: ufunc.nin]
    if not any(types.startswith("d") for types in ufunc.types):
        operands = [f"({each} > 0) * np.int32(5)" for each in operands]
    return f"np.{ufunc.__name__}({', '.join(operands)})"


_UFUNCS = [_of_ufunc(ufunc) for ufunc in UFUNCS]
FAMILIES["ufuncs"] = "\n".join("; ".join(_UFUNCS[i : i + 6]) for i in range(0, len(_UFUNCS), 6))

#: Each line, and the family that it tests.
LINES = {line: name for name, lines in FAMILIES.items() for line in lines.strip().split("\n")}

_DERIVED = {
    "v": lambda x: x[:, 0],
    "w": lambda x: x[:1].sum(0, x.dtype),  # which is there even if x is empty
    "square": lambda x: x.T @ x + np.eye(4, dtype=x.dtype),
}


@functools.cache
def _compiled(text):
    return compile(text, text, "eval")


def results(text, x):
    """What one expression gives for an array or a symbol, as a list."""
    code = _compiled(text)
    names = {name: derive(x) for name, derive in _DERIVED.items() if name in code.co_names}
    found = eval(code, {"np": np, "x": x, **names})
    return list(found) if isinstance(found, list | tuple) else [found]
