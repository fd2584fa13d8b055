"""One operator on its own: its results, its gradients, and users' own operators."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as ops
from serrano_py.executor.stages import Kernels
from tests.compiler.checking import (
    assert_close,
    assert_same,
    kinds_of_steps,
    model_of,
    normal,
    run,
)

A, B = normal(40, 40), normal(40)


class Cube(sr.ElementwiseOperator):
    def formula(self, x):
        return x * F.square(x)


class PythonCube(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [x**3]


class CubeWithBackward(PythonCube):
    def backward(self, inputs, outputs, upstream):
        return [3 * inputs[0] ** 2 * upstream[0]]


class CubeWithGradient(PythonCube):
    def gradient(self, inputs, outputs, upstream):
        return [3 * inputs[0] ** 2 * upstream[0]]


def with_forward(function):
    return type("Custom", (PythonCube,), {"forward": lambda self, x: function(x)})()


async def test_every_call_makes_new_results():
    op = ops.AddOperator(input_tensors=[a := A.copy(), B])
    (first,) = op.compute()
    a += 1
    (second,) = await op.compute_async()
    assert op.output_tensors[0] is second
    assert_close((first.numpy(), second.numpy()), (A + B, A + 1 + B))


@pytest.mark.parametrize(
    "place",
    [lambda m: m[:40], lambda m: m[1:41], lambda m: m[:40].T, lambda m: m[::-2], lambda m: m[40:]],
)
@pytest.mark.parametrize(
    ("kind", "truth"), [(ops.AddOperator, np.add), (ops.MatMulOperator, np.matmul)]
)
def test_a_supplied_output_is_filled_however_it_overlaps_an_input(kind, truth, place):
    memory = np.concatenate([A, A])
    target = sr.Tensor(place(memory))
    (result,) = kind(input_tensors=[memory[:40], memory[:40]], output_tensors=[target]).compute()
    assert result is target
    assert_close(place(memory), truth(A, A))


@pytest.mark.parametrize("length", [10, 50_000, 2_000_000])
def test_a_supplied_output_is_filled_in_every_call(length):
    a, b, target = normal(length), normal(length, seed=1), np.zeros(length, "float32")
    op = ops.AddOperator(input_tensors=[a, b], output_tensors=[target])
    for _ in range(3):
        a += 1
        assert op.compute()[0].numpy() is target
        assert_same(target, a + b)


def test_kernels_write_straight_into_a_supplied_output(monkeypatch):
    a, target = normal(1_000_000), np.zeros(1_000_000, "float32")
    monkeypatch.setattr(np, "copyto", None)
    for _ in range(2):
        ops.NegativeOperator(input_tensors=[a], output_tensors=[target]).compute()
    assert_same(target, -a)


def test_a_call_that_begins_again_has_not_overwritten_its_input(monkeypatch):
    """The shortcut reads a copy of this input. Its walk is stopped if its thread is descheduled."""
    memory, walk, walks = normal(170, 170), Kernels.walk, []
    op = ops.SinOperator(input_tensors=[memory.T], output_tensors=[memory])
    op.compute()
    expected = np.sin(memory.T)
    monkeypatch.setattr(Kernels, "walk", lambda *arguments: walks.append(walk(*arguments)))
    op.compute()
    assert len(walks) == 1
    assert_close(memory, expected)


def test_a_failure_leaves_an_output_that_is_no_input_as_it_was():
    a, b, target = np.arange(100_000), np.ones(100_000, "int64"), np.zeros(100_000, "int64")
    op = ops.DivideOperator(input_tensors=[a, b], output_tensors=[target])
    op.compute(), op.compute()
    b[:-1], b[-1] = 2, 0
    with pytest.raises(sr.InputError, match="zero"):
        op.compute()
    assert_same(target, a)


def test_a_failure_leaves_a_supplied_output_as_it_was():
    a, b = np.arange(1000), np.arange(1000)[::-1]
    with pytest.raises(sr.InputError, match="zero"):
        ops.DivideOperator(input_tensors=[a, b], output_tensors=[a]).compute()
    assert_same(a, np.arange(1000))


def test_a_view_operator_still_gives_a_copy():
    for result in (F.identity(A), F.reshape(A, [-1]), F.transpose(A), F.cast(A, "float32")):
        assert not np.shares_memory(result, A)


def test_the_output_type():
    assert_same(ops.LessOperator(output_type="float32")(A, B), (A < B).astype("float32"))
    assert ops.MatMulOperator(output_type="float16")(A, B).dtype == np.float16


async def test_gradients_are_keyed_by_label_or_position():
    op = ops.MultiplyOperator(input_tensors=[sr.Tensor(A, "a"), B])
    grads = await op.grad_compute_async(upstream=[A])
    assert list(grads) == ["a", "input_1"]
    assert_close((grads["a"].numpy(), grads["input_1"].numpy()), (A * B, (A * A).sum(0)))
    assert list(ops.GatherOperator(input_tensors=[A, [0]]).grad_compute()) == ["input_0"]


def test_one_tensor_twice_gets_the_sum_and_one_label_twice_is_refused():
    x = sr.Tensor(A, "x")
    assert_close(ops.MultiplyOperator(input_tensors=[x, x]).grad_compute()["x"].numpy(), 2 * A)
    with pytest.raises(sr.InputError, match="'x'"):
        ops.MultiplyOperator(input_tensors=[x, sr.Tensor(B, "x")]).grad_compute()


@pytest.mark.parametrize("upstream", [[], [A, A], [B], A, ["text"]])
def test_a_bad_upstream(upstream):
    with pytest.raises(sr.InputError):
        Cube(input_tensors=[A]).grad_compute(upstream=upstream)


@pytest.mark.parametrize("kind", [Cube, CubeWithBackward, CubeWithGradient])
def test_a_users_operator_alone_and_in_a_graph(kind):
    assert_close(kind()(A), A**3)
    assert_close(kind(input_tensors=[A]).grad_compute()["input_0"].numpy(), 3 * A**2)
    model = model_of(lambda x: kind()(x.T * 2) + 1, ("m", "n"))
    outputs, grads = model.grad({"x0": A[:7]}, "y0", ["x0"])
    assert_close((outputs["y0"], grads["x0"]), (8 * A[:7].T ** 3 + 1, 24 * A[:7] ** 2))


def test_a_users_formula_fuses():
    assert kinds_of_steps(model_of(lambda x: Cube()(x @ A) + 1, A), A) == ["MatMul"]


def test_second_derivatives_need_a_rule_on_symbols():
    def second(kind):
        return model_of(lambda x: sr.gradients(*sr.gradients(kind()(x), [x]), [x])[0], B)

    assert_close(run(second(CubeWithGradient), B), 6 * B)
    with pytest.raises(sr.ModelError, match="second derivative"):
        second(CubeWithBackward)
    with pytest.raises(sr.ModelError, match=r"PythonCube.*no gradient"):
        second(PythonCube)


def test_a_python_forward_is_never_folded_or_merged():
    calls = []
    op = with_forward(lambda x: calls.append(x.flags.writeable) or [F.negative(x)])
    model = model_of(lambda x: x + op(c := x.graph.constant(B)) + op(c), B)
    for _ in range(2):
        assert_close(run(model, B), -B)
    assert calls == [False] * 4


@pytest.mark.parametrize("forward", [lambda x: [x[1:]], lambda x: [x, x], lambda x: None])
def test_a_forward_that_breaks_its_word_is_named(forward):
    with pytest.raises(sr.SerranoError, match="Custom"):
        with_forward(forward)(A)


def test_a_users_exception_comes_out_as_itself():
    op = with_forward(lambda x: {}["mine"])
    with pytest.raises(KeyError, match="mine"):
        op(A)
    with pytest.raises(KeyError, match="mine"):
        run(model_of(lambda x: op(x @ x) + 1, A), A)


def test_a_forward_that_returns_its_input_or_its_own_array_gives_a_copy():
    for op in (with_forward(lambda x: [x]), with_forward(lambda x: [A])):
        assert not np.shares_memory(op(A), A)
        assert not np.shares_memory(run(model_of(op, A), A), A)
