"""Habits that users bring with them, and the edges of what the guide promises."""

import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import BatchNormOperator, ConvOperator2D, ReLUOperator

A = np.array([[-2, 5, 0], [1, 2, -3]], np.float32)


def start(shape=("batch", 3)):
    graph = sr.Graph(seed=0)
    return graph, graph.input("x", shape)


NUMPY_HABITS = {
    "sum": np.sum,
    "prod": lambda x: np.prod(x, 1),
    "mean": lambda x: np.mean(x, axis=0, keepdims=True),
    "extremes": lambda x: np.max(x, axis=1) - np.min(x),
    "argmax": lambda x: np.argmax(x, axis=1) + np.argmin(x),
    "cumsum": lambda x: np.cumsum(x > 0) + np.ravel(np.cumsum(x, -1)),
    "reshape": lambda x: np.transpose(np.reshape(x, (3, -1))),
    "squeeze": lambda x: np.squeeze(np.expand_dims(x, (0, 2)), axis=0),
    "concatenate": lambda x: np.concatenate([A, x], axis=1),
    "stack": lambda x: np.stack([x, np.positive(x)], -1),
    "where": lambda x: np.where(np.isnan(x) | (x > 0), x, 0),
    "clip": lambda x: np.clip(x, -1, None) + np.clip(x, A.T.mean(1), 4),
    "size": lambda x: x.reshape(x.size) * np.ndim(x),
}


@pytest.mark.parametrize("habit", NUMPY_HABITS.values(), ids=NUMPY_HABITS)
def test_numpy_functions_mean_the_same_on_a_symbol(habit):
    np.testing.assert_array_equal(habit(start()[1]).eval({"x": A}), habit(A), strict=True)


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (np.linalg.eig, "np.linalg.eig does not take symbols:"),
        (len, "F.shape"),
        (lambda x: range(x.shape[0]), "F.range"),
    ],
)
def test_a_habit_that_cannot_work_says_what_does(habit, message):
    with pytest.raises(sr.InputError, match=message):
        habit(start((None, 3))[1])


def test_fixed_shapes_have_plain_lengths():
    x, tensor = start((2, 3))[1], sr.Tensor(A)
    assert (len(x), x.size, np.shape(x)) == (2, 6, (2, 3))
    assert (tensor.ndim, tensor.size, int(sr.Tensor(7))) == (2, 6, 7)


@pytest.mark.parametrize("length", [10**6, 2**40])
@pytest.mark.parametrize(
    "make",
    [
        lambda x, shape: F.constant_of_shape(shape),
        lambda x, shape: F.broadcast(x[0, 0], shape),
        lambda x, shape: F.range(shape[0] * 10**6),
        F.tile,
    ],
)
def test_a_huge_shape_that_is_fed_is_refused_before_it_is_allocated(make, length):
    graph, x = start()
    y = make(x, graph.input("shape", (2,), "int64"))
    with pytest.raises(sr.InputError, match="MiB of memory"):
        y.sum().eval({"x": A, "shape": [length, length]})


def test_results_of_unknown_size_count_together(monkeypatch):
    monkeypatch.setattr("serrano_py.executor.plan_run.usable_memory", lambda: 10 << 20)
    graph = sr.Graph()
    shape = graph.input("shape", (1,), "int64")
    for value in range(3):
        graph.output(f"y{value}", F.fill(shape, float(value), "float32"))
    with sr.Scheduler(workers=1) as scheduler:
        model = sr.Model(graph, scheduler=scheduler)
        assert model.run({"shape": [2**20]}, ["y1"])["y1"].sum() == 2**20
        with pytest.raises(sr.InputError, match="need 4 MiB"):
            model.run({"shape": [2**20]})


def test_a_case_of_many_branches_runs_the_first_true_one_and_saves(tmp_path):
    graph, x = start(())
    branches = [(x < limit, lambda limit=limit: x * limit) for limit in range(70)]
    graph.output("y", F.case(branches, lambda: -x))
    sr.Model(graph).save(tmp_path / "case.onnx")
    model = sr.load(tmp_path / "case.onnx")
    for value, factor in [(-1, 0), (33.5, 34), (34.5, 35), (68.5, 69), (80, -1)]:
        assert model.run({"x": value})["y"] == value * factor


def test_a_branch_cannot_change_the_graph_around_it():
    graph, x = start()
    w = graph.parameter("w", A)
    for deed in (
        lambda: graph.output("y", x),
        lambda: graph.assign(w, w + 1),
        lambda: BatchNormOperator()(x),
    ):
        with pytest.raises(sr.InputError, match="A branch cannot"):
            F.cond(x.sum() > 0, deed, lambda: x)
    assert not graph.assignments
    assert graph.output("y", x) is x


def test_an_edit_cannot_change_the_shape_that_a_branch_was_built_for():
    _, x = start((2, 3))
    sums = F.reduce_sum(x, 0)
    y = F.cond(x.sum() > 0, lambda: sums + 1, lambda: sums)
    with pytest.raises(sr.InputError, match="build that node again"):
        sums.operation.set_option("axes", 1)
    sums.operation.set_input(0, -x)
    np.testing.assert_array_equal(y.eval({"x": A}), 1 - A.sum(0))


def test_assigned_numbers_take_the_parameters_type_unless_that_truncates_them():
    graph = sr.Graph()
    w, count = graph.parameter("w", A[0]), graph.parameter("count", 0)
    with pytest.raises(sr.InputError, match="Cannot assign float64"):
        graph.assign(count, 1.5)
    graph.assign(w, [0.5, 1, 2])
    graph.output("y", w)
    model = sr.Model(graph)
    model.run({})
    assert model.parameters["w"].tolist() == [0.5, 1, 2]


def test_a_layer_that_does_not_fit_leaves_no_parameters():
    graph, image = start((1, 1, 3, 3))
    with pytest.raises(sr.InputError, match="Conv2D 'conv'"):
        ConvOperator2D(2, 9, operator_label="conv")(image)
    assert not graph.parameters
    assert ConvOperator2D(2, 3, operator_label="conv")(image).shape == (1, 2, 1, 1)


def test_a_gradient_pickles_without_the_delegate_of_its_operator():
    class Unpicklable:
        def operator_will_begin_computation(self, op):
            pass

    graph, x = start()
    graph.output("dx", sr.gradients(ReLUOperator(computation_delegate=Unpicklable())(x), [x])[0])
    model = pickle.loads(pickle.dumps(sr.Model(graph)))
    np.testing.assert_array_equal(model.run({"x": A})["dx"], A > 0)


class Tail(sr.Operator):
    def infer(self, x):
        return [sr.TensorSpec((x.shape[0] - 1, 3), x.dtype)]

    def forward(self, x):
        return [x[1:]]

    def backward(self, inputs, outputs, upstream):
        return [np.pad(upstream[0], ((1, 0), (0, 0)))]


def test_a_backward_method_goes_with_an_output_type():
    grads = Tail(input_tensors=[A], output_type="float64").grad_compute(upstream=[A[1:]])
    np.testing.assert_array_equal(grads["input_0"].numpy(), A * [[False], [True]], strict=True)


def test_arithmetic_on_a_named_axis_in_infer_is_explained():
    with pytest.raises(TypeError, match="An axis may be a name or None"):
        Tail()(start()[1])


def test_a_formula_that_returns_nothing_is_an_error():
    class Forgetful(sr.ElementwiseOperator):
        def formula(self, x):
            np.square(x)

    with pytest.raises(sr.InputError, match=r"Forgetful: .* not on None"):
        Forgetful()(A)


@pytest.mark.parametrize("length", [4, 4000])
def test_a_huge_unsigned_index_does_not_count_from_the_end(length):
    data, index = np.ones((length, 2), np.float32), np.uint64([2**64 - 1])
    graph = sr.Graph()
    x, i = graph.input("x", data.shape), graph.input("i", (1,), "uint64")
    for y in (x[i], x[i, i], graph.constant(data)[index]):
        with pytest.raises(sr.InputError, match="out of range"):
            y.eval({"x": data, "i": index})
