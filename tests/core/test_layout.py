"""Layouts describe the same elements as NumPy's views."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from serrano_py.core.layout import Layout, collapse


def addresses(layout):
    axes = zip(np.indices(layout.dims, sparse=True), layout.strides, strict=True)
    return np.broadcast_to(layout.offset + sum(i * stride for i, stride in axes), layout.dims)


@given(array_shapes(max_dims=4, max_side=4), st.data())
def test_views_of_views(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    cut = data.draw(st.slices(shape[order[0]]))
    rows = range(shape[order[0]])[cut]
    expected = np.arange(np.prod(shape)).reshape(shape).transpose(order)[cut]
    layout = Layout.dense(shape).permute(order).slice(0, rows.start, len(rows), rows.step)
    np.testing.assert_array_equal(addresses(layout), expected, strict=True)

    dims, (strides,) = collapse(layout.dims, [layout.strides])
    assert list(addresses(Layout(dims, strides, layout.offset)).flat) == list(expected.flat)

    for wanted in [(expected.size,), layout.dims[::-1], (1, *layout.dims, 1)]:
        if (reshaped := layout.reshape(wanted)) is not None:
            np.testing.assert_array_equal(addresses(reshaped), expected.reshape(wanted))


def test_a_reshape_is_a_view_unless_elements_must_move():
    transposed = Layout.dense((4, 6)).permute([1, 0])
    assert transposed.reshape((2, 3, 4)) == Layout((2, 3, 4), (3, 1, 6))
    assert transposed.reshape((24,)) is None


def test_broadcast_axes_do_not_advance():
    assert Layout.dense((3, 1)).broadcast((2, 3, 5)).strides == (0, 1, 0)
