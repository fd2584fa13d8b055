"""Operators as the inputs of operators, and gradients through them."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import operators as O
from tests.compiler.checking import normal
from tests.executor.test_awaiting_operators import Doubling
from tests.scenes import CALLERS, Doing, Log, X, call
from tests.serving.test_scheduler import Doubling as Foreign

W = normal(3, 4)


def network(delegate=None, middle=O.ReLUOperator):
    """middle(p[:, :2]) * p[:, 2:], where p = x @ w."""
    x, w = sr.Tensor(X.copy(), "x"), sr.Tensor(W, "w")

    def made(kind, label, *inputs, **settings):
        options = {"operator_label": label, "computation_delegate": delegate}
        return kind(**settings, **options, input_tensors=inputs)

    halves = made(O.SplitOperator, "halves", made(O.MatMulOperator, "p", x, w), axis=1, parts=2)
    left = made(middle, "left", halves.output(0))
    return x, made(O.MultiplyOperator, "end", left, halves.output(-1))


def labels(log, event):
    return [op.operator_label for op, *_ in log.arguments(event)]


@pytest.mark.parametrize("caller", CALLERS)
def test_what_is_read_is_computed_first_once_and_afresh(caller):
    x, end = network((log := Log()).delegate)
    assert end.input_output_tensors_check() and not log.calls
    for _ in range(2):
        log.calls.clear()
        p = x.numpy() @ W
        np.testing.assert_allclose(
            call(caller, end, "compute")[0], p[:, :2].clip(0) * p[:, 2:], 1e-5
        )
        np.testing.assert_allclose(end.input_tensors[0].output_tensors[0], p[:, :2].clip(0), 1e-5)
        assert labels(log, "end") == ["p", "halves", "left", "end"] and log.run.total == 4
        x.numpy()[:] += 1


@pytest.mark.parametrize("caller", CALLERS)
def test_the_gradient_goes_through_readers_first(caller, three_workers):
    _, end = network((log := Log()).delegate, Doubling)
    p, upstream = X @ W, normal(2, 2)
    slope = 2 * np.hstack([upstream * p[:, 2:], upstream * p[:, :2]])
    grads = call(caller, three_workers, "grad", end, [upstream])
    np.testing.assert_allclose(grads["x"], slope @ W.T, 1e-5)
    np.testing.assert_allclose(grads["w"], X.T @ slope, 1e-5, 1e-6)
    assert labels(log, "end grads") == ["end", "left", "halves", "p"]
    assert log.run.completed == log.run.total == 8
    log.assert_balanced()


def test_shared_values_add_up_and_a_forward_is_called_once(one_worker):
    calls, x = [], sr.Tensor(np.float32([3]), "x")
    shared = Doing(lambda: calls.append(1), input_tensors=[x])
    square = O.MultiplyOperator(input_tensors=[shared, shared])
    end = O.AddOperator(input_tensors=[O.MultiplyOperator(input_tensors=[square, shared]), x])
    assert one_worker.grad(end)["x"].numpy().tolist() == [28] and calls == [1]


def test_what_leads_to_no_label_or_passes_no_gradient_is_left_out(one_worker):
    class Opaque(sr.Operator):
        infer, forward = Doing.infer, lambda self, x: [x]

    x, y = sr.Tensor(X, "x"), sr.Tensor(X + 1, "y")
    mask = O.GreaterOperator(input_tensors=[O.ExpOperator(input_tensors=[y]), np.float32(4)])
    grads = one_worker.grad(O.WhereOperator(input_tensors=[mask, x, Opaque(input_tensors=[X])]))
    np.testing.assert_array_equal([grads["x"], grads["y"]], [np.exp(X + 1) > 4, 0 * X])


def test_local_gradients_are_keyed_by_the_inputs_labels(one_worker):
    _, end = network()
    p = X @ W
    for grads in (end.grad_compute(), *one_worker.run([end], gradients=True)):
        assert list(grads) == ["left", "halves"]
        np.testing.assert_allclose(grads["left"], p[:, 2:], 1e-5)
    twins = [O.ExpOperator(input_tensors=[X]) for _ in range(2)]
    assert list(O.AddOperator(input_tensors=twins).grad_compute()) == ["input_0", "input_1"]


def test_a_list_has_a_result_for_each_that_is_listed(one_worker):
    _, end = network((log := Log()).delegate)
    results = one_worker.run([end, left := end.input_tensors[0]])
    assert results == [end.output_tensors, left.output_tensors] and len(labels(log, "end")) == 4


def test_an_operator_of_the_protocol_alone_may_be_read(one_worker):
    end = O.MultiplyOperator(input_tensors=[Foreign(sr.Tensor(X)), sr.Tensor(X + 1, "w")])
    np.testing.assert_array_equal(one_worker.grad(end)["w"], 2 * X)


def test_a_long_chain(one_worker):
    end = x = sr.Tensor(np.float32([0]), "x")
    for _ in range(5000):
        end = O.AddOperator(input_tensors=[end, np.float32([1])])
    assert end.input_output_tensors_check() and end.compute()[0].numpy() == 5000
    assert one_worker.grad(end)["x"].numpy() == 1 and x.numpy() == 0


def cyclic():
    end = O.ExpOperator(input_tensors=[sr.Tensor(X, "x")])
    end.input_tensors.append(O.ExpOperator(input_tensors=[end]))
    return end


def reading(output):
    halves = O.SplitOperator(axis=0, parts=2, input_tensors=[sr.Tensor(X, "x")])
    return O.ExpOperator(input_tensors=[halves if output is None else halves.output(output)])


@pytest.mark.parametrize(
    ("end", "message"),
    [(cyclic(), "cycle"), (reading(None), r"2 outputs.*output\(0\)"), (reading(2), "no output 2")],
)
def test_a_bad_chain(end, message, one_worker):
    for attempt in (end.compute, end.grad_compute, lambda: one_worker.grad(end)):
        with pytest.raises(sr.InputError, match=message):
            attempt()
    assert not end.input_output_tensors_check()


def test_a_gradient_needs_labels_that_tell_its_tensors_apart(one_worker):
    with pytest.raises(sr.InputError, match="label"):
        one_worker.grad(O.ExpOperator(input_tensors=[X]))
    first = O.ExpOperator(input_tensors=[sr.Tensor(X, "x")])
    with pytest.raises(sr.InputError, match="different tensors have the label 'x'"):
        one_worker.grad(O.AddOperator(input_tensors=[first, sr.Tensor(X + 1, "x")]))
    with pytest.raises(sr.InputError, match="list of instances"):
        one_worker.grad([first])


def test_a_gradient_refuses_to_go_through_memory():
    x, buffer = sr.Tensor(X.copy(), "x"), sr.Tensor(np.zeros_like(X))
    square = O.MultiplyOperator(input_tensors=[x, x], output_tensors=[buffer])
    for end in (
        O.MultiplyOperator(input_tensors=[x, x], output_tensors=[x]),
        O.AddOperator(input_tensors=[square, O.ReLUOperator(input_tensors=[buffer])]),
    ):
        with pytest.raises(sr.InputError, match="this run writes"):
            sr.default_scheduler().grad(end)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("shared", [True, False])
def test_a_label_that_is_spelt_like_a_default_key_keeps_its_own_gradient(shared):
    a = np.float32([1, 2, 3])
    other = a if shared else 10 * a
    op = O.MultiplyOperator(input_tensors=[sr.Tensor(a, "input_1"), other])
    assert sr.default_scheduler().grad(op)["input_1"].numpy().tolist() == other.tolist()
    local = {key: g.numpy().tolist() for key, g in op.grad_compute().items()}
    assert local == {"input_1": other.tolist(), "input_1_": a.tolist()}
