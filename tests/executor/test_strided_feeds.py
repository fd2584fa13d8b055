"""Large feeds that are not dense, which are read where they lie."""

import tracemalloc

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run

LAYOUTS = {
    "transposed": lambda n: normal(200, n).T,
    "every other column": lambda n: normal(n, 400)[:, ::2],
    "some columns": lambda n: normal(n, 777)[:, 5:205],
    "far columns": lambda n: normal(n, 200, 11)[..., 3],
    "reversed": lambda n: normal(n, 200)[::-1, ::-1],
    "a repeated row": lambda n: np.broadcast_to(normal(200), (n, 200)),
    "a repeated column": lambda n: np.broadcast_to(normal(n, 1), (n, 200)),
    "windows": lambda n: np.lib.stride_tricks.sliding_window_view(normal(n + 199), 200),
}


class Doubling(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [2 * x]


PROGRAMS = {
    "itself": lambda x: x,
    "a formula": lambda x: x * 2 + x[0],
    "a reshape": lambda x: x.reshape(-1, 50)[::7],
    "a product": lambda x: x.T @ x / 100,
    "a weight's product": lambda x: x @ normal(200, 30),
    "a sort": lambda x: np.sort(x, 0),
    "argmax": lambda x: x.argmax(0),
    "a running sum": lambda x: x.cumsum(1),
    "a later segment": lambda x: x[x[:, 0] > 0] + x[0],
    "a scan": lambda x: F.scan(lambda total, row: (total + row * x[0], None), x[0], x)[0],
    "an operator in Python": lambda x: Doubling()(x[1:]),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_any_step_reads_any_strides(program):
    function = PROGRAMS[program]
    model = model_of(function, ("n", 200))
    for layout in LAYOUTS.values():
        for x in (layout(170), layout(301)):
            got = run(model, x)
            assert_close(got, function(x.copy()), 1e-3)
            assert got.flags.c_contiguous
            assert not np.shares_memory(got, x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("total", [F.reduce_max, model_of(np.max, ("n", 200))])
def test_no_copy_is_made(layout, total):
    x = LAYOUTS[layout](2000)

    def call():
        return run(total, x) if isinstance(total, sr.Model) else total(x)

    call()
    tracemalloc.start()
    got = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert got == x.max()
    assert peak < x.nbytes / 10


def test_a_dense_call_leaves_no_shortcut_for_a_strided_one_and_the_reverse():
    dense = normal(256, 256)
    for x in (dense, dense, dense.T, dense.T, dense, dense[::-1]):
        assert_same(F.negative(x), -x)
