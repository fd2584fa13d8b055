"""Views and writes mean what they do in NumPy."""

import operator
import random

import numpy
import pytest

import serrano_py as sr
import serrano_py.numpy as np
from tests.staging.plain import assert_like_plain, assert_same, normal


def a_slice(rng):
    return slice(
        rng.choice([None, 0, 1, -2]), rng.choice([None, None, -1, 2]), rng.choice([None, 1, 2, -1])
    )


def an_index(rng, shape):
    """A basic index, or one with an array or a mask, that fits any larger shape too."""
    items = [rng.choice([0, -1]) if n and rng.random() < 0.25 else a_slice(rng) for n in shape]
    if shape and shape[0] and rng.random() < 0.15:
        items[0] = [0, -1, 0]
    if rng.random() < 0.15:
        items.insert(rng.randint(0, len(items)), None)
    return (*items[: rng.randint(0, len(items))], *[...] * (rng.random() < 0.3))


def a_step(rng, arrays):
    """A function that reads or writes some of the `arrays`, and gives one more or None."""
    i, j, number = rng.randrange(len(arrays)), rng.randrange(len(arrays)), rng.randint(1, 5)
    index, other = an_index(rng, arrays[i].shape), an_index(rng, arrays[j].shape)
    combine = rng.choice([operator.iadd, operator.isub, operator.imul])

    def update(xs):
        xs[i][index] = combine(xs[i][index], number)

    return rng.choice(
        [
            lambda xs: xs[i][index],
            lambda xs: xs[i][index],
            lambda xs: xs[i].T,
            lambda xs: xs[i].reshape(-1),
            lambda xs: xs[i].ravel(),
            lambda xs: np.flip(xs[i]),
            lambda xs: np.moveaxis(xs[i], 0, -1),
            lambda xs: np.expand_dims(xs[i], 0),
            lambda xs: np.array_split(xs[i], 2)[number % 2],
            lambda xs: np.asarray(xs[i]),
            lambda xs: np.array(xs[i]),
            lambda xs: xs[i].copy(),
            lambda xs: xs[i].astype(float, copy=number % 2),
            lambda xs: xs[i] * 2 + xs[j].sum(),
            lambda xs: np.full(xs[i].shape, 1.0 * number),
            lambda xs: xs[i].__setitem__(index, number),
            lambda xs: xs[i].__setitem__(index, xs[j][other]),
            lambda xs: xs[i].__setitem__(index, xs[j].sum()),
            lambda xs: xs[i].__setitem__(xs[i] > 0, -number),
            lambda xs: xs[i].__setitem__(..., np.flip(xs[i])),
            lambda xs: combine(xs[i], xs[j]),
            lambda xs: np.add(xs[i], number, out=xs[i], where=xs[i] < 0),
            lambda xs: xs[i].fill(number),
            update,
            update,
        ]
    )


def take(step, arrays):
    if isinstance(result := step(arrays), np.ndarray):
        arrays.append(result)


def arguments(size):
    return normal(size, size), normal(size, 2, size, seed=1)


@pytest.mark.parametrize("seed", range(60))
def test_any_sequence_of_views_writes_and_reads(seed):
    rng, steps = random.Random(seed), []

    def program(*arrays):
        arrays = [*arrays]
        for step in steps:
            take(step, arrays)
        return arrays

    while len(steps) < 14:  # keep the steps that NumPy takes, at both sizes
        steps.append(a_step(rng, program(*arguments(3))))
        try:
            program(*arguments(3)), program(*arguments(4))
        except (ValueError, IndexError, TypeError):
            steps.pop()
    assert_like_plain(program, arguments(3), arguments(4))


WRITES = {
    "repeated indices": lambda x: x.__setitem__([0, 0], x[1:3]),
    "out": lambda x: np.multiply(x[::-1], 2, out=x),
    "out by position": lambda x: np.clip(x, 0, 1, x),
    "out of a reduction": lambda x: x.sum(0, out=x[0]),
    "out of a product": lambda x: np.dot(x[:, :2], x[:2], out=np.zeros(x.shape)),
    "two outs": lambda x: np.modf(x[0], out=(x[1], None)),
    "add.at": lambda x: np.add.at(x, ([0, 0, 1], [1, 1, 2]), x[2, :3]),
    "subtract.at": lambda x: np.subtract.at(x, [0, 0], 1),
    "maximum.at": lambda x: np.maximum.at(x[0], (x[1] > 0) * 1, x[2]),
    "counting": lambda x: (np.add.at(n := np.zeros(2, int), (x > 0) * 1, 1), n),
    "fill_diagonal": lambda x: np.fill_diagonal(x, [1, 2]),
    "copyto": lambda x: np.copyto(x, x[0], where=x < 0),
    "copyto a number": lambda x: np.copyto(x, 3),
    "put": lambda x: np.put(x.T, [0, 5, -1], [7, 8]),
    "put as a method": lambda x: x.put(100, 1, mode="clip"),
    "putmask": lambda x: np.putmask(x, x > 0, [1, 2]),
    "place": lambda x: np.place(x, x > 0, [1, 2]),
    "put_along_axis": lambda x: np.put_along_axis(x, x.argmax(1)[:, None], 0, 1),
    "sort": lambda x: x[1:].sort(0),
    "nan_to_num": lambda x: (x.__setitem__(0, np.nan), np.nan_to_num(x, copy=False)),
    "flat": lambda x: x.flat.__setitem__(slice(None, None, 2), 0),
    "einsum's diagonal": lambda x: np.einsum("ii->i", x[:3, :3]).fill(0),
    "real and imag": lambda x: ((z := x + 0j).imag.__iadd__(x[0]), z.real.fill(2), z),
    "a contiguous cast is a copy": lambda x: np.ascontiguousarray(x, "f").fill(0),
    "a contiguous array is itself": lambda x: np.ascontiguousarray(x).fill(0),
    "the array API": lambda x: x.__array_namespace__().zeros(x.shape).__iadd__(x),
    "rot90": lambda x: np.rot90(x)[0].fill(0),
    "a matrix product": lambda x: x.__imatmul__(x.T @ x),
    "a cast": lambda x: ((n := np.zeros(x.shape, "int8")).__setitem__(..., 3 * x), n),
    "a scalar is a copy": lambda x: (x[0, 0], x.fill(0)),
    "an array without axes is a view": lambda x: (x[0, 0, ...], x.fill(0)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write(name):
    assert_like_plain(WRITES[name], (normal(3, 4),), (normal(5, 6),))


@pytest.mark.parametrize(
    "given", [lambda x: x.T, lambda x: x[::2, ::-1], lambda x: x.astype(">f8")]
)
def test_a_write_reaches_an_argument_of_any_layout(given):
    def double(x):
        x[1:] *= 2

    ours, theirs = given(normal(6, 4)), given(normal(6, 4))
    sr.jit(double)(ours), double(theirs)
    assert_same(ours, theirs)


REFUSED = {
    "Cannot store float64": lambda x: x.astype(int).__iadd__(0.5),
    "Cannot store the shape": lambda x: x[0].__iadd__(x[:1]),
    "read-only": lambda x: np.broadcast_to(x, (2, *x.shape)).fill(0),
    "may or may not share memory": lambda x: (
        np.cumsum(x, 0).T.reshape(-1).__iadd__(1)
        + (y := np.sort(x)).reshape(-1).__iadd__(1)
        + y.sum()
    ),
    "serrano_py.numpy": lambda x: numpy.zeros(x.shape).__iadd__(x),
    "out of range": lambda x: x.__setitem__(3, 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_write_that_is_refused_changes_nothing(message):
    def function(x):
        x[0] = 0
        return REFUSED[message](x)

    with pytest.raises(sr.InputError, match=message):
        sr.jit(function)(x := normal(3, 4))
    assert_same(x, normal(3, 4))


def test_arguments_may_overlap_unless_one_is_written():
    def add_to(a, b):
        a += b
        a += b

    x = normal(6)
    assert_same(sr.jit(lambda a, b: a * b)(x, x), x * x)
    for a, b in [(x, x), (x[1:], x[:-1])]:
        with pytest.raises(sr.InputError, match="overlaps"):
            sr.jit(add_to)(a, b)
    sr.jit(add_to)(x[::2], x[1::2])
    assert_same(x[::2], normal(6)[::2] + 2 * normal(6)[1::2])
    x.flags.writeable = False
    with pytest.raises(sr.InputError, match="read-only"):
        sr.jit(add_to)(x, normal(6))


def test_an_array_from_outside_is_never_written_in_silence():
    table = np.zeros(3)

    def count(x):
        table[0] += 1
        return x

    def through_a_view(x):
        np.asarray(table)[1:] = x[1:]

    def read_after_write(x):
        x += 1
        return x + table

    for function, message in [(through_a_view, "from outside"), (count, "'table' was written")]:
        with pytest.raises(sr.InputError, match=message):
            sr.jit(function)(normal(3))
    compiled = sr.jit(read_after_write)
    compiled(normal(3))
    with pytest.raises(sr.InputError, match="from outside"):
        compiled(table)


def test_a_view_keeps_the_settings_that_it_was_made_with():
    def function(x):
        axes, stop = np.array([1, 0]), np.array(1)
        turned, first = x.transpose(axes), x[:stop]
        axes[:], stop[...] = [0, 1], 2
        x[0] += 1
        return turned, first

    assert_like_plain(function, (normal(2, 2),))
