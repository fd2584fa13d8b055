from serrano_py.backends.cpu import backend as cpu
from serrano_py.backends.cuda import backend as cuda
from serrano_py.core.operator import Primitive


def test_the_cpu_has_a_kernel_for_each_primitive_and_for_nothing_else():
    assert set(Primitive.__subclasses__()) <= set(cpu.LOWERINGS)
    assert all(issubclass(kind, Primitive) for kind in cpu.LOWERINGS)


def test_a_gpu_leaves_only_these_primitives_to_the_host():
    differing = {kind.__name__ for kind in set(cpu.LOWERINGS) ^ set(cuda.LOWERINGS)}
    names = ["ArgMax", "ArgMin", "CumProd", "CumSum", "TopK"]
    assert differing == {f"{name}Operator" for name in names}
