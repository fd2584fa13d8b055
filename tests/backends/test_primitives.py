from serrano_py.backends.cpu import backend as cpu
from serrano_py.backends.cuda import backend as cuda
from serrano_py.compiler import fused
from serrano_py.compiler.primitives import PRIMITIVES, Category
from serrano_py.operators.integer_products import ByteCorrelateOperator, ByteMatMulOperator
from serrano_py.operators.linear import MatMulOperator


def test_the_cpu_has_a_kernel_for_each_primitive_that_needs_one_and_for_nothing_else():
    # Fusion gives every product an epilogue, if only the identity.
    as_fused = {
        MatMulOperator: fused.FusedMatMulOperator,
        ByteMatMulOperator: fused.FusedByteMatMulOperator,
        ByteCorrelateOperator: fused.FusedWindowOperator,
    }
    primitives = [*PRIMITIVES[Category.FORMULA], *PRIMITIVES[Category.KERNEL]]
    needed = {as_fused.get(kind, kind) for kind in primitives}
    assert set(cpu.LOWERINGS) == needed | set(fused.Fused.__subclasses__())


def test_a_gpu_leaves_only_these_primitives_to_the_host():
    differing = {kind.__name__ for kind in set(cpu.LOWERINGS) ^ set(cuda.LOWERINGS)}
    names = [
        "ArgMax",
        "ArgMin",
        "CumMax",
        "CumMin",
        "CumProd",
        "CumSum",
        "DFT",
        "Interleaved",
        "Planar",
        "STFT",
    ]
    names += ["RoundRows", "SearchSorted", "Sort", "TopK", "TreeEnsemble"]
    differing.remove("FusedFormulaOperator")  # which fusion does not make for a GPU
    assert differing == {f"{name}Operator" for name in names}
