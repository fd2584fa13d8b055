import numpy as np

from serrano_py.core.array_keys import array_key
from serrano_py.core.dtypes import STRING


def test_arrays_share_a_key_exactly_when_they_are_the_same():
    def arrays():
        yield from (np.array(x) for x in (0.0, -0.0, np.nan, 0, [0], [[0]]))
        for dtype in STRING, object:
            for end in "ab":  # long strings of one length, whose arrays have the same bytes
                yield np.array(["more than fifteen bytes: " + end], dtype)
                yield np.array("more than fifteen bytes: " + end, dtype)

    first, second = ([*map(array_key, arrays())] for _ in range(2))
    assert first == second and len({*first, *second}) == len(first)
