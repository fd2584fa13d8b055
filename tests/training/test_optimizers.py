import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.training import SGD, AdamW

RNG = np.random.default_rng(0)
WEIGHTS = {"w": RNG.standard_normal((5, 7)), "scalar": np.array(0.5), "empty": np.zeros((0, 3))}
GRADS = [{k: RNG.standard_normal(w.shape) for k, w in WEIGHTS.items()} for _ in range(6)]


def model_of(weights=WEIGHTS, dtype="float64"):
    graph = sr.Graph()
    for name, array in weights.items():
        graph.output(f"twice {name}", 2 * graph.parameter(name, array.astype(dtype)))
    return sr.Model(graph)


def sgd(w, grads, rates, momentum=0.0, nesterov=False, weight_decay=0.0):
    """The algorithm of torch.optim.SGD."""
    buffer = None
    for g, rate in zip(grads, rates, strict=True):
        g = g + weight_decay * w
        if momentum:
            buffer = g if buffer is None else momentum * buffer + g
            g = g + momentum * buffer if nesterov else buffer
        w = w - rate * g
    return w


def adamw(w, grads, rates, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    """The algorithm of torch.optim.AdamW."""
    m = v = 0.0
    for t, (g, rate) in enumerate(zip(grads, rates, strict=True), 1):
        w = w - rate * weight_decay * w
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        w = w - rate * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return w


FORMULAS = {SGD: sgd, AdamW: adamw}
SETTINGS = [
    (SGD, {}),
    (SGD, {"momentum": 0.9}),
    (SGD, {"weight_decay": 0.1}),
    (SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    (AdamW, {}),
    (AdamW, {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.3}),
    (AdamW, {"betas": (0.0, 0.0), "weight_decay": 0}),
]


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True, err_msg=name)


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-12), ("float32", 1e-5)])
@pytest.mark.parametrize(("kind", "options"), SETTINGS)
def test_steps_follow_the_formulas(kind, options, dtype, within):
    model, optimizer = model_of(dtype=dtype), kind(0.05, **options)
    for grads in GRADS:
        optimizer.step(model, grads)
    outputs = model.run({})
    for name, w in WEIGHTS.items():
        expected = FORMULAS[kind](w, [g[name] for g in GRADS], [0.05] * len(GRADS), **options)
        assert model.parameters[name].dtype == dtype
        np.testing.assert_allclose(model.parameters[name], expected, atol=within, rtol=0)
        np.testing.assert_allclose(outputs[f"twice {name}"], 2 * expected, atol=2 * within, rtol=0)


def test_float16_weights_keep_their_state_in_float32():
    model, optimizer = model_of({"w": np.ones(3)}, "float16"), AdamW(0.125, weight_decay=0)
    optimizer.step(model, {"w": np.full(3, 1e-4)})  # whose square is 0 in float16
    np.testing.assert_array_equal(model.parameters["w"], np.full(3, 0.875, "float16"), strict=True)
    assert optimizer.state_dict()["square.w"].dtype == np.float32


@pytest.mark.parametrize("kind", FORMULAS)
def test_a_schedule_is_asked_once_a_step_from_zero(kind):
    asked, model = [], model_of()
    optimizer = kind(lambda step: asked.append(step) or 0.1 / (1 + step))
    for grads in GRADS:
        optimizer.step(model, grads)
    expected = FORMULAS[kind](WEIGHTS["w"], [g["w"] for g in GRADS], 0.1 / np.arange(1, 7))
    np.testing.assert_allclose(model.parameters["w"], expected, atol=1e-12)
    assert asked == [0, 1, 2, 3, 4, 5]


def test_a_parameter_without_a_gradient_neither_decays_nor_counts_the_step():
    model, optimizer = model_of(), AdamW(0.05)
    for index, grads in enumerate(GRADS):
        optimizer.step(model, grads if index % 2 else {"scalar": grads["scalar"]})
    expected = adamw(WEIGHTS["w"], [g["w"] for g in GRADS[1::2]], [0.05] * 3)
    np.testing.assert_allclose(model.parameters["w"], expected, atol=1e-12)


def test_a_step_writes_to_no_array_that_the_caller_has():
    model, optimizer, grads = model_of(), SGD(0.1, momentum=0.9), pickle.dumps(GRADS[0])
    optimizer.step(model, GRADS[0])
    held = model.parameters | optimizer.state_dict()
    copies = {name: array.copy() for name, array in held.items()}
    optimizer.step(model, GRADS[0])
    assert_same(held, copies)
    assert_same(GRADS[0], pickle.loads(grads))


def through_a_file(optimizer, fresh, folder):
    np.savez(folder / "state.npz", **optimizer.state_dict())
    with np.load(folder / "state.npz") as state:
        fresh.load_state_dict(state)
    return fresh


@pytest.mark.parametrize("carry", [through_a_file, lambda old, *_: pickle.loads(pickle.dumps(old))])
@pytest.mark.parametrize(("kind", "options"), [SETTINGS[0], SETTINGS[3], SETTINGS[4]])
def test_a_carried_state_goes_on_as_the_original(kind, options, carry, tmp_path):
    weights = {"step": WEIGHTS["w"], "step.a/b:0": WEIGHTS["w"], "mean.step": WEIGHTS["w"]}
    model, optimizer = model_of(weights), kind(0.05, **options)
    for index, grads in enumerate(GRADS):
        if index == 3:
            optimizer = carry(optimizer, kind(0.05, **options), tmp_path)
        optimizer.step(model, dict.fromkeys(weights, grads["w"]))
    expected = FORMULAS[kind](WEIGHTS["w"], [g["w"] for g in GRADS], [0.05] * 6, **options)
    np.testing.assert_allclose(list(model.parameters.values()), [expected] * 3, atol=1e-12)
    assert optimizer.state_dict()["step"] == 6


def stepped(optimizer):
    optimizer.step(model_of(), GRADS[0])
    return optimizer


def test_a_loaded_state_is_a_copy():
    state = {key: array.copy() for key, array in stepped(AdamW(0.1)).state_dict().items()}
    optimizer = AdamW(0.1)
    optimizer.load_state_dict(state)
    state["mean.w"][:] = 0
    np.testing.assert_allclose(optimizer.state_dict()["mean.w"], 0.1 * GRADS[0]["w"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {}, "not an optimizer's state_dict"),
        (lambda state: "state.npz", "dictionary of arrays"),
        (lambda state: state | {3: np.ones(1)}, "dictionary of arrays"),
        (lambda state: state | {"format_version": 2}, "format version 2"),
        (lambda state: state | {"step": -1}, "should have a count"),
        (lambda state: state | {"step.w": [1.5]}, "should have a count"),
        (lambda state: state | {"extra": np.ones(1)}, "has 'extra'"),
        (lambda state: stepped(SGD(0.1, momentum=0.5)).state_dict(), "lacks 'mean.w'"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, message):
    optimizer = stepped(AdamW(0.1))
    before = optimizer.state_dict()
    with pytest.raises(sr.InputError, match=message):
        optimizer.load_state_dict(spoil(optimizer.state_dict()))
    assert_same(optimizer.state_dict(), before)


def test_the_state_of_another_model_is_refused():
    with pytest.raises(sr.InputError, match=r"state for 'w' is not that of a float64 \(7, 5\)"):
        stepped(AdamW(0.1)).step(model_of({"w": np.ones((7, 5))}), {"w": np.ones((7, 5))})


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": GRADS[1]["w"], "v": 1.0}, "no parameter 'v'"),
        ({"w": GRADS[1]["w"], "scalar": np.ones(2)}, r"'scalar'.*shape must be \(\)"),
        (({}, GRADS[1]), "second result of grad"),
    ],
)
def test_a_failed_step_changes_nothing(grads, message):
    model, optimizer = model_of(), stepped(AdamW(0.1))
    before = model.parameters | optimizer.state_dict()
    with pytest.raises(sr.InputError, match=message):
        optimizer.step(model, grads)
    assert_same(model.parameters | optimizer.state_dict(), before)


def test_whole_numbers_cannot_be_trained():
    with pytest.raises(sr.InputError, match="'n' is int64, and cannot be trained"):
        SGD(0.1).step(model_of({"n": np.ones(2)}, "int64"), {"n": [1, 1]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-0.1), "learning_rate"),
        (lambda: SGD("0.1"), "learning_rate"),
        (lambda: SGD(np.complex64(1)), "learning_rate"),
        (lambda: SGD(0.1, momentum=float("nan")), "momentum"),
        (lambda: SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: AdamW(0.1, betas=(0.9, 1.0)), "two numbers below 1"),
        (lambda: AdamW(0.1, betas=0.9), "two numbers below 1"),
        (lambda: AdamW(0.1, eps=-1), "eps"),
        (lambda: stepped(SGD(lambda step: None)), "learning_rate"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(sr.InputError, match=message):
        make()
