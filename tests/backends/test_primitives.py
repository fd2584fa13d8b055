import pytest

from serrano_py.backends.cpu import backend as cpu
from serrano_py.backends.cuda import backend as cuda
from serrano_py.core.operator import Primitive


@pytest.mark.parametrize("backend", [cpu, cuda])
def test_a_back_end_has_a_kernel_for_each_primitive_and_for_nothing_else(backend):
    assert set(Primitive.__subclasses__()) <= set(backend.LOWERINGS)
    assert all(issubclass(kind, Primitive) for kind in backend.LOWERINGS)
