"""Recurrent layers that make their own parameters, against PyTorch's."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler.lowering import Lowering
from serrano_py.operators import LSTMOperator

X = np.random.default_rng(0).standard_normal((6, 3, 4), np.float32)


def test_a_layer_makes_its_parameters_once():
    graph, layer = sr.Graph(seed=0), LSTMOperator(5, operator_label="memory")
    x = graph.input("x", ("time", "batch", 4))
    y, h, c = layer(x, *layer(x)[1:])
    assert (y.shape, h.shape, c.shape) == (("time", "batch", 5), (1, "batch", 5), (1, "batch", 5))
    assert {name: w.shape for name, w in graph.parameters.items()} == {
        "memory.weight_ih": (20, 4),
        "memory.weight_hh": (20, 5),
        "memory.bias_ih": (20,),
        "memory.bias_hh": (20,),
    }


def test_no_step_of_a_layer_or_of_its_gradient_is_numpy(monkeypatch):
    monkeypatch.setattr(Lowering, "_call_forward", lambda _, op, *views: pytest.fail(repr(op)))
    graph = sr.Graph(seed=0)
    graph.output("y", F.lstm(graph.input("x", ("time", "batch", 4)), hidden_size=5)[0])
    assert sr.Model(graph).grad({"x": X}, "y")[1]["LSTM.weight_hh"].all()


def test_padding_reaches_no_gradient():
    graph = sr.Graph(seed=0)
    x, lengths = graph.input("x", X.shape), np.array([6, 2, 4])
    graph.output("y", F.lstm(x, lengths=lengths, hidden_size=5)[0])
    model, is_real = sr.Model(graph), (np.arange(6)[:, None] < lengths)[..., None]
    clean, padded = (model.grad({"x": np.where(is_real, X, pad)}, "y") for pad in (0, np.nan))
    np.testing.assert_equal(padded, clean)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_values_and_gradients_are_pytorchs(kind):
    torch = pytest.importorskip("torch")
    graph, lengths = sr.Graph(seed=0), [6, 2, 4]
    x, layer = graph.input("x", ("time", "batch", 4)), getattr(F, kind.lower())
    results = layer(x, lengths=lengths, hidden_size=5, bidirectional=True, operator_label="layer")
    graph.output("loss", sum(F.sin(y).sum() for y in results))
    model = sr.Model(graph)
    outputs, grads = model.grad({"x": X}, "loss", ["x", *model.parameters])

    twin, given = (
        getattr(torch.nn, kind)(4, 5, bidirectional=True),
        torch.tensor(X).requires_grad_(),
    )
    theirs = {f"layer.{name.replace('_l0', '')}": w for name, w in twin.named_parameters()}
    for name, w in theirs.items():
        w.data = torch.tensor(model.parameters[name])
    y, last = twin(torch.nn.utils.rnn.pack_padded_sequence(given, lengths, enforce_sorted=False))
    loss = sum(each.sin().sum() for each in (y.data, *last))
    loss.backward()
    np.testing.assert_allclose(outputs["loss"], loss.item(), 1e-4)
    for name, w in (theirs | {"x": given}).items():
        np.testing.assert_allclose(grads[name], w.grad, 1e-4, 1e-5, err_msg=name)
