"""Whole programs under `sr.jit`, against NumPy and `jax.jit`. Each takes and gives NumPy arrays."""

import functools
import statistics
import time
from types import SimpleNamespace

import numpy as np

import serrano_py as sr
import serrano_py.numpy as traced_numpy
from serrano_py import functions as F
from tests.benchmarks.timing import race, rest_until_idle

OURS, NUMPY, JAX = "serrano_py", "NumPy", "JAX"


def add_in_place(x, index, value):
    x[index] += value
    return x


def python_loop(start, stop, body, carry):
    return functools.reduce(lambda carry, i: body(i, carry), range(start, stop), carry)


def libraries():
    """NumPy has no `grad` and no `vmap`, so it sits out the programs that use one."""
    import jax  # noqa: PLC0415

    jax.config.update("jax_enable_x64", True)
    ours = {"jit": sr.jit, "grad": sr.grad, "vmap": sr.vmap, "loop": F.fori_loop}
    theirs = {"jit": jax.jit, "grad": jax.grad, "vmap": jax.vmap, "loop": jax.lax.fori_loop}
    return {
        OURS: SimpleNamespace(np=traced_numpy, add=add_in_place, **ours),
        NUMPY: SimpleNamespace(np=np, add=add_in_place, jit=lambda f: f, loop=python_loop),
        JAX: SimpleNamespace(np=jax.numpy, add=lambda x, i, value: x.at[i].add(value), **theirs),
    }


def diffused(t, u, rate, steps):
    def step(_, u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return t.add(u, np.s_[1:-1, 1:-1], rate * (around - 4 * u[1:-1, 1:-1]))

    return t.loop(0, steps, step, u.copy())


def heat(t, rng):
    """The heat equation, 500 x 500 for 50 steps, in place"""
    return lambda u: diffused(t, u, 0.2, 50), rng.random((500, 500))


def conductivity(t, rng):
    """Its gradient for each cell's conductivity, 128 x 128 for 200 steps"""
    misfit = t.grad(lambda rate, u: (diffused(t, u, rate, 200) ** 2).mean())
    return misfit, rng.random((126, 126), "f") / 5, rng.random((128, 128), "f")


def gravity(t, rng):
    """The forces among 1,000 bodies"""

    def forces(position, mass):
        gaps = position - position[:, None]
        pull = mass / ((gaps**2).sum(-1) + 1e-3) ** 1.5
        return (gaps * pull[..., None]).sum(1)

    return forces, rng.random((1000, 3)), rng.random(1000)


def pendulums(t, rng):
    """10,000 pendulums for 200 steps, by `vmap`"""

    def swing(angle):
        def step(_, state):
            speed = state[1] - 0.01 * t.np.sin(state[0])
            return state[0] + 0.01 * speed, speed

        return t.loop(0, 200, step, (angle, 0 * angle))[0]

    return t.vmap(swing), rng.random(10_000)


def mandelbrot(t, rng):
    """The Mandelbrot set, 400 x 400 for 50 steps"""

    def escapes(c):
        def step(_, state):
            z, count = state
            return t.np.where(abs(z) < 2, z * z + c, z), count + (abs(z) < 2)

        return t.loop(0, 50, step, (0 * c, t.np.zeros(c.shape)))[1].mean(0)

    return escapes, np.linspace(-2, 0.5, 400) + 1j * np.linspace(-1, 1, 400)[:, None]


def network(t, rng):
    """The gradient of a network of 784, 256 and 10 units, for 128 rows"""

    def loss(hidden, head, x, y):
        scores = t.np.maximum(x @ hidden, 0) @ head
        return (t.np.log(t.np.exp(scores).sum(1)) - (scores * y).sum(1)).mean()

    shapes = (784, 256), (256, 10), (128, 784), (128, 10)
    return t.grad(loss), *(rng.standard_normal(shape, "f") / 10 for shape in shapes)


def tiny(t, rng):
    """A multiplication and an addition of 100 floats"""
    return lambda x, y: x * y + x, rng.random(100), rng.random(100)


PROGRAMS = heat, conductivity, gravity, pendulums, mandelbrot, network, tiny


def measure(program, libraries):
    """The milliseconds of a call with each library, and those of our first call."""
    calls = {}
    for name, library in libraries.items():
        if hasattr(library, "grad") or {"grad", "vmap"}.isdisjoint(program.__code__.co_names):
            function, *arguments = program(library, np.random.default_rng(0))
            calls[name] = functools.partial(as_array, library.jit(function), arguments)
    began = time.perf_counter()
    got, first = calls[OURS](), time.perf_counter() - began
    want = calls[JAX]()
    np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
    return race(calls, rounds=3, rest=rest_until_idle), 1e3 * first


def as_array(function, arguments):
    return np.asarray(function(*arguments))


def duration(milliseconds):
    return f"{1e3 * milliseconds:.1f} µs" if milliseconds < 0.1 else f"{milliseconds:.3g} ms"


def table():
    lines = [
        f"| Program | {OURS} | {NUMPY} | `jax.jit` | Ratio | Our first call |",
        "| --- " * 6 + "|",
    ]
    ratios, each = [], libraries()
    for program in PROGRAMS:
        times, first = measure(program, each)
        cells = [duration(times[name]) if name in times else "" for name in (OURS, NUMPY, JAX)]
        ratios.append(times.pop(OURS) / min(times.values()))
        cells += [f"{ratios[-1]:.2f}", f"{first:,.0f} ms"]
        lines.append(f"| {program.__doc__} | {' | '.join(cells)} |")
    mean = statistics.geometric_mean(ratios[:-1])
    return "\n".join([*lines, "", f"Without the last row, the geometric mean is **{mean:.2f}**."])
