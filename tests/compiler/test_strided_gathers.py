"""A gather whose constant indices go up in even steps is a view, whose elements may overlap."""

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close, model_of, normal, run

FRAMES = 3 + np.arange(40)[:, None] * 8 + np.arange(32)
TABLES = {
    "frames": FRAMES,
    "columns": FRAMES.T[:, None],
    "repeated": np.tile(FRAMES[:1], (40, 1)),
    "backwards": FRAMES[::-1],
    "from the end": FRAMES - 20,
    "uneven": np.where(FRAMES == 99, 0, FRAMES),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_reader_gets_the_gathered_elements(name):
    table = TABLES[name]
    weight = normal(table.shape[-1], 16)

    def readers(x):
        rows, columns = (x * 2)[:, table], x.T[table]
        return rows, rows @ weight, rows.sum(1), columns.ravel(), np.fft.rfft(rows).imag

    x = normal(2, 400)
    assert_close(run(model_of(readers, (2, "n")), x), readers(x), 1e-4)


def test_a_view_as_large_as_its_source_is_not_taken_for_it():
    def frames(x):
        return np.tanh(x)[FRAMES - 3]

    x = normal(FRAMES.size)
    assert_close(run(model_of(frames, x), x), frames(x))


def test_a_signal_that_is_too_short_is_an_error():
    model = model_of(lambda x: x[FRAMES] + 1, ("n",))
    assert run(model, normal(FRAMES.max() + 1)).shape == FRAMES.shape
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, normal(FRAMES.max()))
