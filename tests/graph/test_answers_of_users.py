"""A gradient uses what a user's `forward` gave on the way forward, and never asks it again."""

import numpy as np
import onnx.parser
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from tests.onnx_io.test_ranks import squeeze


class Rising(sr.Operator):
    """x times 2 at its first call, times 3 at its second, and so on."""

    def __init__(self, **options):
        super().__init__(**options)
        self.calls = []

    def infer(self, x):
        return [x]

    def forward(self, x):
        self.calls.append(x)
        return [x * (len(self.calls) + 1)]

    def gradient(self, inputs, outputs, upstream):
        return [upstream[0] * F.stop_gradient(outputs[0] / inputs[0])]


class Open(Rising):
    def infer(self, x):
        return [sr.TensorSpec([None] * len(x.shape), x.dtype)]


def in_a_branch(op, x):
    return F.cond(x[0] > 0, lambda: op(x), lambda: x)


def in_an_inner_scan(op, x):
    return F.scan(lambda c, row: (c, in_a_branch(op, row)), 0, x[None])[1][0]


ROWS = np.array([[1.0, 2, 3], [-1, 5, 6], [7, 8, 9], [2, -1, 4]])
#: What each step makes of a row, and the factor that each element of ROWS then meets.
STEPS = {
    "an open shape": (Open, lambda op, x: op(x), [[2], [3], [4], [5]]),
    "a branch": (Rising, in_a_branch, [[2], [1], [3], [4]]),
    "an inner scan": (Rising, in_an_inner_scan, [[2], [1], [3], [4]]),
    "lengths that change": (
        Rising,
        lambda op, x: op(x[x > 2]),
        [[0, 0, 2], [0, 3, 3], [4, 4, 4], [0, 0, 5]],
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("optimize", [True, False])
def test_in_a_scan_to_the_second_order(name, optimize):
    kind, step, factors = STEPS[name]
    graph, op = sr.Graph(), kind()
    xs = graph.input("xs", ("t", 3), "float64")
    total, _ = F.scan(lambda c, x: (c + (step(op, x) ** 2).sum(), None), np.float64(0), xs)
    (slope,) = sr.gradients(graph.output("value", total), [xs])
    graph.output("second", *sr.gradients(graph.output("first", slope), [xs]))
    outputs = sr.Model(graph, optimize=optimize).run({"xs": ROWS})
    squares = np.broadcast_to(factors, ROWS.shape) ** 2
    assert outputs["value"] == (squares * ROWS**2).sum()
    np.testing.assert_allclose(outputs["first"], 2 * squares * ROWS)
    np.testing.assert_allclose(outputs["second"], 2 * squares)
    assert len(op.calls) == np.max(factors) - 1


IMPORTED = {
    "a branch": """y = If(c) <
        then_branch = t () => (a) { k = acme.Rising(x)  a = Mul(k, k) },
        else_branch = e () => (b) { b = Identity(x) }>""",
    "a rank that shapes decide": squeeze("x", "s") + "k = acme.Rising(s)  y = Mul(k, k)",
}


@pytest.mark.parametrize("name", IMPORTED)
def test_in_an_imported_model(name):
    op = Rising()
    text = f"""<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
        g (bool c, float[n, m] x) => (y) <int64[1] one = {{1}}> {{ {IMPORTED[name]} }}"""
    model = sr.load(onnx.parser.parse_model(text), operators={"acme::Rising": lambda: op})
    outputs, grads = model.grad({"c": True, "x": [[3.0]]}, of="y", wrt=["x"])
    assert (outputs["y"].item(), grads["x"].item(), len(op.calls)) == (36, 24, 1)


def test_in_a_list_of_operators_that_read_each_other():
    first = Rising(input_tensors=[sr.Tensor(np.float32([3]), "x")])
    grads = sr.default_scheduler().run(
        [first, O.ReLUOperator(input_tensors=[first])], gradients=True
    )
    assert (grads[0]["x"].numpy().item(), len(first.calls)) == (2, 1)
