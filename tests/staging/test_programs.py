"""Whole programs as a scientist writes them for NumPy, at two sizes, so that axes open too."""

import pytest

import serrano_py.numpy as np
from serrano_py import functions as F
from tests.staging.plain import assert_like_plain, normal

PROGRAMS = []


def program(arguments):
    return lambda function: PROGRAMS.append(pytest.param(function, arguments, id=function.__name__))


def definite(n):
    return normal(n, n) @ normal(n, n).T + n * np.eye(n)


# Stencils.


@program(lambda n: (n - 2, normal(n, n), normal(n, n, seed=1)))
def two_buffers(steps, a, b):
    for _ in range(steps):
        b[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4
        a[1:-1, 1:-1] = (b[2:, 1:-1] + b[:-2, 1:-1] + b[1:-1, 2:] + b[1:-1, :-2]) / 4


@program(lambda n: (normal(n, n), n))
def gauss_seidel(grid, n):
    for row in range(1, n - 1):
        grid[row, 1:-1] += grid[row - 1, 1:-1] + grid[row + 1, 1:-1] + grid[row, 2:]
        for column in range(1, n - 1):
            grid[row, column] += grid[row, column - 1]
            grid[row, column] /= 5.0


@program(
    lambda n: (normal(n, n + 1), normal(n, n + 1, seed=1), normal(n, n + 1, seed=2), normal(3))
)
def maxwell(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@program(lambda n: (normal(n, n), normal(n, n, seed=1), 2 / (n - 1)))
def pressure(p, source, dx):
    for _ in range(3):
        old = p.copy()
        around = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
        p[1:-1, 1:-1] = (around - dx**2 * source[1:-1, 1:-1]) / 4
        p[:, -1], p[0], p[-1] = p[:, -2], p[1], 0


@program(lambda n: (normal(n, n, 3), normal(n - 2, n - 2, 3)))
def limited_diffusion(field, out):
    flux = field[1:, 1:-1] - field[:-1, 1:-1]
    flux = np.where(flux * field[1:, 1:-1] > 0, 0, flux)
    out[:, :, :] = field[1:-1, 1:-1] - 0.1 * (flux[1:] - flux[:-1])


@program(lambda n: (normal(n, n) > 0,))
def life(board):
    for _ in range(2):
        count = sum(
            np.roll(board, (i, j), (0, 1)).astype(int) for i in (-1, 0, 1) for j in (-1, 0, 1)
        )
        board = (count == 3) | (board & (count == 4))
    return board


# Solvers and factorizations.


@program(lambda n: (definite(n),))
def cholesky_by_rows(a):
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] -= np.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@program(lambda n: (definite(n), normal(n)))
def elimination(a, b):
    n, x = len(a), np.zeros_like(b)
    for k in range(n - 1):
        pivot = k + np.argmax(abs(a[k:, k]))
        a[[k, pivot]], b[[k, pivot]] = a[[pivot, k]], b[[pivot, k]]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :] -= np.outer(factors, a[k])
        b[k + 1 :] -= factors * b[k]
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@program(lambda n: (normal(n + 1, n),))
def gram_schmidt(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@program(lambda n: (normal(n) / 10,))
def levinson(r):
    y = np.empty_like(r)
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@program(lambda n: (normal(2, 3, n) + 5, normal(2, 3, n, seed=1)))
def tridiagonal_columns(diagonal, right):
    rows, columns, depth = right.shape
    upper = np.ndarray((rows, columns, depth), dtype=right.dtype)
    upper[:, :, 0] = 1 / diagonal[:, :, 0]
    right[:, :, 0] *= upper[:, :, 0]
    for k in range(1, depth):
        upper[:, :, k] = 1 / (diagonal[:, :, k] - upper[:, :, k - 1])
        right[:, :, k] = (right[:, :, k] - right[:, :, k - 1]) * upper[:, :, k]
    for k in reversed(range(depth - 1)):
        right[:, :, k] -= upper[:, :, k] * right[:, :, k + 1]


@program(lambda n: (definite(n), normal(n)))
def conjugate_gradients(a, b):
    def step(carry):
        x, r, p = carry
        squared, along = r @ r, a @ p
        x += squared / (p @ along) * p
        r -= squared / (p @ along) * along
        return x, r, r + (r @ r) / squared * p

    start = np.zeros(len(b)), b.copy(), b.copy()
    return F.while_loop(lambda carry: np.linalg.norm(carry[1]) > 1e-13, step, start)[0]


@program(lambda n: (np.float64(1.5), np.float64(n / 4), normal(n, n), normal(n, 3)))
def symmetric_update(alpha, beta, c, a):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= beta
        for k in range(a.shape[1]):
            c[i, : i + 1] += alpha * a[i, k] * a[: i + 1, k]


@program(lambda n: (normal(n + 2, n), float(n + 2)))
def correlations(data, count):
    spread = np.std(data, axis=0)
    spread[spread <= 0.8] = 1.0
    data -= np.mean(data, axis=0)
    data /= np.sqrt(count) * spread
    table = np.eye(data.shape[1], dtype=data.dtype)
    for i in range(data.shape[1] - 1):
        table[i + 1 :, i] = table[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return table


@program(
    lambda n: (
        np.arange(0, 2 * n + 1, 2, "u4"),
        np.arange(2 * n, dtype="u4") % 3,
        normal(2 * n),
        normal(3),
    )
)
def sparse_product(starts, columns, values, x):
    y = np.empty(starts.size - 1, values.dtype)
    for row in range(starts.size - 1):
        span = slice(starts[row], starts[row + 1])
        y[row] = values[span] @ x[columns[span]]
    return y


# Dynamic programming.


@program(lambda n: (np.arange(n) % 3, np.arange(n - 1) % 2))
def edit_distance(a, b):
    cost = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    cost[:, 0], cost[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = cost[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            cost[i, j] = min(cost[i - 1, j] + 1, cost[i, j - 1] + 1, change)
    return cost[-1, -1]


@program(lambda n: (normal(n),))
def best_run(gains):
    best = here = gains[0]
    for gain in gains[1:]:
        here = max(gain, here + gain)
        best = max(best, here)
    return best, max(abs(g) for g in gains)


@program(lambda n: (np.arange(n) % 3 + 1, normal(n) ** 2, n + 2))
def knapsack(weights, values, room):
    def item(i, best):
        def size(k, best):
            w = room - k
            taken = best[max(w - weights[i], 0)] + values[i]
            best[w] = np.where(w >= weights[i], max(best[w], taken), best[w])
            return best

        return F.fori_loop(0, room + 1, size, best)

    return F.fori_loop(0, len(weights), item, np.zeros(room + 1))


@program(lambda n: ((abs(normal(n, n)) * 20).astype("int32"),))
def shortest_paths(distance):
    for k in range(distance.shape[0]):
        distance[:] = np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]))


# Complex numbers.


@program(lambda n: (normal(n, n) / 2 + 0.5j * normal(n, n, seed=1),))
def mandelbrot(c):
    z, escaped = np.zeros(c.shape, np.complex128), np.zeros(c.shape, int)
    for step in range(4):
        inside = np.less(abs(z), 2.0)
        escaped[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return z, escaped


@program(lambda n: (-2.0, n / 8, n))
def mandelbrot_of_survivors(low, high, n):
    rows, columns = np.mgrid[0:n, 0:n]
    line = np.linspace(low, high, n)
    c = line[rows] + line[columns] * 1j
    rows.shape = columns.shape = c.shape = n * n
    z, escaped = np.zeros(c.shape, complex), np.zeros((n, n), int)
    for step in range(4):
        if not len(z):
            break
        np.multiply(z, z, z)
        np.add(z, c, z)
        gone = abs(z) > 2
        escaped[rows[gone], columns[gone]] = step + 1
        np.logical_not(gone, gone)
        z, c, rows, columns = z[gone], c[gone], rows[gone], columns[gone]
    return escaped.T


@program(lambda n: (n - 3, normal(2 ** (n - 3)) + 1j, np.zeros(2 ** (n - 3), complex)))
def self_sorting_fft(levels, x, y):
    butterfly = np.exp(-1j * np.pi * np.outer(np.arange(2), np.arange(2)))
    y[:] = x
    for level in range(levels):
        done, left = 2**level, 2 ** (levels - level - 1)
        i, j = np.mgrid[0:2, 0:done]
        twiddles = np.empty((2, done, left), np.complex128)
        twiddles[:] = np.repeat(np.exp(-1j * np.pi * i * j / done)[..., None], left, axis=2)
        turned = np.transpose(np.reshape(y, (done, 2, left)), axes=(1, 0, 2))
        y[:] = np.reshape(butterfly @ np.reshape(turned * twiddles, (2, -1)), (2**levels,))


@program(lambda n: (normal(n, n + 1),))
def spectral_poisson(source):
    k, m = (2 * np.pi * np.fft.fftfreq(length) for length in source.shape)
    squared = k[:, None] ** 2 + m**2
    squared[0, 0] = 1
    spectrum = -np.fft.fft2(source) / squared
    spectrum[0, 0] = 0
    return np.fft.ifft2(spectrum).real


@program(lambda n: (normal(n, n) + 1j * normal(n, n, seed=1), np.exp(1j * np.arange(3.0))))
def resolvents(h, points):
    total = np.zeros(h.shape, dtype=np.complex128)
    for z in points:
        total += z * np.linalg.inv(z * np.eye(len(h)) - h)
    return total


# Particles, images and networks.


@program(lambda n: (normal(n, 3), normal(n, 3, seed=1), normal(n, 1) ** 2, 1 / n))
def n_bodies(position, velocity, mass, dt):
    energies = np.ndarray(2, dtype=np.float64)
    for step in range(2):
        gaps = position.T[:, None] - position.T[..., None]
        inverse = (gaps**2).sum(0)
        inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
        velocity += dt * np.hstack([(gap * inverse) @ mass for gap in gaps])
        position += dt * velocity
        energies[step] = 0.5 * np.sum(mass * velocity**2) - np.sum(
            np.triu(mass * mass.T * inverse, 1)
        )
    return energies


@program(lambda n: (normal(10 * n), abs(normal(10 * n, seed=1)), 3))
def radial_profile(data, radius, rings):
    means, edge = np.zeros(rings), radius.max()
    for i in range(rings):
        means[i] = data[(edge * i / rings <= radius) & (radius <= edge * (i + 1) / rings)].sum()
    return means, np.histogram(radius, rings, weights=data)[0] / np.histogram(radius, rings)[
        0
    ].clip(1)


@program(
    lambda n: (
        normal(n, 6, 6, 2, dtype="f"),
        normal(3, 3, 2, 4, dtype="f"),
        normal(16, 3, dtype="f"),
    )
)
def small_network(images, filters, head):
    maps = np.empty((images.shape[0], 4, 4, 4), dtype=np.float32)
    for i in range(4):
        for j in range(4):
            patch = images[:, i : i + 3, j : j + 3, :, np.newaxis]
            maps[:, i, j, :] = np.sum(patch * filters[np.newaxis], axis=(1, 2, 3))
    pooled = np.empty([len(maps), 2, 2, 4], dtype=maps.dtype)
    for i in range(2):
        for j in range(2):
            pooled[:, i, j] = np.max(
                np.maximum(maps, 0)[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2], (1, 2)
            )
    scores = np.reshape(pooled, (len(images), -1)) @ head / 16
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True)


@pytest.mark.parametrize(("function", "arguments"), PROGRAMS)
def test_a_program_gives_what_it_does_on_numpy(function, arguments):
    assert_like_plain(function, arguments(5), arguments(6), tolerance=1e-9)
