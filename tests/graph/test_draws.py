import multiprocessing
import os
import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from tests.compiler.checking import model_of, run

DRAWS = {
    "function": lambda: F.random_normal((4,)),
    "seeded": lambda: F.random_uniform((4,), seed=1),
    "class": lambda: O.TruncatedNormalOperator((4,))(),
    "dropout of an array": lambda: F.dropout(np.arange(4096, dtype="f4"), training=True)[0][
        :-4
    ].sum(),
}
LOOPS = {
    "scan": lambda draw, xs: F.scan(lambda c, x: (c, x + draw()), 0.0, xs)[1],
    "branch in a scan": lambda draw, xs: F.scan(
        lambda c, x: (c, F.cond(x[0] == 0, lambda: x + draw(), lambda: x)), 0.0, xs
    )[1],
    "while": lambda draw, xs: F.while_loop(
        lambda ys: F.shape(ys)[0] < 3, lambda ys: np.vstack([ys, xs[0] + draw()]), xs[:0]
    ),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_body_draws_anew_in_each_iteration_and_run(loop, draw):
    model = model_of(lambda xs: loop(draw, xs), ("t", 4))
    rows = np.vstack([run(model, np.zeros((3, 4))) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 6
    assert isinstance(F.random_normal((4,)), np.ndarray)


def test_a_call_option_has_the_price_of_black_and_scholes():
    def price(days):
        def step(prices, _):
            return prices * np.exp(0.2 * F.random_normal((20_000,)) / 50**0.5 - 0.02 / 50), None

        return np.maximum(F.scan(step, np.full(20_000, 100, "f4"), days)[0] - 100, 0).mean()

    graph = sr.Graph(seed=0)
    assert price(graph.input("days", (50,))).eval({"days": np.zeros(50)}) == pytest.approx(
        7.97, abs=0.3
    )


def noisy(graph_seed=None, node_seed=None):
    graph = sr.Graph(graph_seed)
    graph.output("y", F.random_uniform((4,), seed=node_seed, graph=graph))
    return sr.Model(graph)


def drawn(model, training=False):
    return tuple(model.run({}, training=training)["y"])


@pytest.mark.parametrize(("seeds", "count"), [((), 4), ((3,), 1), ((None, 3), 1)])
def test_copies_of_a_model_repeat_each_other_only_with_a_seed(seeds, count, tmp_path):
    (model := noisy(*seeds)).save(path := tmp_path / "m.onnx")
    copies = [model, sr.load(path), sr.load(path), pickle.loads(pickle.dumps(model))]
    assert len({drawn(each) for each in copies}) == count


def test_models_of_one_graph_train_apart_and_a_loaded_one_goes_on(tmp_path):
    graph = sr.Graph()
    graph.output("y", F.random_uniform((4,), graph=graph))
    first, second = sr.Model(graph), sr.Model(graph)
    first.save(tmp_path / "m.onnx")
    assert drawn(first, True) == drawn(sr.load(tmp_path / "m.onnx"), True) != drawn(second, True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("training", [False, True])
def test_forked_workers_draw_their_own_numbers_and_can_resume(training, tmp_path):
    def work():
        first, path = drawn(model, training), tmp_path / f"{os.getpid()}.onnx"
        model.save(path)
        results.put((first, drawn(model, True), path))

    model, context = noisy(), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        (worker := context.Process(target=work)).start()
        worker.join()
        assert worker.exitcode == 0
    firsts, seconds, paths = zip(results.get(), results.get(), strict=True)
    assert len({*firsts, drawn(model, training)}) == 3
    assert tuple(drawn(sr.load(path), True) for path in paths) == seconds
