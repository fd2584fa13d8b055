"""Networks with random weights, in the shapes of the models that users bring."""

import numpy as np

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.values import interpret


class Builder:
    def __init__(self, dtype="float32"):
        self.graph, self._dtype, self._rng = sr.Graph(), dtype, np.random.default_rng(0)

    def weight(self, name, *shape, scale=1.0):
        array = scale * self._rng.standard_normal(shape, np.float32)
        return self.graph.parameter(name, array.astype(self._dtype))

    def linear(self, name, x, units):
        w = self.weight(f"{name}.weight", x.shape[-1], units, scale=x.shape[-1] ** -0.5)
        return x @ w + self.weight(f"{name}.bias", units, scale=0.1)

    def norm(self, name, x):
        scale, bias = (self.weight(f"{name}.{part}", x.shape[-1]) for part in ("scale", "bias"))
        return F.layer_norm(x, scale, bias)

    def layer(self, name, x, heads, mask=0, past=None):
        """A transformer's layer, with its keys and values."""
        width = x.shape[-1]
        split = (*x.lengths[:2], heads, width // heads)
        q, k, v = (
            self.linear(f"{name}.{part}", x, width).reshape(split).transpose(0, 2, 1, 3)
            for part in "qkv"
        )
        if past is not None:
            k, v = F.concat([past[0], k], 2), F.concat([past[1], v], 2)
        mixed = F.softmax(q @ k.mT * (width // heads) ** -0.5 + mask) @ v
        mixed = mixed.transpose(0, 2, 1, 3).reshape(x.lengths)
        x = self.norm(f"{name}.mixed", x + self.linear(f"{name}.out", mixed, width))
        hidden = F.gelu(self.linear(f"{name}.up", x, 4 * width))
        return self.norm(f"{name}.end", x + self.linear(f"{name}.down", hidden, width)), k, v


def encoder(layers=2, width=24, heads=3, words=50, dtype="float32"):
    net = Builder(dtype)
    ids, mask = (net.graph.input(name, ("batch", "length"), "int64") for name in ("ids", "mask"))
    x = net.norm("words", F.gather(net.weight("words", words, width), ids))
    hiding = ((mask - 1) * 10_000).astype(dtype)[:, None, None, :]
    for index in range(layers):
        x, _, _ = net.layer(str(index), x, heads, hiding)
    net.graph.output("y", x)
    return net.graph


def text(batch, length, words=50):
    ids = np.random.default_rng(length).integers(0, words, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) < length - np.arange(batch)[:, None] % 2) + 0}


def decoder(width=24, heads=3, words=50):
    """One token at a time, after the `keys` and `values` of those before it."""
    net = Builder()
    table, shape = net.weight("words", words, width), (1, heads, "past", width // heads)
    x = F.gather(table, net.graph.input("ids", (1, 1), "int64"))
    x, k, v = net.layer("0", x, heads, past=[net.graph.input(n, shape) for n in ("keys", "values")])
    for name, y in {"logits": x @ table.T, "next_keys": k, "next_values": v}.items():
        net.graph.output(name, y)
    return net.graph


def residual_network():
    net = Builder()

    def convolved(name, x, filters, kernel, **settings):
        w = net.weight(name, filters, x.shape[1], kernel, kernel, scale=0.2)
        return F.conv2d(x, w, net.weight(f"{name}.bias", filters), padding="same", **settings)

    x = F.relu(convolved("stem", net.graph.input("x", ("batch", 3, 19, 17)), 6, 5, stride=2))
    x = F.max_pool2d(x, 3, 2, padding="same")
    inner = F.relu(convolved("wide", F.relu(convolved("in", x, 4, 1)), 4, 3))
    x = F.relu(convolved("out", inner, 6, 1) + x)
    net.graph.output("y", net.linear("head", x.mean((2, 3)), 5))
    return net.graph


def by_numpy(graph, feeds):
    """The outputs by the operators' NumPy forms."""
    values = interpret([*graph.outputs.values()], {graph.inputs[n]: x for n, x in feeds.items()})
    return dict(zip(graph.outputs, values, strict=True))


def assert_near(got, wanted, tolerance=1e-4):
    assert got.keys() == wanted.keys()
    for name, array in got.items():
        array = array if isinstance(array, np.ndarray) else array.get()
        np.testing.assert_allclose(array, wanted[name], tolerance, tolerance, strict=True)
