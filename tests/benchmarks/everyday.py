"""The rows of the wide table: everyday operations, as a user of each library would write them.

Every form of a row computes a new array. Where NumPy or PyTorch would return a view, it is copied.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional as nn

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as ops

MILLION = 1_000_000
SQUARE, POINTS, IMAGE = (1500, 1500), (MILLION, 3), (1080, 1920, 3)


class Row(NamedTuple):
    title: str
    #: Each makes one input from a random generator.
    inputs: list[Callable]
    #: A function of a namespace and the inputs. It serves whichever library has no form below.
    generic: Callable
    #: The function in `F` and the operator, if one alone does the work.
    eager: tuple[Callable, sr.Operator] | None = None
    symbols: Callable | None = None
    torch: Callable | None = None
    jax: Callable | None = None


def both(function, operator, **settings):
    return partial(function, **settings), operator(**settings)


def einsum(equation):
    return partial(F.einsum, equation), ops.EinsumOperator(equation)


def normal(*shape, dtype=np.float32):
    return lambda rng: rng.standard_normal(shape, dtype)


def positive(*shape):
    return lambda rng: rng.random(shape, np.float32) + 0.5


def integers(limit, *shape, dtype=np.int64):
    return lambda rng: rng.integers(0, limit, shape, dtype)


def then(make, change):
    return lambda rng: change(make(rng))


def positive_definite(count, size):
    return then(normal(count, size, size, dtype=np.float64), lambda a: a @ a.mT + np.eye(size))


def softmax(xp, x):
    powers = xp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def standardized(xp, x, axis):
    return (x - x.mean(axis, keepdims=True)) / xp.sqrt(x.var(axis, keepdims=True) + 1e-5)


def largest_ten(xp, x):
    return np.sort(np.partition(x, -10)[:, -10:])[:, ::-1]


def max_pool(xp, x):
    rows = xp.maximum(x[:, :, ::2], x[:, :, 1::2])
    return xp.maximum(rows[..., ::2], rows[..., 1::2])


def correlated(xp, x, weight):
    """As a sum of shifted slices, which for one channel beats the peers' own convolutions."""
    lengths = np.subtract(x.shape, weight.shape) + 1
    taps = np.ndindex(*weight.shape)
    return sum(weight[tap] * x[tuple(map(slice, tap, lengths + tap))] for tap in taps)


def spectra(xp, x, window):
    frames = sliding_window_view(x[..., 0], len(window), 1)[:, ::128]
    return np.fft.rfft(frames * window)[..., None].view(np.float32)


def torch_spectra(x, window):
    bins = torch.stft(x[..., 0], len(window), 128, window=window, center=False, return_complex=True)
    return torch.view_as_real(bins.mT)


def jax_spectra(x, window):
    starts = np.arange(0, x.shape[1] - len(window) + 1, 128)
    bins = jnp.fft.rfft(x[:, starts[:, None] + np.arange(len(window)), 0] * window)
    return jnp.stack([bins.real, bins.imag], -1)


def recurrence(title, inputs, step):
    """`step(xp, state, x, *weights)` gives the next state, for each row x of the first input."""

    def in_python(xp, xs, *weights):
        states = [xp.zeros_like(xs[0])]
        for x in xs:
            states.append(step(xp, states[-1], x, *weights))
        return xp.stack(states[1:])

    def scanned(scan, xp, xs, *weights):
        return scan(lambda h, x: (step(xp, h, x, *weights),) * 2, xp.zeros_like(xs[0]), xs)[1]

    symbols, traced = partial(scanned, F.scan, np), partial(scanned, lax.scan, jnp)
    return Row(title, inputs, in_python, symbols=symbols, jax=traced)


def gradient(title, inputs, loss, by_hand, torch_loss=None):
    """The gradient of `loss(xp, *inputs)` for the first input. NumPy's is worked out `by_hand`."""

    def symbols(first, *others):
        return sr.gradients(loss(np, first, *others), [first])[0]

    def autograd(first, *others):
        first = first.detach().requires_grad_()
        return torch.autograd.grad((torch_loss or partial(loss, torch))(first, *others), first)[0]

    traced = jax.grad(partial(loss, jnp))
    return Row(title, inputs, by_hand, symbols=symbols, torch=autograd, jax=traced)


def cross_entropy(xp, logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    chosen = xp.take_along_axis(shifted, labels[:, None], 1)
    return xp.log(xp.exp(shifted).sum(1)).sum() - chosen.sum()


def cross_entropy_slope(xp, logits, labels):
    slope = softmax(np, logits)
    slope[np.arange(len(labels)), labels] -= 1
    return slope


def layer_slope(xp, weight, x):
    y = np.tanh(x @ weight)
    return x.T @ (1 - y * y)


def lookup_slope(xp, table, ids, upstream):
    slope = np.zeros_like(table)
    np.add.at(slope, ids, upstream)
    return slope


ADD = both(F.add, ops.AddOperator)
MATMUL = both(F.matmul, ops.MatMulOperator)


def added(title, *inputs):
    return Row(title, [*inputs], lambda xp, a, b: a + b, ADD)


def product(title, *inputs):
    return Row(title, [*inputs], lambda xp, a, b: a @ b, MATMUL)


def summed(title, make, axis):
    eager = both(F.reduce_sum, ops.ReduceSumOperator, axes=[axis])
    return Row(title, [make], lambda xp, x: x.sum(axis), eager)


FAMILIES = {
    "Short axes": [
        added("Shift 1M points in 3-D", normal(*POINTS), normal(3)),
        Row(
            "Lengths of 1M points in 3-D",
            [normal(*POINTS)],
            lambda xp, x: xp.linalg.norm(x, axis=1),
        ),
        Row(
            "Softmax over 5 classes, 400,000 rows",
            [normal(400_000, 5)],
            softmax,
            both(F.softmax, ops.SoftmaxOperator),
            torch=partial(torch.softmax, dim=1),
        ),
        Row(
            "Normalize a 1080p image of bytes",
            [integers(256, *IMAGE, dtype=np.uint8), normal(3), positive(3)],
            lambda xp, image, mean, scale: (image - mean) * scale,
        ),
    ],
    "Strided feeds": [
        added("Add Fortran-order arrays, 1500²", *[then(normal(*SQUARE), np.transpose)] * 2),
        added(
            "Add a transposed array, 1500²", normal(*SQUARE), then(normal(*SQUARE), np.transpose)
        ),
        Row(
            "exp of every other column, 1500²",
            [then(normal(1500, 3000), lambda x: x[:, ::2])],
            lambda xp, x: xp.exp(x),
            both(F.exp, ops.ExpOperator),
        ),
        summed("Row sums of a crop, 1500²", then(normal(2000, 2000), lambda x: x[:1500, :1500]), 1),
    ],
    "Reductions": [
        summed("Sum of 4M floats", normal(4 * MILLION), 0),
        summed("Column sums, 40,000 x 100", normal(40_000, 100), 0),
        Row(
            "Argmax of rows, 4000 x 1000",
            [normal(4000, 1000)],
            lambda xp, x: x.argmax(1),
            both(F.argmax, ops.ArgMaxOperator, axis=1, keepdims=False),
        ),
        Row(
            "Standardize columns, 50,000 x 40",
            [normal(50_000, 40)],
            partial(standardized, axis=0),
            torch=lambda x: nn.batch_norm(x, None, None, training=True),
        ),
        Row(
            "Count values above a limit, 4M",
            [normal(4 * MILLION)],
            lambda xp, x: xp.count_nonzero(x > 1),
        ),
        Row(
            "Running sum of 2M floats",
            [normal(2 * MILLION)],
            lambda xp, x: x.cumsum(0),
            both(F.cumsum, ops.CumSumOperator),
        ),
    ],
    "Moves": [
        Row(
            "Transpose, 1500²",
            [normal(*SQUARE)],
            lambda xp, x: x.T.copy(),
            both(F.transpose, ops.TransposeOperator),
            torch=lambda x: x.T.contiguous(),
        ),
        Row(
            "Channels first, a 1080p image of bytes",
            [integers(256, *IMAGE, dtype=np.uint8)],
            lambda xp, x: x.transpose(2, 0, 1).copy(),
            both(F.transpose, ops.TransposeOperator, perm=[2, 0, 1]),
            torch=lambda x: x.permute(2, 0, 1).contiguous(),
        ),
        Row(
            "Concatenate columns, 2 x 20,000 x 50",
            [normal(20_000, 50)] * 2,
            lambda xp, a, b: xp.concatenate([a, b], 1),
            (lambda a, b: F.concat([a, b], 1), ops.ConcatOperator(1)),
        ),
        Row(
            "Pad by reflection, 1500²",
            [normal(*SQUARE)],
            lambda xp, x: xp.pad(x, 8, "reflect"),
            both(F.pad, ops.PadOperator, pads=[8] * 4, mode="reflect"),
            torch=lambda x: nn.pad(x[None], [8] * 4, "reflect")[0],
        ),
        Row(
            "Look up 30,000 rows of 64",
            [normal(50_000, 64), integers(50_000, 30_000)],
            lambda xp, table, ids: xp.take(table, ids, 0),
            both(F.gather, ops.GatherOperator),
            torch=lambda table, ids: table.index_select(0, ids),
        ),
    ],
    "Products": [
        product("Square, 512³", normal(512, 512), normal(512, 512)),
        product("Matrix and vector, 2000²", normal(2000, 2000), normal(2000)),
        product("Thin: 1M x 3 by 3 x 3", normal(*POINTS), normal(3, 3)),
        product("Deep: 16 x 100,000 by 100,000 x 16", normal(16, 100_000), normal(100_000, 16)),
        product("int32, 256³", *[integers(100, 256, 256, dtype=np.int32)] * 2),
        Row(
            "Row-wise dots, 20,000 x 100",
            [normal(20_000, 100)] * 2,
            lambda xp, a, b: xp.einsum("ij,ij->i", a, b),
            einsum("ij,ij->i"),
        ),
    ],
    "Sorts and searches": [
        Row(
            "Sort 500,000 floats",
            [normal(500_000)],
            lambda xp, x: xp.sort(x),
            torch=lambda x: x.sort().values,
        ),
        Row(
            "Stable argsort of rows, 2000 x 200",
            [normal(2000, 200)],
            lambda xp, x: xp.argsort(x, stable=True),
        ),
        Row(
            "Top 10 of rows, 200 x 10,000",
            [normal(200, 10_000)],
            largest_ten,
            both(F.top_k, ops.TopKOperator, k=10),
            symbols=lambda x: F.top_k(x, 10),
            torch=lambda x: x.topk(10),
            jax=lambda x: lax.top_k(x, 10),
        ),
        Row(
            "Median of 500,001 floats",
            [normal(500_001)],
            lambda xp, x: xp.median(x),
        ),
        Row(
            "Search 10,000 edges for 500,000 values",
            [then(normal(10_000), np.sort), normal(500_000)],
            lambda xp, edges, x: xp.searchsorted(edges, x),
        ),
        Row(
            "bincount of 2M labels",
            [integers(1000, 2 * MILLION)],
            lambda xp, x: xp.bincount(x, minlength=1000),
            jax=partial(jnp.bincount, length=1000),
        ),
    ],
    "Mathematics": [
        Row(
            "log, 2M",
            [positive(2 * MILLION)],
            lambda xp, x: xp.log(x),
            both(F.log, ops.LogOperator),
        ),
        Row(
            "sin in float64, 1M",
            [normal(MILLION, dtype=np.float64)],
            lambda xp, x: xp.sin(x),
            both(F.sin, ops.SinOperator),
        ),
        Row(
            "Powers, 2M",
            [positive(2 * MILLION), normal(2 * MILLION)],
            lambda xp, a, b: a**b,
            both(F.pow, ops.PowOperator),
        ),
        Row("arctan2, 2M", [normal(2 * MILLION)] * 2, lambda xp, y, x: xp.arctan2(y, x)),
        Row(
            "A damped wave, 2M",
            [positive(2 * MILLION)],
            lambda xp, t: xp.exp(-0.5 * t) * xp.cos(6 * t + 1),
        ),
    ],
    "Windows": [
        Row(
            "Max pooling, 8 x 32 x 112²",
            [normal(8, 32, 112, 112)],
            max_pool,
            both(F.max_pool2d, ops.MaxPool2DOperator, kernel_size=2),
            symbols=lambda x: F.max_pool2d(x, 2),
            torch=lambda x: nn.max_pool2d(x, 2),
        ),
        Row(
            "A 5 x 5 filter on one channel, 1000²",
            [normal(1, 1, 1000, 1000), normal(1, 1, 5, 5)],
            correlated,
            (F.conv2d, ops.ConvOperator2D(1, 5)),
            symbols=F.conv2d,
        ),
        Row(
            "A filter of 31 taps, 1M",
            [normal(MILLION), normal(31)],
            correlated,
            symbols=lambda x, taps: np.correlate(x, taps, "valid"),
        ),
        Row(
            "Five-point Laplacian, 1500²",
            [normal(*SQUARE)],
            lambda xp, x: (
                x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
            ),
        ),
        Row(
            "STFT of 480,000 samples, frames of 512",
            [normal(1, 480_000, 1), positive(512)],
            spectra,
            both(F.stft, ops.STFTOperator, frame_step=128),
            symbols=lambda x, window: F.stft(x, window, 128),
            torch=torch_spectra,
            jax=jax_spectra,
        ),
    ],
    "Small matrices": [
        product("100,000 products of 4 x 4", normal(100_000, 4, 4), normal(100_000, 4, 4)),
        Row(
            "50,000 inverses of 3 x 3",
            [positive_definite(50_000, 3)],
            lambda xp, a: xp.linalg.inv(a),
        ),
        Row(
            "10,000 Cholesky factors of 8 x 8",
            [positive_definite(10_000, 8)],
            lambda xp, a: xp.linalg.cholesky(a),
        ),
        Row(
            "Eigenvalues of 10,000 3 x 3",
            [positive_definite(10_000, 3)],
            lambda xp, a: xp.linalg.eigvalsh(a),
        ),
    ],
    "Loops": [
        recurrence(
            "Moving average, 5000 steps of 16",
            [normal(5000, 16)],
            lambda xp, mean, x: 0.9 * mean + 0.1 * x,
        ),
        recurrence(
            "A recurrent layer, 200 steps of 32 x 128",
            [normal(200, 32, 128), then(normal(128, 128), lambda weight: weight / 16)],
            lambda xp, h, x, weight: xp.tanh(h @ weight + x),
        ),
    ],
    "Gradients": [
        gradient(
            "Of cross entropy, 2000 x 1000",
            [normal(2000, 1000), integers(1000, 2000)],
            cross_entropy,
            cross_entropy_slope,
            partial(nn.cross_entropy, reduction="sum"),
        ),
        gradient(
            "Of a tanh layer, 4000 x 256 by 256 x 64",
            [then(normal(256, 64), lambda weight: weight / 16), normal(4000, 256)],
            lambda xp, weight, x: xp.tanh(x @ weight).sum(),
            layer_slope,
        ),
        gradient(
            "Of a lookup of 30,000 rows of 64",
            [normal(10_000, 64), integers(10_000, 30_000), normal(30_000, 64)],
            lambda xp, table, ids, upstream: (table[ids] * upstream).sum(),
            lookup_slope,
            lambda table, ids, upstream: (nn.embedding(ids, table) * upstream).sum(),
        ),
    ],
}
