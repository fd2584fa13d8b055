"""Whole programs, written for NumPy, as models whose first axis is open."""

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close, model_of, normal, run


def k_means(points):
    centres = points[:3]
    for _ in range(2):
        distances = np.linalg.norm(points[:, None, :] - centres[None], axis=-1)
        members = distances.argmin(axis=1)[:, None] == np.arange(3)
        centres = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
    return centres, np.take_along_axis(distances, distances.argsort(1)[:, :1], 1).mean()


def softmax_regression(x):
    labels, weights = (x[:, 0] > 0) + (x[:, 1] > 0).astype(int), normal(4, 3)
    targets = labels[:, None] == np.arange(3)
    for _ in range(2):
        logits = x @ weights
        logits -= logits.max(axis=1, keepdims=True)
        log_p = logits - np.log(np.sum(np.exp(logits), axis=1, keepdims=True))
        weights = weights - 0.5 * x.T.dot(np.exp(log_p) - targets) / x.shape[0]
    loss = -log_p[np.arange(x.shape[0], like=x), labels].mean()
    return loss, weights, np.mean(log_p.argmax(1) == labels)


def transformer(x):
    n, width = x.shape
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = (y.reshape(n, 2, -1).swapaxes(0, 1) for y in np.split(h @ normal(width, 12), 3, -1))
    scores = np.einsum("hqd,hkd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = np.where(np.tril(np.ones_like(scores, dtype=bool)), scores, -np.inf)
    weights = np.exp(scores - np.max(scores, -1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    x = x + np.concatenate(list(weights @ v), axis=-1)
    return (x + np.maximum(x @ normal(width, 8), 0) @ normal(8, width),)


def gravity(state):
    positions, speeds = np.hsplit(state, 2)
    for _ in range(2):
        gaps = positions[None] - positions[:, None]
        pull = (np.sum(gaps**2, axis=-1) + 0.1) ** -1.5
        speeds = speeds + 0.01 * np.einsum("ijk,ij->ik", gaps, pull)
        positions = positions + 0.01 * speeds
    x, y = positions.T
    return positions, np.arctan2(y, x), np.hypot(x, y), 0.5 * np.vecdot(speeds, speeds).sum()


def heat(u):
    for _ in range(2):
        edged = np.pad(u, 1, mode="edge")
        around = edged[:-2, 1:-1] + edged[2:, 1:-1] + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u = u + 0.1 * (around - 4 * u)
    return u, np.hypot(*np.gradient(u))


def statistics(table):
    low, high = np.percentile(table, [25, 75], axis=0)
    scores = (table - np.median(table, axis=0)) / (high - low)
    usual = table[(np.abs(scores) < 2).all(axis=1)]
    design = np.column_stack([np.ones_like(table[:, 0]), table[:, 1:]])
    fit = np.linalg.solve(design.T @ design, design.T @ table[:, 0])
    wealth = np.cumprod(1 + 0.1 * table[:, 0])
    drawdown = 1 - wealth / np.maximum.accumulate(wealth)
    return usual.std(axis=0, ddof=1), np.corrcoef(table, rowvar=False), fit, drawdown.max()


def filters(channels):
    signal = channels.mean(axis=1)
    taps = np.sinc(np.linspace(-2, 2, 5)) * np.hamming(5)
    smooth = np.convolve(signal - signal.mean(), taps / taps.sum(), mode="same")
    windows = np.lib.stride_tricks.sliding_window_view(signal, 3)
    crossings = np.count_nonzero(np.diff(np.signbit(smooth)))
    times = np.arange(signal.size, like=signal)
    return smooth, np.median(windows, axis=-1), crossings, np.interp([0.5, 2.2], times, smooth)


def array_api(x):
    xp = x.__array_namespace__()
    ramp = xp.arange(x.shape[0], dtype=x.dtype, device=x.device)[:, None]
    y = xp.concat([xp.zeros(x.shape, dtype=xp.float32) + ramp, xp.pow(x, 2)], axis=1)
    return xp.linalg.vector_norm(y, axis=0), xp.eye(x.shape[0]) @ xp.permute_dims(x.mT, (1, 0))


@pytest.mark.parametrize(
    "program",
    [k_means, softmax_regression, transformer, gravity, heat, statistics, filters, array_api],
)
def test_it_runs_is_differentiated_and_is_saved(program, tmp_path):
    model = model_of(program, sr.TensorSpec(("n", 4), "float64"))
    for rows in (9, 14):
        x = normal(rows, 4, dtype="float64")
        got, expected = tuple(model.run({"x0": x}).values()), program(x)
        assert [y.dtype for y in got] == [np.asarray(y).dtype for y in expected]
        assert_close(got, expected, 1e-9)

    direction, weights = normal(*x.shape, seed=1), normal(*np.shape(expected[0]), dtype="float64")
    above, below = (program(x + step * direction.astype(float))[0] for step in (1e-6, -1e-6))
    slope = model.grad({"x0": x}, {"y0": weights}, ["x0"])[1]["x0"]
    assert (slope * direction).sum() == pytest.approx(
        np.sum((above - below) * weights) / 2e-6, 1e-5
    )

    model_of(program, ("n", 4)).save(tmp_path / "m.onnx")
    theirs = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x0": x.astype("f4")})
    assert_close(tuple(theirs), expected, 1e-3)


def test_fixed_axes_can_be_counted_and_iterated():
    def program(x):
        return (sum(row * weight for weight, row in enumerate(reversed(x))) / len(x),)

    assert_close((run(model_of(program, (3, 2)), normal(3, 2)),), program(normal(3, 2)))
