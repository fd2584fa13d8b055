"""Each operator, and each gradient, on a batch: against a Python loop over the rows."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import all_operations
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret
from serrano_py.graph.vectorizing import vectorized
from tests.compiler.random_graphs import RandomGraph
from tests.operators.catalogue import DETERMINISTIC, each_case
from tests.operators.record import B, Drawn, listed
from tests.operators.records import entrywise

ROWS = 3
#: The operators that take the scan even if only their first input is batched: for an effect, or for
#: a shape that depends on data.
SCANNED = {"Print", "CheckNumerics", "DynamicStitch", "NonZero", "NonMaxSuppression"}


def rows_of(case):
    """Each input, stacked. An input that is not drawn is reversed in the middle row."""
    rng = np.random.default_rng(0)
    return [
        np.stack(
            [x.draw(rng, "float64") for _ in range(ROWS)]
            if isinstance(x, Drawn)
            else [x, x[::-1] if x.ndim and x.dtype.kind in "iub" else x, x]
        )
        for x in case.inputs
    ]


def mapped(function, stacks, chosen, is_open):
    """`function`, vectorized over the `chosen` inputs. The others are their stacks' first rows."""
    graph, feeds = sr.Graph(), {}
    for index, stack in enumerate(stacks):
        shape = ["n" if is_open and n == B else n for n in stack.shape[1:]]
        shape = ["rows" if is_open else ROWS, *shape] if index in chosen else shape
        x = graph.input(f"x{index}", shape, stack.dtype)
        feeds[x] = stack if index in chosen else stack[0, ...]
    inputs = list(feeds)

    def of_rows(*rows):
        return function(*(dict(zip(chosen, rows, strict=True)).get(*x) for x in enumerate(inputs)))

    return vectorized(of_rows, [inputs[index] for index in chosen]), feeds


def looped(function, stacks, chosen):
    each = (
        function([x[row * (index in chosen), ...] for index, x in enumerate(stacks)])
        for row in range(ROWS)
    )
    return [np.stack(ys) for ys in zip(*each, strict=True)]


def choices(stacks):
    """All the inputs, and each of the first two alone."""
    return dict.fromkeys([tuple(range(len(stacks))), *((i,) for i in range(len(stacks))[:2])])


def takes_the_scan(ys):
    return any(each.operator.operator_label == "vmap" for each in all_operations(ancestors(ys)))


def assert_all_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-8, strict=True)


WITH_INPUTS = [x for x in DETERMINISTIC if x.cases[0].inputs and x.kind != "ConstantOfShape"]


@each_case(WITH_INPUTS)
def test_operator(record, case):
    op, stacks = record.operator(**case.settings), rows_of(case)
    for chosen in choices(stacks):
        ys, feeds = mapped(lambda *xs: listed(op(*xs)), stacks, chosen, is_open=len(chosen) == 1)
        expected = looped(lambda arrays: record.expected(case, arrays), stacks, chosen)
        assert_all_close(interpret(ys, feeds), expected)
        if chosen == (0,) and record.kind not in SCANNED:
            assert not takes_the_scan(ys)


@each_case(record for record in WITH_INPUTS if record not in entrywise.RECORDS)
def test_gradient_of_operator(record, case):
    """Gradients are made of operators that have no records. That of one row is tested elsewhere."""
    op, stacks = record.operator(**case.settings), rows_of(case)

    def gradients(*xs):
        floats = [x for x in xs if x.dtype == np.float64]
        return sr.gradients(np.sin(listed(op(*xs))[0].astype("float64")), floats)

    graph = sr.Graph()
    xs = [graph.input(f"x{i}", x.shape[1:], x.dtype) for i, x in enumerate(stacks)]
    of_one_row, chosen = gradients(*xs), range(len(xs))
    expected = looped(
        lambda row: interpret(of_one_row, dict(zip(xs, row, strict=True))), stacks, chosen
    )
    assert_all_close(interpret(*mapped(gradients, stacks, chosen, is_open=True)), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_graph(seed):
    case, rng = RandomGraph(seed, smooth=True), np.random.default_rng(seed)
    inputs, outputs = list(case.graph.inputs.values()), list(case.outputs.values())
    floats = [x for x in inputs if x.dtype == np.float64]
    outputs += sr.gradients(np.sin(outputs[0].astype("float64")), floats)
    chosen = [x for x in floats if x.name == "x" or rng.random() < 0.5]
    sources = [*inputs, *case.graph.parameters.values()]
    body, graph = Body(case.graph, sources, outputs), sr.Graph()
    own = {
        x: graph.input(x.name, ["rows"] * (x in set(chosen)) + list(x.spec.shape), x.dtype)
        for x in sources
    }

    def function(*rows):
        return body.inline(graph, (own | dict(zip(chosen, rows, strict=True))).values())

    for name, y in enumerate(vectorized(function, [own[x] for x in chosen])):
        graph.output(f"y{name}", y)
    model = sr.Model(graph)
    for count, values in zip([3, 1, 2], case.values, strict=True):
        shared = {x: values.get(x, x.array) for x in sources}
        stacks = {x: rng.standard_normal((count, *shared[x].shape)) for x in chosen}
        each = [
            interpret(outputs, shared | {x: stack[row, ...] for x, stack in stacks.items()})
            for row in range(count)
        ]
        results = model.run({x.name: array for x, array in (shared | stacks).items()})
        assert_all_close(results.values(), map(np.stack, zip(*each, strict=True)))
